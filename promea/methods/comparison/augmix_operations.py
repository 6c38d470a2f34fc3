"""AugMix's nine operations as Pillow computes them, on square uint8 images (N, S, S, 3).

They form three families: geometric, histogram and point operations. Each family takes a `choice` (N,) in
[0, 1), which selects the operation, and a signed `level` (N,) in [-1, 1].
"""

import math

import torch
from torch import Tensor

from promea.ops.augment import augment


def apply_geometric_operation(images: Tensor, choice: Tensor, level: Tensor) -> Tensor:
    """Rotate, shear along x or y, or translate along x or y. Pixels from outside the image are black."""
    size, operation = images.shape[1], (5 * choice).long()
    angle = (operation == 0) * (30 * level).trunc() * (math.pi / 180)
    shear_x, shear_y = ((operation == index) * 0.3 * level for index in (1, 2))
    shift_x, shift_y = ((operation == index) * (level * size / 3).trunc() * (2 / size) for index in (3, 4))
    cos, sin = angle.cos(), angle.sin()
    # A shear fixes the top or left edge, not the center.
    entries = [cos, shear_x - sin, shear_x + shift_x, shear_y + sin, cos, shear_y + shift_y]
    warp = torch.stack(entries, dim=1).view(-1, 2, 3)

    identity = torch.eye(3, 4, device=images.device)
    rounding = 255 * identity
    rounding[:, 3].fill_(0.5)
    warped = augment(images, warp, identity.expand(len(images), 3, 4), rounding)
    centers = torch.linspace(1 / size - 1, 1 - 1 / size, size, device=images.device)
    x_axis, y_axis, offset = warp[..., None, None].unbind(2)
    x, y = (x_axis * centers + (y_axis * centers[:, None] + offset)).abs_().unbind(1)
    planes = warped.mul_(torch.maximum(x, y).lt_(1)[:, None]).to(torch.uint8)
    return torch.stack(planes.unbind(1), dim=3)


def apply_histogram_operation(images: Tensor, choice: Tensor, level: Tensor) -> Tensor:
    """Autocontrast or equalize each channel by its own histogram. `level` is unused."""
    values = torch.arange(256, device=images.device)
    planes = images.flatten(1, 2).mT.to(torch.int64, memory_format=torch.contiguous_format)
    ones = planes.new_ones(()).expand_as(planes)
    counts = planes.new_zeros(len(images), 3, 256).scatter_add_(2, planes, ones)
    minimum = torch.where(counts > 0, values, 256).amin(2, keepdim=True)
    maximum = torch.where(counts > 0, values, 0).amax(2, keepdim=True)

    span = maximum - minimum
    rescaled = torch.where(span > 0, (values - minimum) * 255 // span.clamp(min=1), values)
    step = (planes.shape[2] - counts.gather(2, maximum)) // 255
    equalized = torch.where(step > 0, (counts.cumsum(2) - counts + step // 2) // step.clamp(min=1), values)
    table = torch.where(choice[:, None, None] < 0.5, rescaled, equalized).clamp(0, 255).to(torch.uint8)
    return torch.stack(table.gather(2, planes).unbind(1), dim=2).view(images.shape)


def apply_point_operation(images: Tensor, choice: Tensor, level: Tensor) -> Tensor:
    """Posterize to 4 bits or fewer, or solarize."""
    is_posterize, level = (choice < 0.5)[:, None, None, None], level.abs()[:, None, None, None]
    bit_mask = torch.where(is_posterize, 256 - 16 * 2 ** (4 * level).floor(), 255).to(torch.uint8)
    threshold = torch.where(is_posterize, 255, 255 - (256 * level).floor()).clamp(min=0).to(torch.uint8)
    return (images & bit_mask) ^ (images > threshold).to(torch.uint8) * 255


def apply_operations(images: Tensor, choice: Tensor, level: Tensor) -> Tensor:
    """Apply one operation to each image. The row index selects the family, so shuffle the rows first."""
    families = apply_geometric_operation, apply_histogram_operation, apply_point_operation
    boundaries = [round(len(images) * 5 / 9), round(len(images) * 7 / 9)]
    chunks = (tensor.tensor_split(boundaries) for tensor in (images, choice, level))
    return torch.cat([family(*arguments) for family, *arguments in zip(families, *chunks, strict=True)])
