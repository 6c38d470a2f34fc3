"""Remove the classifier head's response to image style alone.

A network trained only on photographs assigns any clip art to its most artificial-looking class. Content-free
images measure that bias, because they have no class. They are not used in training, where the network would
learn to detect them instead.

A ridge regression changes the head so that 48 random clip-art and 24 brushwork images favor no class, while
the logits of about 64 source images move little. The change is halved, quartered or dropped if it costs any
class more than one of those images and a tenth of them, which protects a class that is itself a style. A
clip-art source is debiased on brushwork alone.
"""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor

from promea.methods.base import Task
from promea.methods.plus.content_free_images import generate_content_free_images
from promea.methods.plus.options import ResolvedOptions
from promea.models.network import Network
from promea.ops.augment import encode
from promea.serving.inference import get_inference_batch_size, optimize_for_inference

SOURCE_IMAGE_COUNT = 64
RIDGE_PENALTY = 5.0  # relative to the mean square of the features, so that it suits every backbone
MAX_ACCURACY_DROP = 0.1
UPDATE_SCALES = (1.0, 0.5, 0.25)


class HeadDebiaser:
    def __init__(self, task: Task, resolved: ResolvedOptions) -> None:
        self.source, self.hardware, self.weight = task.source, task.hardware, resolved.doodles
        image_sets = generate_content_free_images(resolved.debiased_styles, task.source.image_size)
        self.content_free_images = [images.to(task.hardware.device) for images in image_sets]
        self.source_indices = task.source.sample_balanced_indices(SOURCE_IMAGE_COUNT)

    @torch.no_grad()
    def update_head(self, network: Network) -> None:
        """Debias `network.head.weight` in place."""
        hardware, source, head = self.hardware, self.source, network.head
        backbone = optimize_for_inference(copy.deepcopy(network.backbone), hardware, source.image_size)
        batch_size = get_inference_batch_size(hardware.device, source.image_size)

        def extract_features(batches: Iterable[Tensor]) -> Tensor:
            inputs = (encode(x, network.encoding, dtype=hardware.dtype, channels_last=True) for x in batches)
            with hardware.autocast():
                return torch.cat([backbone(x).float() for x in inputs])

        means = [extract_features(images.split(batch_size)).mean(0) for images in self.content_free_images]
        style_features = torch.stack(means)
        features = extract_features(source.iterate_batches(self.source_indices, batch_size))
        labels = torch.from_numpy(source.labels[self.source_indices]).to(hardware.device)
        update = solve_debiasing_update(head(style_features), style_features, features, self.weight)
        head.weight += select_update_scale(head(features), features @ update.T, labels) * update


def solve_debiasing_update(logits: Tensor, styles: Tensor, source: Tensor, weight: float) -> Tensor:
    """Return the ridge solution (classes, D) that equalizes `logits` (S, classes) across the classes.

    `styles` (S, D) are the features of `logits`. `weight` trades their residual against the change in the
    logits of the features `source` (N, D).
    """
    scale = (weight / len(styles)) ** 0.5
    rows = torch.cat([scale * styles, source / len(source) ** 0.5])
    ridge = (RIDGE_PENALTY * source.square().mean() + 1e-12) * torch.eye(len(rows), device=rows.device)
    directions = torch.linalg.solve(rows @ rows.T + ridge, rows)[: len(styles)]
    return -scale * (logits - logits.mean(1, keepdim=True)).T @ directions


def select_update_scale(logits: Tensor, logit_delta: Tensor, labels: Tensor) -> float:
    """Return the largest of `UPDATE_SCALES` at which `logit_delta` is harmless to the source, or 0.0.

    A class of n images may lose `1 + MAX_ACCURACY_DROP * n` correct predictions. This protects a class that
    is itself a style, such as "diagram".
    """

    def count_correct(scale: float) -> Tensor:
        return labels[(logits + scale * logit_delta).argmax(1) == labels].bincount(minlength=logits.shape[1])

    baseline, limit = count_correct(0), 1 + MAX_ACCURACY_DROP * labels.bincount(minlength=logits.shape[1])
    return next((scale for scale in UPDATE_SCALES if (baseline - count_correct(scale) <= limit).all()), 0.0)
