"""An approximation of Progressive Random Convolutions for Single Domain Generalization (Choi et al., 2023).

Each image gets a second view from one to ten passes through the same untrained block: a deformable 3 x 3
convolution, standardization, a random scale and shift, and tanh. The loss is cross-entropy on both views.

The authors released no code; the constants are from two unofficial implementations. The paper recipes sample
one block per batch. The others sample one per image, so that a short run covers as many styles as a long one,
and give a kernel's nine taps one offset, so the deformable convolution becomes a warp and a regular one.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from promea.config import option_types
from promea.methods.base import Batch, Method
from promea.methods.comparison.common import spatial
from promea.runtime.device import disable_autocast

NUM_TAPS = 9
MIN_WINDOW_SIGMA = 1e-3
# The power spectrum of the offsets is proportional to frequency ** -10.
FIELD_EXPONENT = 5.0


@dataclass(frozen=True, kw_only=True)
class ProRandConvOptions(option_types.ValidatedOptions):
    repeats: option_types.PositiveInt = 10
    offset: option_types.NonNegative = 0.5
    contrast: option_types.Positive = 0.5


def diversify_contrast(images: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Standardize each channel, and apply `scale` and `shift` (N, 3) and then tanh."""
    planes = images.reshape(1, -1, *images.shape[2:])
    # tanh(x) = 2 sigmoid(2 x) - 1, which is several times faster on a CPU.
    doubled = functional.group_norm(planes, planes.shape[1], 2 * scale.flatten(), 2 * shift.flatten(), 1e-6)
    return doubled.sigmoid_().mul_(2).sub_(1).view(images.shape)


def apply_shared_block(images: Tensor, random: dict[str, Tensor], max_repeats: int) -> Tensor:
    """Avoids torchvision's `deform_conv2d`, which some versions launch outside the stream being captured."""
    batch_size, _, _, size = images.shape
    steps = torch.arange(-1, 2, device=images.device)
    tap_offsets = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=2).view(NUM_TAPS, 1, 1, 2)
    # The sampled offsets are (y, x) for each tap, and a grid holds (x, y).
    random_offsets = random["offsets"].view(NUM_TAPS, 2, size, size).flip(1).permute(0, 2, 3, 1)
    offsets = (tap_offsets + random_offsets * spatial.get_pixel_scale(images)) * (2 / size)
    grid = (spatial.create_identity_grid(images) + offsets).flatten(0, 1).expand(batch_size, -1, -1, -1)
    kernel = random["kernels"][0].flatten(1).expand(batch_size, -1, -1)
    scale, shift = (random[name].expand(batch_size, 3) for name in ("scale", "shift"))
    for repeat in range(max_repeats):
        taps = functional.grid_sample(images, grid, align_corners=False).view(batch_size, 3 * NUM_TAPS, -1)
        outputs = diversify_contrast((kernel @ taps).view(images.shape), scale, shift)
        images = torch.where(random["repeats"] > repeat, outputs, images)
    return images


def apply_per_image_blocks(images: Tensor, random: dict[str, Tensor], max_repeats: int) -> Tensor:
    """`random["repeats"]` increases evenly with the row index, so each pass skips more of the first rows."""
    grid, images = spatial.create_displaced_grid(random["offsets"]).expand(3, -1, -1, -1), images.clone()
    for repeat in range(max_repeats):
        start, is_boundary_row = divmod(repeat * len(images), max_repeats)
        active = images[start:]
        kernels, scale, shift = (random[name][start:] for name in ("kernels", "scale", "shift"))
        # All planes share one grid. grid_sample parallelizes over the batch only, so they form three batches.
        planes = spatial.resample_images(active.view(3, -1, *images.shape[2:]), grid).flatten(0, 1)[None]
        convolved = functional.conv2d(planes, kernels.flatten(0, 1), padding=1, groups=len(active))
        outputs = diversify_contrast(convolved.view_as(active), scale, shift)
        if is_boundary_row:
            outputs[0] = torch.where(random["repeats"][start] > repeat, outputs[0], images[start])
        images[start:] = outputs
    return images


class ProRandConv(Method[ProRandConvOptions]):
    options_type = ProRandConvOptions

    def views_per_image(self) -> float:
        return 2.0

    def draw(self, images: int) -> dict[str, Tensor]:
        options, device, image_size = self.options, self.task.hardware.device, self.task.source.image_size
        block_count, field_count = (1, 2 * NUM_TAPS) if self.task.recipe.match_paper else (images, 2)
        sigma, jitter = torch.rand(2, block_count, device=device)
        variance = sigma.clamp(min=MIN_WINDOW_SIGMA).square()[:, None, None]
        squared_steps = torch.arange(-1, 2, device=device).square()
        window = torch.exp(-(squared_steps + squared_steps[:, None]) / (2 * variance))
        weights = torch.randn(block_count, 3, 3, 3, 3, device=device) / math.sqrt(3 * NUM_TAPS)
        scale, shift = options.contrast * torch.randn(2, block_count, 3, device=device)
        noise = torch.randn(1, field_count, image_size, image_size, device=device)
        field = spatial.create_power_law_field(noise, noise.new_full((1, 1, 1, 1), FIELD_EXPONENT))
        # The batch is shuffled, so stratified repeat counts in row order are still uniform for each image.
        ranks = torch.arange(block_count, device=device) * options.repeats + (jitter * options.repeats).long()
        return {
            "kernels": weights * window[:, None, None],
            "scale": scale,
            "shift": shift,
            "offsets": options.offset * torch.rand((), device=device) * field,
            "repeats": 1 + ranks // block_count,
        }

    def loss(self, batch: Batch) -> Tensor:
        transform = apply_shared_block if self.task.recipe.match_paper else apply_per_image_blocks
        clean = batch.render(self.network.encoding)
        with disable_autocast(clean):
            views = torch.cat([clean, transform(clean, batch.random, self.options.repeats)])
        inputs = views.to(self.task.hardware.dtype, memory_format=torch.channels_last)
        return functional.cross_entropy(self.network(inputs), batch.labels.repeat(2))
