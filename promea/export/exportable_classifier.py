"""A classifier in one alignment mode that uses only torch's built-in operators."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from promea.config.settings import Alignment
from promea.export.matrix_aligner import MatrixAligner
from promea.models.classifier import Classifier
from promea.models.reference import compute_review_mask
from promea.serving.fusion import fuse_conv_bn


class ExportableClassifier(nn.Module):
    """Calls `Classifier.compute_outputs`, so that the alignment modes have a single definition."""

    def __init__(self, classifier: Classifier, alignment: Alignment, channels_last: bool = False) -> None:
        super().__init__()
        size = classifier.config.image_size
        self.alignment = alignment
        self.classifier = copy.deepcopy(classifier).eval().requires_grad_(False)
        network, aligner = self.classifier.network, self.classifier.aligner
        if aligner is None or alignment == "off":
            self.classifier.aligner = None
        else:
            item_shape = compute_aligner_input(self.classifier, torch.zeros(1, 3, size, size)).shape[1:]
            self.classifier.aligner = MatrixAligner(aligner, item_shape)
        network.backbone = fuse_conv_bn(network.backbone)
        self.eval().to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)

    def forward(self, pixels: Tensor) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        with _DecomposePixelOperators():
            probabilities, ood_scores, _ = self.classifier.compute_outputs(pixels, self.alignment)
        if ood_scores is None:
            return probabilities
        return probabilities, ood_scores, compute_review_mask(probabilities.amax(1), ood_scores)

    def export_program(self) -> torch.export.ExportedProgram:
        # torch would specialize on a batch size of 1, so the example has two images.
        size, dynamic_shapes = self.classifier.config.image_size, {"pixels": {0: torch.export.Dim("batch")}}
        example = torch.zeros(2, size, size, 3, dtype=torch.uint8)
        return torch.export.export(self, (example,), dynamic_shapes=dynamic_shapes, strict=False)


def compute_aligner_input(classifier: Classifier, rgb: Tensor) -> Tensor:
    """Return the aligner's input for images (N, 3, H, W) in [0, 1]. It is differentiable in `rgb`."""
    if classifier.aligner is not None and classifier.aligner.config.space == "feature":
        return classifier.network.extract_features(_apply_color_matrix(classifier.network.encoding, rgb))
    return _apply_color_matrix(classifier.colors.from_rgb, rgb)


def _apply_color_matrix(matrix: Tensor, x: Tensor, scale: float = 1.0) -> Tensor:
    return ((matrix[:, :3] * scale) @ x.flatten(2) + matrix[:, 3:]).view(x.shape)


class _DecomposePixelOperators(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.promea.encode:
            images, normalization_matrix, *_ = args
            return _apply_color_matrix(normalization_matrix, images.permute(0, 3, 1, 2).float(), 1 / 255)
        if func is torch.ops.promea.recolour:
            x, color_matrix, normalization_matrix, *_ = args
            return _apply_color_matrix(normalization_matrix, _apply_color_matrix(color_matrix, x).clamp(0, 1))
        return func(*args, **kwargs or {})
