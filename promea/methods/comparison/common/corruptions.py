"""ACVC's 22 corruptions at five severities, on square float32 RGB images (N, 3, S, S) in [0, 1].

Nineteen take their constants from bethgelab/imagecorruptions, and three from ExplainableML/ACVC. Lengths are
in pixels at 224 px, and scale with the image size. Frost, fog, spatter and glass blur are generated from
random fields, because the originals need photographs or per-pixel loops.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from promea import ops
from promea.data.augmentation import LUMA_WEIGHTS
from promea.methods.comparison.common import spatial
from promea.methods.comparison.common.jpeg_artifacts import JpegArtifacts
from promea.ops.amplitude import amplitude, scale_phase
from promea.runtime.device import disable_autocast

NUM_SEVERITIES = 5
JPEG_QUALITIES = (25, 18, 15, 10, 7)
ICE_RGB, WATER_RGB, MUD_RGB = (215, 235, 255), (175, 238, 238), (63, 42, 20)


class RandomInputs(NamedTuple):
    noise: Tensor
    """Standard normal, (N, 3, S, S)."""
    uniform: Tensor
    """Uniform in [0, 1), (N, 1, 1, 1)."""


Corruption = Callable[..., Tensor]
SEVERITY_CONSTANTS: dict[Corruption, tuple[Sequence[float], ...]] = {}


def register_corruption(*constants: Sequence[float]) -> Callable[[Corruption], Corruption]:
    """Each row of `constants` has one value per severity, and becomes one (N, 1, 1, 1) argument."""

    def register_function(corruption: Corruption) -> Corruption:
        SEVERITY_CONSTANTS[corruption] = constants
        return corruption

    return register_function


@register_corruption((0.08, 0.12, 0.18, 0.26, 0.38))
def add_gaussian_noise(images: Tensor, random: RandomInputs, std: Tensor) -> Tensor:
    return images + std * random.noise


@register_corruption((0.15, 0.2, 0.35, 0.45, 0.6))
def add_speckle_noise(images: Tensor, random: RandomInputs, std: Tensor) -> Tensor:
    return images * (1 + std * random.noise)


@register_corruption((60, 25, 12, 5, 3))
def add_shot_noise(images: Tensor, random: RandomInputs, photon_count: Tensor) -> Tensor:
    # The Poisson quantile of the noise: exact for a count of 0, and by the Cornish-Fisher series above it.
    mean, z = images * photon_count, random.noise
    count = (mean + mean.sqrt() * z + (z.square() - 1) / 6).round().clamp(min=1)
    return count * (torch.special.ndtr(z) > torch.exp(-mean)) / photon_count


@register_corruption((0.03, 0.06, 0.09, 0.17, 0.27))
def add_impulse_noise(images: Tensor, random: RandomInputs, fraction: Tensor) -> Tensor:
    is_impulse = random.noise.abs() > math.sqrt(2) * torch.erfinv(1 - fraction)
    return torch.where(is_impulse, random.noise.sign(), images)


@register_corruption((1, 2, 3, 4, 6))
def apply_gaussian_blur(images: Tensor, random: RandomInputs, sigma: Tensor) -> Tensor:
    return spatial.apply_gaussian_blur(images, sigma, max_sigma=6)


@register_corruption((3, 4, 6, 8, 10))
def apply_defocus_blur(images: Tensor, random: RandomInputs, radius: Tensor) -> Tensor:
    return spatial.apply_disk_blur(images, radius, max_radius=10)


@register_corruption((20, 30, 30, 30, 40), (3, 5, 8, 12, 15))
def apply_motion_blur(images: Tensor, random: RandomInputs, length: Tensor, sigma: Tensor) -> Tensor:
    angle = (random.uniform - 0.5) * math.pi / 2
    return spatial.apply_motion_blur(images, length, sigma, angle, max_length=40)


@register_corruption((1.11, 1.15, 1.2, 1.24, 1.3))
def apply_zoom_blur(images: Tensor, random: RandomInputs, max_zoom: Tensor) -> Tensor:
    # Four pairwise averages give the mean of sixteen zoom factors.
    for steps in (1, 2, 4, 8):
        images = images.lerp(spatial.zoom_images(images, max_zoom ** (steps / 15)), 0.5)
    return images


@register_corruption((0.7, 0.9, 1, 1.1, 1.5), (1, 2, 2, 3, 4), (2, 1, 3, 2, 2))
def apply_glass_blur(images: Tensor, random: RandomInputs, *constants: Tensor) -> Tensor:
    sigma, max_offset, iterations = constants
    # One displacement, with the variance of `iterations` pixel swaps within `max_offset`.
    offsets = (iterations * (4 * max_offset.square() - 1) / 12).sqrt() * random.noise[:, :2]
    blurred = spatial.apply_gaussian_blur(images, sigma, max_sigma=1.5)
    shuffled = spatial.resample_images(blurred, spatial.create_displaced_grid(offsets), "nearest")
    return spatial.apply_gaussian_blur(shuffled, sigma, max_sigma=1.5)


@register_corruption((1.5, 2, 2.5, 2.5, 3), (2, 2, 1.7, 1.5, 1.4))
def add_fog(images: Tensor, random: RandomInputs, density: Tensor, decay: Tensor) -> Tensor:
    # The spectrum of a plasma fractal whose amplitude decreases by decay ** 2 per octave.
    fog = spatial.create_power_law_field(random.noise[:, :1], 1 + 2 * decay.log2())
    fog = fog - fog.amin((2, 3), keepdim=True)
    image_max, fog_max = (tensor.amax((1, 2, 3), keepdim=True) for tensor in (images, fog))
    return (images + density * fog / fog_max) * (image_max / (image_max + density))


@register_corruption((1, 0.8, 0.7, 0.65, 0.6), (0.4, 0.6, 0.7, 0.7, 0.75))
def add_frost(images: Tensor, random: RandomInputs, image_weight: Tensor, ice_weight: Tensor) -> Tensor:
    fields = spatial.create_power_law_field(random.noise[:, :2], 1.2 + 0.4 * random.uniform)
    ridges, patches = fields.split(1, dim=1)
    ice = (0.4 + 0.45 * torch.exp(-3 * ridges.abs()) + 0.12 * patches).clamp(0, 1)
    return image_weight * images + ice_weight * _create_color(ICE_RGB, images) * ice


@register_corruption(
    (0.1, 0.2, 0.55, 0.55, 0.55),
    (3, 2, 4, 4.5, 2.5),
    (0.5, 0.5, 0.9, 0.85, 0.85),
    (20, 24, 24, 24, 24),
    (4, 4, 8, 8, 12),
    (0.8, 0.7, 0.7, 0.65, 0.55),
)
def add_snow(images: Tensor, random: RandomInputs, *constants: Tensor) -> Tensor:
    mean, size, threshold, length, sigma, image_weight = constants
    flakes = mean + 0.3 * spatial.zoom_images(random.noise[:, :1], size * spatial.get_pixel_scale(images))
    flakes, angle = flakes.clamp(max=1) * (flakes >= threshold), (random.uniform - 1.5) * math.pi / 2
    flakes = spatial.apply_motion_blur(flakes, length, sigma, angle, max_length=24)
    luma = (images * _create_color([255 * weight for weight in LUMA_WEIGHTS], images)).sum(1, keepdim=True)
    return images.maximum(1.5 * luma + 0.5).lerp(images, image_weight) + (flakes + flakes.flip(2, 3))


@register_corruption((4, 3, 2, 1, 1), (0.13, 0.1, 0.1, 0, -0.05), (0.6, 0.6, 0.5, 0, 0))
def add_spatter(images: Tensor, random: RandomInputs, sigma: Tensor, cutoff: Tensor, water: Tensor) -> Tensor:
    """Add water, or mud where `water` is 0. `cutoff` is in standard deviations of the unblurred noise."""
    liquid = spatial.create_smooth_field(random.noise[:, :1], sigma) / (2 * math.sqrt(math.pi) * sigma)
    drops = (liquid > cutoff).float()
    depth = spatial.apply_gaussian_blur(drops, torch.full_like(sigma, 1.5), max_sigma=1.5)
    with_mud = images.lerp(_create_color(MUD_RGB, images), depth * (depth >= 0.8) * (water == 0))
    return with_mud + water * drops * depth * _create_color(WATER_RGB, images)


@register_corruption((12.5, 16.25, 21.25, 25, 30))
def apply_elastic_transform(images: Tensor, random: RandomInputs, strength: Tensor) -> Tensor:
    # The standard deviation of uniform noise within sigma / 2, after a blur by sigma.
    std = strength / (4 * math.sqrt(3 * math.pi))
    sigma = torch.full_like(strength, 0.01 * spatial.PAPER_IMAGE_SIZE)
    offsets = std * spatial.create_smooth_field(random.noise[:, :2], sigma)
    return spatial.resample_images(images, spatial.create_displaced_grid(offsets))


@register_corruption((0.6, 0.5, 0.4, 0.3, 0.25))
def pixelate_images(images: Tensor, random: RandomInputs, scale: Tensor) -> Tensor:
    size, planes = images.shape[-1], images.flatten(2)
    columns = (2 * torch.arange(size, device=images.device) + 1) * (size * scale).long() // (2 * size)
    cells = (columns.mT * size + columns).flatten(2).expand_as(planes)
    means = torch.zeros_like(planes).scatter_reduce(2, cells, planes, "mean", include_self=False)
    return means.gather(2, cells).view(images.shape)


@register_corruption((0.4, 0.3, 0.2, 0.1, 0.05))
def reduce_contrast(images: Tensor, random: RandomInputs, factor: Tensor) -> Tensor:
    return images.mean((2, 3), keepdim=True).lerp(images, factor)


@register_corruption((0.1, 0.2, 0.3, 0.4, 0.5))
def increase_brightness(images: Tensor, random: RandomInputs, offset: Tensor) -> Tensor:
    """Add `offset` to the HSV value."""
    value = images.amax(1, keepdim=True)
    return (value + offset).clamp(max=1) * (1 - (value - images) / value.clamp(min=1 / 255))


@register_corruption((0.3, 0.1, 2, 5, 20), (0, 0, 0, 0.1, 0.2))
def adjust_saturation(images: Tensor, random: RandomInputs, factor: Tensor, offset: Tensor) -> Tensor:
    """Scale and offset the HSV saturation. As in HSV, the hue of gray is red."""
    value = images.amax(1, keepdim=True)
    chroma, min_chroma = value - images.amin(1, keepdim=True), 0.5 / 255
    cmy = torch.where(chroma > min_chroma, (value - images) / chroma, _create_color((0, 255, 255), images))
    return value - cmy * (chroma * factor + value * offset).minimum(value)


@register_corruption((2, 4, 6, 8, 11))
def apply_high_pass(images: Tensor, random: RandomInputs, cutoff: Tensor) -> Tensor:
    passband = spatial.compute_frequencies(images) > cutoff - 1e-3
    return ops.recombine(images, amplitude(images) * passband).abs()


@register_corruption((0.95, 0.9, 0.85, 0.8, 0.75))
def apply_constant_amplitude(images: Tensor, random: RandomInputs, constant: Tensor) -> Tensor:
    return _wrap_to_uint8_range(ops.recombine(images, constant / spatial.PAPER_IMAGE_SIZE))


@register_corruption((0.9, 0.8, 0.7, 0.6, 0.5))
def apply_phase_scaling(images: Tensor, random: RandomInputs, factor: Tensor) -> Tensor:
    return _wrap_to_uint8_range(scale_phase(images, factor.flatten()))


class Corruptions(nn.Module):
    """Applies one corruption at one severity to each image, both uniformly at random.

    Each corruption processes a fixed number of slots, to which a permutation assigns the images. So shapes
    are static, and the cost is little more than one corruption per image.
    """

    def __init__(self) -> None:
        super().__init__()
        self.jpeg = JpegArtifacts(JPEG_QUALITIES)
        self.corruptions = tuple(SEVERITY_CONSTANTS)
        self.row_counts = [len(rows) for rows in SEVERITY_CONSTANTS.values()]
        table = torch.tensor([row for rows in SEVERITY_CONSTANTS.values() for row in rows])
        self.constants = nn.Buffer(table, persistent=False)

    def sample_parameters(self, batch_size: int, image_size: int) -> dict[str, Tensor]:
        device, corruption_count = self.constants.device, len(self.corruptions) + 1
        slot_count = math.ceil(batch_size / corruption_count)
        return {
            "permutation": torch.rand(corruption_count * slot_count, device=device).argsort(),
            "severity": torch.randint(NUM_SEVERITIES, (corruption_count, slot_count), device=device),
            "uniform": torch.rand(corruption_count, slot_count, device=device),
            # The corruptions share the noise, because each applies it to different images.
            "noise": torch.randn(slot_count, 3, image_size, image_size, device=device),
        }

    def forward(self, images: Tensor, random: dict[str, Tensor]) -> Tensor:
        permutation, severity = random["permutation"], random["severity"]
        slots = images.index_select(0, permutation % len(images)).unflatten(0, severity.shape)
        with disable_autocast(images):
            results = []
            for index, rows in enumerate(self.constants.split(self.row_counts)):
                inputs = RandomInputs(random["noise"], random["uniform"][index, :, None, None, None])
                constants = rows[:, severity[index]][..., None, None, None].unbind()
                results.append(self.corruptions[index](slots[index], inputs, *constants))
            results.append(self.jpeg(slots[-1], severity[-1]))
        return torch.cat(results).index_select(0, permutation.argsort()[: len(images)]).clamp_(0, 1)


def _create_color(rgb: Sequence[float], images: Tensor) -> Tensor:
    # Filled on the device of `images`, because torch.tensor would copy from the host.
    return torch.stack([images.new_full((1, 1), intensity / 255) for intensity in rgb])


def _wrap_to_uint8_range(images: Tensor) -> Tensor:
    """The authors cast to uint8 without clamping. Only that overflow reveals constant-amplitude edges."""
    return (255 * images).trunc().remainder(256) / 255
