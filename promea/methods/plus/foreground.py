"""Foreground segmentation by color alone: precise on a uniform background, approximate otherwise."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from promea.data.source_domain import SourceImages
from promea.methods.plus.image_filters import blur_images, compute_upper_quantile
from promea.ops.augment import encode

COLOR_THRESHOLD = 0.1  # the distance below which two colors count as equal
MIN_UNIFORM_BORDER_FRACTION = 0.7
COARSE_SIZE = 24
OUTLINE_SIZE = 64
SALIENT_FRACTION = 0.5  # large, so that the approximate mask rarely cuts the object
SOURCE_IMAGE_COUNT = 32


class ForegroundMask(NamedTuple):
    mask: Tensor
    """(N, 1, S, S): 1 on the foreground and 0 on the background."""
    contrast: Tensor
    """(N, 1, S, S): each pixel's distance from the median color of the border."""
    has_uniform_background: Tensor
    """(N, 1, 1, 1)"""
    is_line_drawing: Tensor
    """(N, 1, 1, 1): whether the image has only lines on a uniform background."""


def segment_foreground(images: Tensor) -> ForegroundMask:
    """Segment RGB images (N, 3, S, S) in [0, 1]."""
    size, border = images.shape[3], _sample_border(images)
    background = border.sort(2).values[..., border.shape[2] // 2, None]
    deviations = (border - background).abs().amax(1)[:, None, None]
    is_uniform = (deviations < COLOR_THRESHOLD).float().mean(3, keepdim=True) > MIN_UNIFORM_BORDER_FRACTION
    noise_level = deviations.sort(3).values[..., deviations.shape[3] // 2, None]
    contrast = (images - background[..., None]).abs().amax(1, keepdim=True)
    thresholded = (contrast / COLOR_THRESHOLD - (1 + 3 * noise_level / COLOR_THRESHOLD)).clamp(0, 1)

    # Morphological closing: dilation bridges the gaps in an outline, and the filled result is eroded.
    density = blur_images(thresholded, size / 50, OUTLINE_SIZE)
    filled = _fill_enclosed_pixels((50 * density - 1).clamp(0, 1))
    enclosed = (40 * blur_images(filled, OUTLINE_SIZE / 50, size) - 38.4).clamp(0, 1).maximum(thresholded)
    is_hollow = density.sum((2, 3), keepdim=True) < 0.38 * filled.sum((2, 3), keepdim=True)
    is_line_drawing = is_uniform & is_hollow & (noise_level < COLOR_THRESHOLD / 5)
    mask = torch.lerp(_compute_saliency_mask(images), enclosed, is_uniform.float())
    return ForegroundMask(mask, contrast, is_uniform, is_line_drawing)


def compute_source_statistics(source: SourceImages) -> tuple[float, float]:
    """Return the fractions of source images that have a uniform background and that are line drawings."""
    identity, indices = torch.eye(3, 4, device=source.store.device), source.sample_indices(SOURCE_IMAGE_COUNT)
    results = (segment_foreground(encode(pixels, identity)) for pixels in source.iterate_batches(indices, 8))
    flags = [torch.cat([result.has_uniform_background, result.is_line_drawing], dim=1) for result in results]
    return tuple(torch.cat(flags).float().mean(0).flatten().tolist())


def _sample_border(images: Tensor) -> Tensor:
    step = max(1, images.shape[3] // COARSE_SIZE)
    edges = [images[..., 0, ::step], images[..., -1, ::step], images[..., ::step, 0], images[..., ::step, -1]]
    return torch.cat(edges, dim=2)


def _fill_enclosed_pixels(mask: Tensor) -> Tensor:
    """Set the pixels that have `mask` on all four sides. Unlike a flood fill, it tolerates gaps."""
    enclosed = []
    for dim in (2, 3):
        prefix_sum = mask.cumsum(dim)
        enclosed.append(torch.minimum(prefix_sum, prefix_sum.narrow(dim, -1, 1) - prefix_sum + mask))
    return torch.minimum(*enclosed).clamp(0, 1)


def _compute_saliency_mask(images: Tensor) -> Tensor:
    """Select the region that is near the center and has colors that are rare on the border."""
    size = images.shape[3]
    coarse = functional.avg_pool2d(images, max(1, size // COARSE_SIZE), ceil_mode=True)
    pixels, border = coarse.flatten(2), _sample_border(coarse)[..., ::3]
    distances = pixels.square().sum(1)[..., None] - 2 * pixels.mT @ border + border.square().sum(1)[:, None]
    similarity = (distances / (-2 * COLOR_THRESHOLD**2)).clamp(min=-25).exp().mean(2)
    rarity = (-8 * similarity).exp().view_as(coarse[:, :1])
    offsets = torch.linspace(-1, 1, coarse.shape[3], device=images.device).square()
    saliency = blur_images(rarity, 1) - 0.5 * (offsets[:, None] + offsets)
    threshold = compute_upper_quantile(saliency, images.new_full((len(images), 1, 1, 1), SALIENT_FRACTION))
    return (12 * blur_images(_fill_enclosed_pixels((saliency > threshold).float()), 1, size) - 4).clamp(0, 1)
