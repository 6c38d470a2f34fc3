"""The style generator of L2D, which StyDeSty and our CADA share.

Each spatial branch is an unpadded random convolution, an instance norm, a learned scale and shift, a random
transposed convolution and tanh. The color branch is a random 1 x 1 convolution, dropout and tanh. The
authors' kernel sizes are for 224 px; ours scale down with the image size, to a minimum of 3 x 3.

Large kernels over three channels underutilize vector units and tensor cores. So the image is unshuffled into
4 x 4 blocks with 48 channels, on which the equivalent convolutions are at most 5 x 5.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

BLOCK_SIZE = 4
PAPER_IMAGE_SIZE = 224
COLOR_DROPOUT = 0.2
# The branch weights are divided by their sum, whose magnitude is clamped to at least this.
MIN_WEIGHT_SUM = 1e-3


class BranchConfig(NamedTuple):
    kernel_size: int
    num_channels: int = 3
    per_pixel: bool = True
    """Whether the scale and shift are per position and channel, or per channel only."""
    gain: float = 1.0

    def scale_kernel(self, image_size: int) -> "BranchConfig":
        nearest_odd = self.kernel_size * min(image_size, PAPER_IMAGE_SIZE) // (2 * PAPER_IMAGE_SIZE) * 2 + 1
        return self._replace(kernel_size=max(3, nearest_odd))


L2D_BRANCHES = tuple(BranchConfig(kernel_size) for kernel_size in (5, 9, 13, 17))


def _unshuffle_kernel(weight: Tensor) -> Tensor:
    """Return the kernel for `pixel_unshuffle(x, BLOCK_SIZE)` that is equivalent to `weight` for `x`.

    The odd kernel size is first zero-padded to one more than a multiple of `BLOCK_SIZE`.
    """
    out_channels, in_channels, kernel_size, _ = weight.shape
    margin = (1 - kernel_size) % BLOCK_SIZE // 2
    size = (kernel_size + 2 * margin) // BLOCK_SIZE + 1
    # One shifted copy of the kernel for each output pixel of a block.
    padded = functional.pad(weight, [BLOCK_SIZE - 1 + margin] * 4)
    shifted = padded.unfold(2, BLOCK_SIZE * size, 1).unfold(3, BLOCK_SIZE * size, 1).flip(2, 3)
    blocks = shifted.reshape(out_channels, in_channels, BLOCK_SIZE, BLOCK_SIZE, size, BLOCK_SIZE, size, -1)
    return blocks.permute(0, 2, 3, 1, 5, 7, 4, 6).reshape(out_channels * BLOCK_SIZE**2, -1, size, size)


def _transform_colors(blocks: Tensor, affine: Tensor) -> Tensor:
    """Apply the (3, 4) `affine` matrix to each pixel of unshuffled images."""
    weight = _unshuffle_kernel(affine[:, :3, None, None])
    return functional.conv2d(blocks, weight, _repeat_channels(affine[:, 3], 0))


def _repeat_channels(per_channel: Tensor, dim: int) -> Tensor:
    return per_channel.repeat_interleave(BLOCK_SIZE**2, dim)


class Branch(nn.Module):
    def __init__(self, config: BranchConfig, padded_size: int) -> None:
        super().__init__()
        self.config = config
        kernel_size, num_channels, per_pixel, _ = config
        map_size = (padded_size - kernel_size + 1) // BLOCK_SIZE
        shape = (num_channels * BLOCK_SIZE**2, map_size, map_size) if per_pixel else (num_channels, 1, 1)
        self.scale = nn.Parameter(1 + 0.1 * torch.randn(1, *shape))
        self.shift = nn.Parameter(0.1 * torch.randn(1, *shape))
        self.weight_count = 2 * num_channels * 3 * kernel_size**2 + 3

    def build_kernels(self, uniform: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Scale `uniform` in [-1, 1] to torch's default initialization of both kernels and the second bias.

        The first convolution needs no bias, because the norm cancels it.
        """
        kernel_size, num_channels, _, gain = self.config
        weights = uniform / math.sqrt(3 * kernel_size**2)
        in_kernel, out_kernel = weights[:-3].view(2, num_channels, 3, kernel_size, kernel_size)
        return in_kernel, gain * out_kernel, weights[-3:]

    def forward(self, blocks: Tensor, uniform: Tensor) -> Tensor:
        in_kernel, out_kernel, bias = self.build_kernels(uniform)
        x = functional.conv2d(blocks, _unshuffle_kernel(in_kernel))
        x = functional.group_norm(x, self.config.num_channels)
        scale, shift = self.scale.to(x.dtype), self.shift.to(x.dtype)
        if not self.config.per_pixel:
            scale, shift = _repeat_channels(scale, 1), _repeat_channels(shift, 1)
        x = x * scale + shift
        return functional.conv_transpose2d(x, _unshuffle_kernel(out_kernel), _repeat_channels(bias, 0)).tanh()


