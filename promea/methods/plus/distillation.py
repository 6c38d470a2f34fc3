"""Feature distillation: restyled views learn the pretrained backbone's features of the unaugmented image."""

import copy

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from promea.data.loading.batch_decoding import copy_to_device
from promea.methods.base import Task
from promea.models.network import Network
from promea.ops.augment import encode
from promea.serving.inference import optimize_for_inference


class TeacherFeatureCache:
    """Not an `nn.Module`, so that it stays out of optimizers and checkpoints. A resumed run refills it."""

    def __init__(self, network: Network, task: Task) -> None:
        source, hardware = task.source, task.hardware
        self.hardware, self.normalization = hardware, network.encoding
        self.backbone = optimize_for_inference(copy.deepcopy(network.backbone), hardware, source.image_size)
        self.is_cached = np.zeros(len(source.labels), bool)
        shape = len(source.labels), network.head.in_features
        self.features = torch.empty(shape, dtype=hardware.dtype, device=hardware.device)

    @torch.no_grad()
    def get_features(self, pixels: Tensor, indices: np.ndarray) -> Tensor:
        """Return float32 features (N, D) of the source images `indices`, computing them on a cache miss."""
        rows = copy_to_device(indices, self.hardware.device)
        if not self.is_cached[indices].all():
            # Compute the full batch: rounding can depend on the batch size, and must not change on resume.
            inputs = encode(pixels, self.normalization, dtype=self.hardware.dtype, channels_last=True)
            with self.hardware.autocast():
                self.features[rows] = self.backbone(inputs).to(self.features.dtype)
            self.is_cached[indices] = True
        return self.features[rows].float()


def compute_distillation_loss(features: Tensor, targets: Tensor) -> Tensor:
    """Return the MSE relative to the mean square of `targets`, so that one weight suits every backbone."""
    return functional.mse_loss(features, targets) / (targets.square().mean() + 1e-6)
