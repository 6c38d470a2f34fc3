"""The trained classifier, which maps uint8 pixels to class probabilities."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

import torch
from torch import Tensor, nn

from promea.config.recipes import ResizeMode
from promea.config.settings import Alignment, BasicAlignment
from promea.errors import PromeaError, format_names
from promea.formats.model import AdaptationRecord
from promea.models.aligner import Aligner
from promea.models.alignment_modes import classify_in_modes
from promea.models.network import Network
from promea.models.opponent_colors import OpponentColors
from promea.models.reference import SourceReference, scale_probabilities
from promea.ops.augment import encode
from promea.runtime.device import disable_autocast

GATE_QUANTILE = 0.1
# Adjacent pixels that differ by up to this many levels count as equal, which tolerates JPEG noise.
FLAT_PIXEL_TOLERANCE = 3


@dataclass(frozen=True)
class ModelConfig:
    """A model's metadata."""

    classes: tuple[str, ...]
    backbone: str
    image_size: int
    method: str
    source: str
    alignment: Alignment
    """The default alignment mode."""
    bit_depth: int = 16
    """The minimum bit depth at which 16-bit samples are read, which is that of the source domain."""
    resize: ResizeMode = "stretch"
    adaptation: AdaptationRecord | None = None
    sources: tuple[str, ...] = ()
    """The domains of `source`, if it has several."""

    @property
    def source_names(self) -> tuple[str, ...]:
        return self.sources or (self.source,)


class Outputs(NamedTuple):
    probabilities: Tensor
    """(N, classes), calibrated if the classifier has a reference."""
    ood_scores: Tensor | None
    """(N,), or None without a reference."""
    features: Tensor
    """(N, D), the input of the head. An alignment mode combines them as it does the probabilities."""


