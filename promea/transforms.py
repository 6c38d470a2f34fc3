"""Restyling and alignment for a custom training loop and a custom classifier."""

import functools
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, get_args

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.transforms import v2

from promea import ops
from promea.config.keywords import Normalization
from promea.config.settings import Alignment
from promea.data.adapters.image_sampling import remove_label
from promea.data.adapters.in_memory_images import check_unit_range
from promea.errors import PromeaError, format_names, require
from promea.models.aligner import Aligner, AlignerConfig, Mixing
from promea.models.alignment_modes import classify_in_modes
from promea.models.classifier import GATE_QUANTILE, compute_flat_mask, compute_flat_pixel_fraction
from promea.models.normalization import create_normalization_matrix
from promea.models.opponent_colors import OpponentColors
from promea.ops.augment import encode, recolour
from promea.prompts.amplitude import COORDINATE_COUNT, AmplitudeParameterization
from promea.prompts.style_set import StyleSet

type StylesSource = StyleSet | str | os.PathLike[str] | Sequence[str]
"""A `StyleSet`, a run directory, a styles file, or a list of style names."""

# Bounds the size of float intermediates. On a CPU they then fit the cache, and their memory is reused.
_PIXELS_PER_CHUNK = {"cpu": 6 * 224**2, "other": 256 * 224**2}


