"""The views of a promea-plus step. The batch's rows are clean, amplitude-restyled, instrument, stylized."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from promea import ops
from promea.config.settings import TrainConfig
from promea.data.augmentation import Augmentation
from promea.methods.base import Batch
from promea.methods.plus.instrument_views import imitate_instrument
from promea.methods.plus.options import PlusOptions, ResolvedOptions, resolve_options
from promea.methods.plus.stylizations import STYLIZATIONS, RandomParameters, deform_images, restore_colors
from promea.methods.promea import partition_rows
from promea.models.fine_tuning import BackboneProperties
from promea.models.opponent_colors import OpponentColors
from promea.ops.augment import recolour
from promea.prompts.amplitude import COORDINATE_COUNT, AmplitudeParameterization
from promea.prompts.styles import Styles
from promea.runtime.device import disable_autocast

VIEW_TYPES = ("styles", "renderings", "instruments")


class Restyler(nn.Module):
    def __init__(
        self,
        image_size: int,
        dtype: torch.dtype,
        options: PlusOptions,
        resolved: ResolvedOptions,
        styles: Styles | None,
    ) -> None:
        super().__init__()
        self.dtype, self.options, self.resolved = dtype, options, resolved
        self.style_names = styles.names if styles else ()
        style_codes = styles.style_codes if styles else torch.zeros(0, COORDINATE_COUNT)
        self.codes = nn.Buffer(options.strength * style_codes)
        self.amplitude, self.colors = AmplitudeParameterization(image_size), OpponentColors()
        self.identity_color = nn.Buffer(torch.eye(3, 4), persistent=False)
        self.identity_warp = nn.Buffer(torch.eye(2, 3), persistent=False)
        self.uint8_color = nn.Buffer(255 * torch.eye(3, 4) + torch.tensor([0, 0, 0, 0.5]), persistent=False)
        # Geometric changes are scaled down with the base augmentation's cropping and flipping.
        geometry_scale = min(1, (1 - resolved.augmentation.min_area) / (1 - Augmentation.min_area))
        self.max_rotation = math.radians(options.rotation) * geometry_scale * (resolved.augmentation.flip > 0)
        self.max_deformation = options.wobble * geometry_scale
        self.removal_probability = options.clearing * geometry_scale

    def assign_rows(self, batch_size: int) -> dict[str, range]:
        """Return the nonempty row ranges of "clean", "amplitude", "instrument" and each stylization."""
        styles, instruments, renderings = (
            self.options.styles,
            self.options.instruments,
            self.options.renderings,
        )
        fractions = {"clean": 1 - styles - renderings - instruments, "amplitude": styles}
        fractions |= {"instrument": instruments, "stylized": renderings}
        assignment = partition_rows(range(batch_size), fractions)
        stylized = partition_rows(assignment.pop("stylized"), self.resolved.stylization_weights)
        return {name: rows for name, rows in (assignment | stylized).items() if rows.stop > rows.start}

    def count_clean_rows(self, batch_size: int) -> int:
        return len(self.assign_rows(batch_size).get("clean", ()))

    def forward(self, pixels: Tensor, normalization: Tensor) -> Tensor:
        """Restyle all but the clean rows of several batches, uint8 (steps, N, H, W, 3).

        Returns network inputs (steps, N - clean rows, 3, H, W) under the (3, 4) matrix `normalization`.
        """
        step_count, assignment = len(pixels), self.assign_rows(pixels.shape[1])
        clean_count = len(assignment.pop("clean", ()))
        # Ordering by row and then by step makes each view type one contiguous range over all steps.
        batch = self._sample_batch(pixels[:, clean_count:].transpose(0, 1).flatten(0, 1))
        batches = {
            name: batch.rows(step_count * (rows.start - clean_count), step_count * (rows.stop - clean_count))
            for name, rows in assignment.items()
        }
        views = []
        with disable_autocast(normalization):
            if "amplitude" in batches:
                rotated = self._rotate_warps(batches.pop("amplitude"))
                views.append(self._replace_amplitudes(rotated, normalization))
            if "instrument" in batches:
                views.append(self._imitate_instruments(batches.pop("instrument"), normalization))
            if batches:
                stylized = self._rotate_warps(self._apply_stylizations(batch, batches))
                views.append(stylized.render(normalization, self.dtype, channels_last=True))
        return torch.cat(views).unflatten(0, (-1, step_count)).transpose(0, 1)

    def _sample_batch(self, pixels: Tensor) -> Batch:
        """Sample the base augmentation and all random parameters. Labels and domains are unused."""
        count, device, (warp, color) = len(pixels), pixels.device, self.resolved.augmentation.draw(pixels)
        random = {"rotation": torch.rand(count, device=device)}
        if self.options.styles:
            random["style"] = torch.randint(len(self.codes), (count,), device=device)
            random["style_noise"] = torch.randn(count, COORDINATE_COUNT, device=device)
        if self.options.renderings:
            random |= RandomParameters.sample(count, self.removal_probability, device)._asdict()
        unused = pixels.new_empty(count)
        return Batch(pixels, unused, warp, color, random, unused)

    def _replace_amplitudes(self, batch: Batch, normalization: Tensor) -> Tensor:
        coordinates = self.codes[batch.random["style"]] + self.options.noise * batch.random["style_noise"]
        images = ops.recombine(batch.render(self.colors.from_rgb), self.amplitude(coordinates))
        if not self.resolved.preserves_colors:
            return self.colors.to_network_inputs(images, normalization, self.dtype)
        images = self.colors.to_network_inputs(images, self.identity_color, torch.float32)
        images = restore_colors(batch.render(self.identity_color), images)
        return recolour(images, self.identity_color, normalization, dtype=self.dtype, channels_last=True)

    def _imitate_instruments(self, batch: Batch, normalization: Tensor) -> Tensor:
        identity = self.identity_color
        images = replace(batch, colour=identity.expand_as(batch.colour)).render(identity)
        # Alternating, because consecutive images belong to different steps.
        for offset in range(min(2, len(images))):
            images[offset::2] = imitate_instrument(
                images[offset::2], self.resolved.effects.emphasize_geometry(offset == 0)
            )
        return recolour(images, identity, normalization, dtype=self.dtype, channels_last=True)

    def _apply_stylizations(self, batch: Batch, batches: dict[str, Batch]) -> Batch:
        """Return the last rows of `batch`, which `batches` partitions by stylization, with stylized pixels.

        Color jitter is applied first, so that removed backgrounds stay white. Cropping is left to `render`,
        because a cropped outline cannot be filled.
        """
        outputs, identity, preserves_colors = [], self.identity_color, self.resolved.preserves_colors
        for name, rows in batches.items():
            images = replace(rows, warp=self.identity_warp.expand_as(rows.warp)).render(identity)
            output = STYLIZATIONS[name](images, _get_random_parameters(rows))
            outputs.append(restore_colors(images, output.clamp(0, 1)) if preserves_colors else output)
        images = torch.cat(outputs)
        batch = batch.rows(len(batch) - len(images), len(batch))
        if self.max_deformation:
            images = deform_images(images, _get_random_parameters(batch), self.max_deformation)
        pixels = recolour(images, identity, self.uint8_color, channels_last=True).to(torch.uint8)
        return replace(batch, pixels=pixels.permute(0, 2, 3, 1), colour=identity.expand_as(batch.colour))

    def _rotate_warps(self, batch: Batch) -> Batch:
        return replace(batch, warp=rotate_warps(batch.warp, self.max_rotation, batch.random["rotation"]))


def render_views(pixels: Tensor, view_type: str, options: PlusOptions, settings: TrainConfig) -> Tensor:
    """Return RGB views (N, 3, S, S) of `pixels`, all of one type.

    `view_type` is "styles", "instruments", "renderings" or one stylization. Any style replaces the whole
    amplitude, so these are random and need no CLIP.
    """
    group = "renderings" if view_type in STYLIZATIONS else view_type
    changes: dict[str, Any] = {name: float(name == group) for name in VIEW_TYPES}
    if view_type in STYLIZATIONS:
        changes |= {name: float(name == view_type) for name in STYLIZATIONS}
    options = replace(options, **changes)
    resolved = resolve_options(options, settings, BackboneProperties(True, False, True), 0, 0)
    vectors = torch.randn(options.style_count, COORDINATE_COUNT)
    styles = Styles([""] * len(vectors), vectors, vectors[None])
    restyler = Restyler(pixels.shape[1], torch.float32, options, resolved, styles).to(pixels.device)
    return torch.cat([restyler(chunk[None], restyler.identity_color)[0] for chunk in pixels.split(32)])


def rotate_warps(warps: Tensor, max_angle: float, uniform: Tensor) -> Tensor:
    """Rotate `warps` (N, 2, 3) by up to `max_angle` radians, according to `uniform` (N,) in [0, 1]."""
    angle = max_angle * (2 * uniform - 1)
    cos, sin = angle.cos(), angle.sin()
    rotated = warps[..., :2] @ torch.stack([cos, -sin, sin, cos], dim=1).unflatten(1, (2, 2))
    return torch.cat([rotated, warps[..., 2:]], 2)


def _get_random_parameters(batch: Batch) -> RandomParameters:
    return RandomParameters(*(batch.random[name] for name in RandomParameters._fields))