class Classifier(nn.Module):
    """A network with an optional aligner. A prediction does not depend on the other images in the batch."""

    def __init__(self, config: ModelConfig, network: Network, aligner: Aligner | None) -> None:
        super().__init__()
        self.config = config
        self.network = network
        self.aligner = aligner
        self.reference: SourceReference | None = None
        self.colors = OpponentColors()

    @property
    def alignment_modes(self) -> tuple[Alignment, ...]:
        if self.aligner is None:
            return ("off",)
        return get_args(Alignment if self.config.alignment == "selective" else BasicAlignment)

    def resolve_alignment(self, alignment: Alignment | None) -> Alignment:
        """Return `alignment`, or the default mode if it is None. Raise `PromeaError` if it is unsupported."""
        if alignment is None or alignment in self.alignment_modes:
            return alignment or self.config.alignment
        if alignment not in get_args(Alignment):
            reason = "is unknown"
        elif self.aligner is None:
            reason = f"requires styles, and this {self.config.method} model has no styles"
        else:
            reason = "is calibrated only for a model that has it as its default"
        raise PromeaError(f"alignment={alignment!r} {reason}; expected {format_names(self.alignment_modes)}")

    def forward(self, pixels: Tensor, alignment: Alignment | None = None) -> Tensor:
        """Return probabilities (N, classes) for uint8 images (N, size, size, 3). Autocast applies."""
        return self.compute_outputs(pixels, alignment).probabilities

    def compute_outputs(self, pixels: Tensor, alignment: Alignment | None = None) -> Outputs:
        return self._calibrate(self._classify_in_mode(pixels, self.resolve_alignment(alignment)))

    def predict_modes(
        self, pixels: Tensor, modes: tuple[Alignment, ...]
    ) -> tuple[list[Tensor], Tensor | None]:
        """Return the probabilities in each of `modes`, from at most two passes of the backbone.

        The second result is the mask of the images that the gate aligns, or None if no mode aligns.
        """
        results, gate_mask = self._classify_in_modes(pixels, modes)
        return [self._calibrate(rows).probabilities for rows in results], gate_mask

    def _calibrate(self, rows: Tensor) -> Outputs:
        """Takes the rows of `_classify`. Calibration follows alignment, so that it changes no label."""
        head, reference = self.network.head, self.reference
        probabilities, features = rows[:, : head.out_features], rows[:, head.out_features :]
        if reference is None:
            return Outputs(probabilities.contiguous(), None, features)
        with disable_autocast(rows):
            scores, config = reference.compute_ood_scores(features, head), reference.config
            probabilities = scale_probabilities(
                probabilities, scores, config.temperature, config.temperature_exponent
            )
        return Outputs(probabilities, scores, features)

    def _classify_in_mode(self, pixels: Tensor, mode: Alignment) -> Tensor:
        aligner = self.aligner
        if aligner is not None and mode == "selective" and torch.compiler.is_exporting():
            return self._classify_selectively_in_one_pass(pixels, aligner)
        if aligner is None or mode != "selective" or torch.compiler.is_compiling():
            return self._classify_in_modes(pixels, (mode,))[0][0]
        # `_classify_in_modes` aligns every image for its gate mask. This aligns only the selected rows.
        return classify_in_modes(
            (mode,),
            lambda: self._classify(self._extract_features(pixels)),
            lambda rows, _: self._classify(aligner(self._to_aligner_input(pixels[rows], aligner)).output),
            lambda: compute_flat_mask(pixels, aligner.config.flatness_threshold),
        )[0]

    def _classify_in_modes(
        self, pixels: Tensor, modes: tuple[Alignment, ...]
    ) -> tuple[list[Tensor], Tensor | None]:
        aligner = self.aligner
        if aligner is None or modes == ("off",):
            return [self._classify(self._extract_features(pixels))], None
        x, config = self._to_aligner_input(pixels, aligner), aligner.config
        aligned, _, similarity = aligner(x, gated=modes == ("gate",))
        gate_mask = similarity < config.threshold
        if modes == ("selective",) and not torch.compiler.is_compiling():
            # `aligned` is not reused: the torch backend's rounding depends on the batch size.
            return [self._classify_in_mode(pixels, "selective")], gate_mask
        return classify_in_modes(
            modes,
            lambda: self._classify(x if config.space == "feature" else self._extract_features(pixels)),
            lambda *_: self._classify(aligned),
            lambda: compute_flat_mask(pixels, config.flatness_threshold),
            gate_mask,
        ), gate_mask

    @torch.no_grad()
    def calibrate_gate(self, source_batches: Iterable[Tensor]) -> None:
        """Set the thresholds so that "gate" and "selective" each align `GATE_QUANTILE` of these images."""
        if (aligner := self.aligner) is not None:
            statistics = [
                (aligner(self._to_aligner_input(x, aligner)).similarity, compute_flat_pixel_fraction(x))
                for x in source_batches
            ]
            similarity, flatness = map(torch.cat, zip(*statistics, strict=True))
            config = replace(aligner.config, threshold=similarity.quantile(GATE_QUANTILE).item())
            is_selective = "selective" in self.alignment_modes
            flatness_threshold = flatness.quantile(1 - GATE_QUANTILE).item() if is_selective else None
            aligner.config = replace(config, flatness_threshold=flatness_threshold)

    def _classify_selectively_in_one_pass(self, pixels: Tensor, aligner: Aligner) -> Tensor:
        """An exported graph cannot skip an empty batch, so the flat images' aligned views join the others."""
        x = self._to_aligner_input(pixels, aligner)
        is_flat = compute_flat_mask(pixels, aligner.config.flatness_threshold)
        results = self._classify(torch.cat([x, aligner(x).output[is_flat]]))
        rows = torch.arange(x.shape[0], device=x.device)
        aligned_rows = torch.where(is_flat, x.shape[0] - 1 + is_flat.cumsum(0), rows)
        return (results[rows] + results[aligned_rows]) / 2

    def _classify(self, x: Tensor) -> Tensor:
        """Return rows of probabilities and then head inputs, for features or images in opponent colors."""
        if x.ndim == 4:
            inputs = self.colors.to_network_inputs(x, self.network.encoding, _get_compute_dtype(x))
            x = self.network.extract_features(inputs)
        with disable_autocast(x):
            features = self.network.neck(x)
            return torch.cat([self.network.head(features).softmax(1), features], 1)

    def _extract_features(self, pixels: Tensor) -> Tensor:
        inputs = encode(pixels, self.network.encoding, dtype=_get_compute_dtype(pixels), channels_last=True)
        return self.network.extract_features(inputs)

    def _to_aligner_input(self, pixels: Tensor, aligner: Aligner) -> Tensor:
        if aligner.config.space == "feature":
            return self._extract_features(pixels)
        return encode(pixels, self.colors.from_rgb)


def compute_flat_pixel_fraction(pixels: Tensor) -> Tensor:
    """Return the fraction of each image's pixels that equal their right and lower neighbors.

    `pixels` has the shape (N, H, W, 3), with values from 0 to 255 of any dtype.
    """
    levels = pixels.float()
    origin = levels[:, :-1, :-1]
    differences = torch.maximum((levels[:, 1:, :-1] - origin).abs(), (levels[:, :-1, 1:] - origin).abs())
    red, green, blue = differences.unbind(3)
    return (red.maximum(green).maximum(blue) <= FLAT_PIXEL_TOLERANCE).float().mean((1, 2))


def compute_flat_mask(pixels: Tensor, threshold: float | None) -> Tensor:
    """Return the mask of the images whose flat pixel fraction exceeds `threshold`. None selects no image."""
    return compute_flat_pixel_fraction(pixels) > (1.0 if threshold is None else threshold)


def _get_compute_dtype(tensor: Tensor) -> torch.dtype:
    device_type = tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else torch.float32