class Restyle(v2.Transform):
    """Replace the Fourier amplitude of each image, with probability `p`, by that of a random style.

    Args:
        styles: A `StyleSet`, a run directory, a styles file, or a list of style names.
        p: The probability that an image is restyled. The frames of a video share one sample.
        noise: The standard deviation of the Gaussian noise that is added to the style's coordinates.

    Shape:
        - Input: RGB or L PIL images, or tensors (..., C, H, W) with C = 1 or 3 and H * W >= 2, of uint8 or
          of floats in [0, 1].
        - Output: the same type, shape, dtype and device. The other items of a sample are passed through.

    Raises:
        PromeaError: If an argument is invalid, or an image is normalized or of an unsupported type or shape.
    """

    def __init__(self, styles: StylesSource, p: float = 0.5, noise: float = 0.8) -> None:
        super().__init__()
        require(0 <= p <= 1, f"p must be a probability from 0 to 1, not {p}")
        require(0 <= noise < math.inf, f"noise must be finite and 0 or more, not {noise}")
        self.styles, self.p, self.noise = _to_style_set(styles), p, noise
        self._check_range = _RangeCheck(
            "Put Restyle before Normalize, on uint8 or after ToDtype(scale=True)."
        )

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        """Sample on the CPU, so that a seed gives the same result on every device, without synchronizing."""
        image = next(filter(_is_image, flat_inputs), None)
        require(image is not None, "Restyle found no image: it takes PIL images and tensors, not arrays")
        item_ndim = 4 if isinstance(image, tv_tensors.Video) else 3
        count = math.prod(image.shape[:-item_ndim]) if isinstance(image, Tensor) else 1
        styles = self.styles.coordinates[torch.randint(len(self.styles.words), (count,))]
        coordinates = styles + self.noise * torch.randn(count, COORDINATE_COUNT, dtype=styles.dtype)
        return {"apply_mask": torch.rand(count) < self.p, "coordinates": coordinates}

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        if not _is_image(inpt):
            return inpt
        if isinstance(inpt, Image.Image):
            require(inpt.mode in ("RGB", "L"), f"Restyle takes RGB and L images, not {inpt.mode}: convert it")
            return v2.functional.to_pil_image(self.transform(v2.functional.pil_to_tensor(inpt), params))
        restyled = self._restyle_tensor(inpt.as_subclass(Tensor), **params)
        return tv_tensors.wrap(restyled, like=inpt) if isinstance(inpt, tv_tensors.TVTensor) else restyled

    def _restyle_tensor(self, images: Tensor, apply_mask: Tensor, coordinates: Tensor) -> Tensor:
        _check_images(images, (1, 3))
        self._check_range(images)
        flat, count = images.reshape(-1, *images.shape[-3:]), len(apply_mask)
        frame_count = len(flat) // max(count, 1)
        require(frame_count * count == len(flat), f"one sample has batches of {count} and {len(flat)} images")
        rows = apply_mask.repeat_interleave(frame_count).nonzero()[:, 0]
        if not len(rows):
            return images
        coordinates = coordinates[rows // frame_count].to(flat.device, non_blocking=True)

        constants, chunk_size = _get_constants(*flat.shape[2:], flat.device), _get_chunk_size(flat)
        restyles_all = len(rows) == len(flat)
        output = torch.empty_like(flat) if restyles_all else flat.clone()
        rows = rows if restyles_all else rows.to(flat.device, non_blocking=True)
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            if restyles_all:
                output[chunk] = _replace_amplitudes(flat[chunk], coordinates[chunk], constants)
            else:
                selected = flat.index_select(0, rows[chunk])
                restyled = _replace_amplitudes(selected, coordinates[chunk], constants)
                output.index_copy_(0, rows[chunk], restyled.to(output.dtype))
        return output.view(images.shape)


class Aligned(nn.Module):
    """Wrap a classifier so that it sees each image with the amplitude of the most similar mix of styles.

    Args:
        classifier: A module that maps images (N, 3, H, W) to logits (N, classes).
        styles: A `StyleSet`, a run directory, a styles file, or a list of style names.
        mode: "off" classifies the image and "always" its aligned view. "gate" aligns only the images whose
            similarity to the styles is below `threshold`. "blend" returns the log of the mean probabilities
            of both views. "selective" blends only the images whose fraction of flat pixels exceeds
            `flatness_threshold`. "gate" and "selective" require `calibrate_gate`.
        normalisation: The (mean, std) of the classifier's inputs. Default: inputs are in [0, 1].
        mixing: How similarities become the weights of the styles: "softmax" or "cosine".
        temperature: The temperature of "softmax".

    Attributes:
        threshold: The threshold of "gate", or None before calibration. It is part of the `state_dict`.
        flatness_threshold: The same for "selective".

    Shape:
        - Input: floats (N, 3, H, W), as `classifier` takes them.
        - Output: logits (N, classes), in float32 for "blend" and "selective".

    Raises:
        PromeaError: If an argument is invalid, the mode is not calibrated, or the images have another shape,
            dtype or normalization.
    """

    def __init__(
        self,
        classifier: nn.Module,
        styles: StylesSource,
        mode: Alignment = "blend",
        *,
        normalisation: Normalization | None = None,
        mixing: Mixing = "softmax",
        temperature: float = 0.07,
    ) -> None:
        super().__init__()
        _check_choice("mode", mode, Alignment)
        _check_choice("mixing", mixing, Mixing)
        require(temperature > 0, f"temperature must be above 0, not {temperature}")
        self.classifier, self.styles, self.mode = classifier, _to_style_set(styles), mode
        self.threshold: float | None = None
        self.flatness_threshold: float | None = None
        matrix = torch.eye(3, 4) if normalisation is None else create_normalization_matrix(normalisation)
        self._matrix, self._mixing, self._temperature = matrix, mixing, temperature
        self._check_range = _RangeCheck("Pass Aligned the classifier's normalisation=(mean, std).")
        self._state: _AlignmentState | None = None
        self.training = classifier.training

    def forward(self, images: Tensor, mode: Alignment | None = None) -> Tensor:
        """Return logits (N, classes) for `images` (N, 3, H, W), in `mode` or else in `self.mode`."""
        mode, flatness = mode or self.mode, self.flatness_threshold
        _check_choice("mode", mode, Alignment)
        require(mode != "selective" or flatness is not None, "mode='selective' requires calibrate_gate()")
        return classify_in_modes(
            (mode,),
            lambda: self.classifier(images) if mode == "off" else self.classifier(images).float(),
            lambda rows, gated: self.classifier(self.align(images if rows is None else images[rows], gated)),
            lambda: compute_flat_mask(self._to_pixels(images), flatness),
            blend=_blend_logits,
        )[0]

    def align(self, images: Tensor, gated: bool = False) -> Tensor:
        """Align `images` without classifying them.

        Args:
            images: Floats (N, 3, H, W), as `forward` takes them.
            gated: Whether to skip the images whose similarity to the styles is at least `threshold`.

        Returns:
            Images with the shape, dtype and normalization of `images`.

        Raises:
            PromeaError: If `images` is invalid, or `gated` is set before `calibrate_gate`.
        """
        require(not gated or self.threshold is not None, "the gate requires calibrate_gate() first")
        state, outputs = self._get_state(images), []
        dtype = torch.float32 if images.dtype == torch.float64 else images.dtype
        for chunk in images.split(_get_chunk_size(images)):
            aligned, to_rgb = self._run_aligner(chunk, state, gated).output, state.constants.colors.to_rgb
            is_nhwc = not chunk.is_contiguous() and chunk.is_contiguous(memory_format=torch.channels_last)
            output = recolour(aligned, to_rgb, state.matrix, dtype=dtype, channels_last=is_nhwc)
            outputs.append(output.to(chunk))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    @torch.no_grad()
    def calibrate_gate(self, source_batches: Iterable[Any], images: int = 512) -> float:
        """Set `threshold` and `flatness_threshold` so that each mode aligns 10% of the source images.

        Args:
            source_batches: Batches as `forward` takes them, with or without labels, or one tensor.
            images: The maximum number of images to read.

        Returns:
            `threshold`.

        Raises:
            PromeaError: If `source_batches` is empty or holds an invalid batch.
        """
        parameter = next(self.classifier.parameters(), None)
        similarities, flatness, count = [], [], 0
        for item in [source_batches] if isinstance(source_batches, Tensor) else source_batches:
            batch = remove_label(item)
            require(isinstance(batch, Tensor), f"source_batches must hold tensors, not {type(batch)}")
            batch = batch[None] if batch.ndim == 3 else batch
            _check_batch(batch)
            batch = batch[: images - count].to(batch.device if parameter is None else parameter.device)
            similarities.append(self._run_aligner(batch, self._get_state(batch), gated=False).similarity)
            flatness.append(compute_flat_pixel_fraction(self._to_pixels(batch)))
            if (count := count + len(batch)) >= images:
                break
        require(count > 0, "calibrate_gate found no images in source_batches")
        self.flatness_threshold = torch.cat(flatness).quantile(1 - GATE_QUANTILE).item()
        self.threshold = torch.cat(similarities).quantile(GATE_QUANTILE).item()
        return self.threshold

    def get_extra_state(self) -> Tensor:
        values = [math.nan if value is None else value for value in (self.threshold, self.flatness_threshold)]
        return torch.tensor(values, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        values = [None if math.isnan(value) else value for value in state.flatten().tolist()]
        self.threshold, self.flatness_threshold = [*values, None][:2]  # a scalar state is only `threshold`

    def _to_pixels(self, images: Tensor) -> Tensor:
        """Return `images` as float levels (N, H, W, 3) from 0 to 255."""
        return (255 * self._to_rgb(images, self._get_state(images))).round().permute(0, 2, 3, 1)

    def _to_rgb(self, images: Tensor, state: "_AlignmentState") -> Tensor:
        rgb = torch.addcmul(state.mean, images.as_subclass(Tensor).float(), state.std)
        self._check_range(rgb)
        return rgb

    def _run_aligner(self, images: Tensor, state: "_AlignmentState", gated: bool) -> ops.Aligned:
        identity, colors = state.constants.identity, state.constants.colors
        return state.aligner(recolour(self._to_rgb(images, state), identity, colors.from_rgb), gated)

    def _get_state(self, images: Tensor) -> "_AlignmentState":
        """Validate `images`, and return the state for their size and device."""
        _check_batch(images)
        key = (*images.shape[2:], images.device, self.threshold)
        if self._state is None or self._state.key != key:
            self._state = self._build_state(key)
        return self._state

    @torch.inference_mode(False)
    def _build_state(self, key: tuple[Any, ...]) -> "_AlignmentState":
        height, width, device, threshold = key
        constants, matrix = _get_constants(height, width, device), self._matrix.to(device)
        config = AlignerConfig(self.styles.words, "image", self._mixing, self._temperature, threshold or 0)
        aligner = Aligner(config, constants.amplitude(self.styles.coordinates.to(device)))
        std = 1 / matrix.diagonal()[:, None, None]
        return _AlignmentState(key, constants, aligner, matrix, -matrix[:, 3, None, None] * std, std)


class _Constants(NamedTuple):
    amplitude: AmplitudeParameterization
    colors: OpponentColors
    identity: Tensor
    uint8_color: Tensor


class _AlignmentState(NamedTuple):
    """The tensors of `Aligned` for one size and device. Not a submodule, so casting a model keeps float32."""

    key: tuple[Any, ...]
    constants: _Constants
    aligner: Aligner
    matrix: Tensor
    """The normalization matrix (3, 4), which `mean` and `std` invert."""
    mean: Tensor
    std: Tensor


class _RangeCheck:
    """Rejects normalized floats. It synchronizes with a GPU, so there it checks only the first batch."""

    def __init__(self, hint: str) -> None:
        self.hint, self.is_verified = hint, False

    def __call__(self, images: Tensor) -> None:
        if torch.compiler.is_compiling() or not images.is_floating_point() or not images.numel():
            return
        if images.is_cpu or not self.is_verified:
            check_unit_range(images.detach(), self.hint)
            self.is_verified = not images.is_cpu


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)  # inference tensors cached during validation would break a later backward pass
def _get_constants(height: int, width: int, device: torch.device) -> _Constants:
    amplitude, identity = AmplitudeParameterization(height, width).to(device), torch.eye(3, 4, device=device)
    # Adding 0.5 makes the truncating conversion to uint8 round.
    uint8_color = 255 * identity + torch.tensor([0, 0, 0, 0.5], device=device)
    return _Constants(amplitude, OpponentColors().to(device), identity, uint8_color)


def _replace_amplitudes(images: Tensor, coordinates: Tensor, constants: _Constants) -> Tensor:
    """Return floats in the value range of `images`. A grayscale image takes only its style's luminance."""
    rgb, colors, identity = images.expand(-1, 3, -1, -1), constants.colors, constants.identity
    if images.dtype == torch.uint8:
        opponent, scale = encode(rgb.permute(0, 2, 3, 1), colors.from_rgb), constants.uint8_color
    else:
        opponent, scale = recolour(rgb.float(), identity, colors.from_rgb), identity
    amplitudes = constants.amplitude(coordinates)
    if images.shape[1] == 1:
        amplitudes[:, 1:] = 0
    return recolour(ops.recombine(opponent, amplitudes), colors.to_rgb, scale)[:, : images.shape[1]]


def _blend_logits(aligned: Tensor, original: Tensor) -> Tensor:
    return torch.logaddexp(aligned.float().log_softmax(1), original.log_softmax(1)) - math.log(2)


def _get_chunk_size(images: Tensor) -> int:
    return max(1, _PIXELS_PER_CHUNK["cpu" if images.is_cpu else "other"] // math.prod(images.shape[2:]))


def _to_style_set(styles: StylesSource) -> StyleSet:
    if isinstance(styles, StyleSet):
        return styles
    return StyleSet.load(styles) if isinstance(styles, str | os.PathLike) else StyleSet.from_words(styles)


def _is_image(value: Any) -> bool:
    if isinstance(value, tv_tensors.TVTensor):
        return isinstance(value, tv_tensors.Image | tv_tensors.Video)
    return isinstance(value, Tensor | Image.Image)


def _check_images(images: Tensor, channel_counts: tuple[int, ...]) -> None:
    if images.ndim < 3 or images.shape[-3] not in channel_counts or math.prod(images.shape[-2:]) < 2:
        raise PromeaError(
            f"images must have shape (..., C, H, W) with C = {' or '.join(map(str, channel_counts))} and "
            f"H * W >= 2, not {tuple(images.shape)}; the first tensor of a sample is taken as its image"
        )
    if images.dtype != torch.uint8 and not images.is_floating_point():
        raise PromeaError(f"images must be uint8 or floats, not {images.dtype}")


def _check_batch(images: Tensor) -> None:
    _check_images(images, (3,))
    if images.ndim != 4 or not images.is_floating_point():
        raise PromeaError(f"Aligned takes floats (N, 3, H, W), not {images.dtype} {tuple(images.shape)}")


def _check_choice(name: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        raise PromeaError(f"unknown {name} {value!r}; known: {format_names(get_args(choices))}")
