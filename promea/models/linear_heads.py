"""Fit a linear head to frozen features."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from promea.data.source_domain import SourceImages
from promea.models.network import Network
from promea.ops.augment import encode
from promea.runtime.device import DeviceContext
from promea.utils.progress import create_progress_bar

SAMPLE_SIZE = 256
BATCH_SIZE = 16
# Both are relative to the mean within-class variance of the standardized features.
SHRINKAGE = 5.0
INVARIANCE_WEIGHT = 10.0
LOGIT_SCALES = (0.1, 0.2, 0.4, 0.7, 1.0, 1.5, 2.5, 4.0)
LABEL_SMOOTHING = 0.1
MAX_BIAS_PENALTY = 0.1
# Relative to the total variance of the features.
NEW_ROW_PENALTY = 1e-4


class Head(NamedTuple):
    weight: Tensor
    """(C, D)."""
    bias: Tensor
    """(C,)."""

    def scale(self, factor: Tensor | float) -> "Head":
        return Head(factor * self.weight, factor * self.bias)


@torch.no_grad()
def sample_features(network: Network, source: SourceImages, hardware: DeviceContext) -> tuple[Tensor, Tensor]:
    """Return the features (N, D) and labels (N,) of a class-balanced, seed-independent sample."""
    indices, features = source.sample_balanced_indices(SAMPLE_SIZE), []
    network.eval()
    with create_progress_bar("Initializing the head", len(indices)) as bar, hardware.autocast():
        for pixels in source.iterate_batches(indices, BATCH_SIZE):
            inputs = encode(pixels, network.encoding, dtype=hardware.dtype, channels_last=True)
            features.append(network.extract_features(inputs))
            bar.update(len(pixels))
    network.train()
    return torch.cat(features), torch.from_numpy(source.labels[indices]).to(hardware.device)


def fit_discriminant_head(features: Tensor, labels: Tensor, class_count: int) -> Head:
    """Return a shrunk linear discriminant with equal class priors.

    `features` (N, V, D) holds V views of each image. The variation among an image's views counts
    `INVARIANCE_WEIGHT` times in the covariance, so the head ignores the directions that the views move along.
    """
    flat, view_labels = features.flatten(0, 1).double(), labels.repeat_interleave(features.shape[1])
    mean, std = flat.mean(0), flat.std(0) + 1e-6 * flat.std() + 1e-12
    views = (features - mean) / std
    images = views.mean(1)
    counts = labels.bincount(minlength=class_count).clamp(min=1)
    class_means = (
        images.new_zeros(class_count, images.shape[1]).index_add_(0, labels, images) / counts[:, None]
    )
    between_images, between_views = images - class_means[labels], (views - images[:, None]).flatten(0, 1)
    image_covariance = between_images.T @ between_images / len(between_images)
    view_covariance = between_views.T @ between_views / len(between_views)
    covariance = image_covariance + INVARIANCE_WEIGHT * view_covariance
    variance = (image_covariance + view_covariance).diagonal().mean().clamp(min=0.01)
    covariance.diagonal().add_(SHRINKAGE * variance)
    weight = torch.linalg.solve(covariance, class_means.T).T
    bias = -(weight * class_means).sum(1) / 2
    logits = views.flatten(0, 1) @ weight.T + bias
    scale = min(
        LOGIT_SCALES,
        key=lambda x: functional.cross_entropy(
            x * logits, view_labels, label_smoothing=LABEL_SMOOTHING
        ).item(),
    )
    return Head((scale * weight / std).float(), (scale * (bias - weight @ (mean / std))).float())


def fit_regularized_head(
    features: Tensor, labels: Tensor, prior: Head, penalty: float, row_mask: Tensor | None = None
) -> Head:
    """Fit a class-balanced logistic regression to `features` (N, D).

    `penalty` multiplies the squared distance of the weight from that of `prior`. With `row_mask` (C,), only
    those rows change.
    """
    mean, prior_logits = features.mean(0), functional.linear(features, *prior)
    centered, mask = features - mean, 1 if row_mask is None else row_mask
    class_weights = 1 / labels.bincount(minlength=len(prior.bias)).clamp(min=1).float()
    delta, bias = (torch.zeros_like(tensor, requires_grad=True) for tensor in prior)
    optimizer = torch.optim.LBFGS([delta, bias], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = prior_logits + mask * functional.linear(centered, delta, bias)
        loss = functional.cross_entropy(logits, labels, class_weights)
        loss = loss + penalty * delta.square().sum() + min(penalty, MAX_BIAS_PENALTY) * bias.square().sum()
        loss.backward()
        return loss.detach()

    with torch.enable_grad():
        optimizer.step(compute_loss)
    return Head(prior.weight + delta.detach(), prior.bias + (bias - delta @ mean).detach())


def fit_new_rows(features: Tensor, labels: Tensor, head: Head, is_new: Tensor) -> Head:
    """Return `head` with the rows `is_new` (C,) fitted to `features` (N, D), and the others unchanged."""
    if is_new.all():
        return fit_discriminant_head(features[:, None], labels, len(is_new))
    weight = torch.where(is_new[:, None], head.weight[~is_new].mean(0), head.weight)
    bias = torch.where(is_new, head.bias[~is_new].mean(), head.bias)
    penalty = NEW_ROW_PENALTY * features.var(0).sum().item()
    return fit_regularized_head(features, labels, Head(weight, bias), penalty, is_new)
