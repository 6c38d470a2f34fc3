"""RGB conversion and a consistency loss, for methods that train on several augmented views of an image."""

import torch
from torch import Tensor

from promea.methods.base import Batch, Method
from promea.ops.augment import recolour

MIN_PROBABILITY = 1e-7


def to_rgb(batch: Batch) -> Tensor:
    """Return the augmented images as float32 RGB (N, 3, H, W) in [0, 1]."""
    return batch.render(torch.eye(3, 4, device=batch.pixels.device))


def from_rgb(images: Tensor, method: Method) -> Tensor:
    """Clamp RGB `images` to [0, 1], and normalize them as inputs of the network of `method`."""
    identity, dtype = torch.eye(3, 4, device=images.device), method.task.hardware.dtype
    return recolour(images, identity, method.network.encoding, dtype=dtype, channels_last=True)


def compute_js_divergence(log_probabilities: Tensor) -> Tensor:
    """Return the Jensen-Shannon divergence between the views of (views, N, outcomes), averaged over N."""
    probabilities = log_probabilities.exp()
    mixture = probabilities.mean(0).clamp(min=MIN_PROBABILITY).log()
    return (probabilities * (log_probabilities - mixture)).sum(2).mean()