class StyleGenerator(nn.Module):
    """Restyles normalized images. It is trained with fixed kernels, and applied with resampled ones."""

    def __init__(self, configs: Sequence[BranchConfig], image_size: int, blend: float) -> None:
        super().__init__()
        self.blend = blend
        self.padded_size = BLOCK_SIZE * math.ceil(image_size / BLOCK_SIZE)
        branches = [Branch(config.scale_kernel(image_size), self.padded_size) for config in configs]
        self.branches = nn.ModuleList(branches)
        self.weight_counts = [3 * 4, *(branch.weight_count for branch in branches)]
        self.fixed_kernels = nn.Buffer(torch.empty(sum(self.weight_counts)).uniform_(-1, 1))

    def sample_parameters(self, batch_size: int) -> dict[str, Tensor]:
        device, size = self.fixed_kernels.device, self.padded_size // BLOCK_SIZE
        weights = torch.randn(len(self.weight_counts), device=device)
        total = weights.sum()
        dropout = torch.rand(batch_size, size, size, 3 * BLOCK_SIZE**2, device=device).permute(0, 3, 1, 2)
        return {
            "kernels": torch.empty_like(self.fixed_kernels).uniform_(-1, 1),
            "branch_weights": weights / total.abs().clamp_min(MIN_WEIGHT_SUM).copysign(total),
            "color_keep_mask": dropout >= COLOR_DROPOUT,
        }

    def forward(self, x: Tensor, normalization: Tensor, random: dict[str, Tensor] | None = None) -> Tensor:
        """Restyle `x` (N, 3, S, S). Without `random`, use the fixed kernels, equal weights and no dropout."""
        image_size = x.shape[3]
        if image_size < self.padded_size:
            x = functional.pad(x, [0, self.padded_size - image_size] * 2, "replicate").to(x.dtype)
        blocks = functional.pixel_unshuffle(x, BLOCK_SIZE).contiguous(memory_format=torch.channels_last)

        kernels = (self.fixed_kernels if random is None else random["kernels"]).split(self.weight_counts)
        recolored = _transform_colors(blocks, kernels[0].view(3, 4) / math.sqrt(3))
        if random is None:
            weights = self.fixed_kernels.new_full([len(kernels)], 1 / len(kernels))
        else:
            weights = random["branch_weights"]
            recolored = recolored * random["color_keep_mask"] / (1 - COLOR_DROPOUT)
        total = weights[0] * recolored.tanh()
        for index, branch in enumerate(self.branches, 1):
            total = total + weights[index] * branch(blocks, kernels[index])

        restyled = _transform_colors(total.sigmoid(), self.blend * normalization) + (1 - self.blend) * blocks
        images = functional.pixel_shuffle(restyled, BLOCK_SIZE)[:, :, :image_size, :image_size]
        return images.contiguous(memory_format=torch.channels_last)
