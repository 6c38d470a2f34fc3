"""Find the transforms that erase the source's classes, so that training omits them.

A probe is fitted and scored on transformed images, so its loss measures lost information and not a shift.

Ridge probes on ResNet-18's features and on the power spectrum classify up to 210 images of the 21 largest
classes by leave-one-out. A transform is omitted if it leaves at most this fraction of the accuracy above
chance:

- Stretching to a square, which padding replaces: 0.5. Reducing to the image size, which is doubled: 0.75.
- Each base augmentation, `rotation` and each instrument effect: 0.75, or 0.5 for any two classes. For
  `turns`, 0.9.
- `styles`, and with them alignment, and each rendering: 0.9, but only once a transform above is omitted or
  one of these leaves 0.25. They are checked only if the spectrum or the first stage alone reaches 85%.

A loss counts only where the probe was 85% accurate and loses ten images. After any omission, `anchor`, `pull`
and `doodles` become 0.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from promea.config.recipes import AUTO_BACKBONE, Recipe, ResizeMode
from promea.config.settings import TrainConfig, parse_config
from promea.data.augmentation import Augmentation
from promea.data.source_domain import SourceFiles
from promea.errors import PromeaError, get_first_line
from promea.methods.plus.instrument_views import NO_EFFECTS, imitate_instrument
from promea.methods.plus.linear_probe import (
    BATCH_SIZE,
    PROBE_SIZE,
    ProbeScores,
    compute_band_powers,
    score_features,
    score_images,
)
from promea.methods.plus.options import REGULARIZERS, PlusOptions, resolve_effects
from promea.methods.plus.restyler import render_views, rotate_warps
from promea.methods.plus.source_sample import SourceSample
from promea.methods.plus.stylizations import STYLIZATIONS
from promea.models.custom_backbone import CUSTOM_BACKBONE_NAME
from promea.models.network import Network, create_network, locate_weights
from promea.ops.augment import augment, encode
from promea.utils.progress import create_progress_bar

PROBE_BACKBONE = "resnet18.tv_in1k"
MAX_IMAGE_COUNT = 210
MAX_IMAGE_SIZE = 256
DISABLED_AUGMENTATION = {"min_area": 1.0, "jitter": 0.0, "hue": 0.0, "grey": 0.0, "flip": 0.0}
# A loss counts only where the probe was this accurate, and only if it amounts to this many images.
MIN_ACCURACY = 0.85
MIN_LOST_IMAGES = 10
# The fraction of the accuracy above chance at or below which a transform is omitted. The base augmentation
# keeps over 0.9 on objects. Restyling keeps about half, and helps nevertheless, so it is held to the strict
# limit only once some transform has erased the classes.
AUGMENTATION_RETENTION = 0.75
PAIR_RETENTION = 0.5
RESIZE_RETENTION = 0.5
VIEW_RETENTION = 0.25
STRICT_VIEW_RETENTION = 0.9
GRAIN_STD = 0.03


def locate_probe_weights(
    settings: TrainConfig, options: PlusOptions, recipe: Recipe
) -> tuple[str | None, list[str]]:
    """Return the probe's weights file, or None and a note. Local or random weights cause no download."""
    if not options.check_augmentation:
        return None, []
    weights, reason = settings.weights, f"it needs the pretrained weights of {PROBE_BACKBONE}"
    is_published = weights == "pretrained" and recipe.backbone != CUSTOM_BACKBONE_NAME
    if is_published or (weights != "random" and recipe.backbone == PROBE_BACKBONE):
        try:
            return locate_weights(PROBE_BACKBONE, weights), []
        except PromeaError as error:
            if recipe.backbone == PROBE_BACKBONE and settings.backbone != AUTO_BACKBONE:
                raise
            reason = get_first_line(error)
    return None, [f"The augmentation is not checked against the classes: {reason}"]


class AugmentationCheck:
    """Checks the resize when it is created, and the other transforms in `check_transforms`.

    The results are in the three `*_overrides`, which replace only defaults. It needs `probe_weights`.
    """

    def __init__(
        self,
        files: SourceFiles,
        settings: TrainConfig,
        options: PlusOptions,
        recipe: Recipe,
        probe_weights: str | None,
        device: torch.device,
    ) -> None:
        self.settings, self.options, self.probe_weights = settings, options, probe_weights
        self.resize: ResizeMode = recipe.resize
        self.image_size, self.identity = (
            min(recipe.image_size, MAX_IMAGE_SIZE),
            torch.eye(3, 4, device=device),
        )
        self.recipe_overrides: dict[str, Any] = {}
        self.augmentation_overrides: dict[str, float] = {}
        self.option_overrides: dict[str, float] = {}
        self.accuracies: dict[str, float] = {}
        self.messages: list[str] = []
        # By value and not by presence, so that the run's identity determines the result.
        configs = parse_config(Augmentation, settings.augmentation, "augmentation setting"), options
        self.changed_names = {
            name for x in configs for name in vars(x) if getattr(x, name) != getattr(type(x), name)
        }
        self.is_enabled = probe_weights is not None
        if self.is_enabled:
            self.sample = SourceSample(files, MAX_IMAGE_COUNT, device)
            self.labels = self.sample.labels
            self.is_enabled = (
                len(self.sample.class_indices) > 1
            )  # loading the source reports unreadable files
        if self.is_enabled:
            torch.manual_seed(0)
            self.pixels = self.sample.decode_images(self.image_size, self.resize)
            if settings.resize == "auto":
                self._check_aspect_ratio()
            if settings.image_size is None and not recipe.match_paper:
                self._check_detail()

    @cached_property
    def network(self) -> Network:
        with torch.random.fork_rng(devices=[]):
            return (
                create_network(PROBE_BACKBONE, 2, PROBE_SIZE, self.probe_weights)
                .eval()
                .to(self.identity.device)
            )

    def check_transforms(self, is_cached: bool) -> None:
        """Check the views of `CachedPromeaPlus`, or else those of `PromeaPlus`."""
        if not self.is_enabled:
            return
        torch.manual_seed(0)
        with create_progress_bar("Checking the augmentation", None, "stages") as bar:
            self.baseline = self._score_images("unaugmented", encode(self.pixels, self.identity))
            self._check_base_augmentation()
            bar.update()
            if is_cached or self.options.instruments:
                self._check_instrument_effects()
                bar.update()
            if not is_cached:
                self._check_restyling()
        # The pretrained features may ignore such cues, so regularizing toward them erases the classes too.
        if (
            self.messages
            and not is_cached
            and (names := [x for x in REGULARIZERS if x not in self.changed_names])
        ):
            self.option_overrides |= dict.fromkeys(names, 0.0)
            values = " ".join(f"{name}=0" for name in names)
            self.messages.append(
                f"Omitting the regularization toward the pretrained network (--set {values})"
            )

    def _check_aspect_ratio(self) -> None:
        if torch.equal(padded := self.sample.decode_images(self.image_size, "pad"), self.pixels):
            return
        self.baseline = self._score_images("coarse pad", self._remove_detail(padded))
        scores = self._score_images("coarse stretch", self._remove_detail(self.pixels))
        if self._is_erased(scores, RESIZE_RETENTION):
            self.pixels, self.resize, self.recipe_overrides["resize"] = padded, "pad", "pad"
            self._report_omission("stretching to a square", scores, "--resize pad")

    def _check_detail(self) -> None:
        """Double the image size if the power spectrum tells the classes apart only then."""
        larger_size = 2 * self.image_size
        larger_pixels = self.sample.decode_images(larger_size, self.resize)
        spectra = [
            torch.cat(
                [compute_band_powers(encode(chunk, self.identity)) for chunk in pixels.split(BATCH_SIZE)]
            )
            for pixels in (larger_pixels, self.pixels)
        ]
        self.baseline = score_features(spectra[:1], self.labels)
        if not self._is_erased(score_features(spectra[1:], self.labels)):
            return
        scores = self._score_images(f"{self.image_size} px", encode(self.pixels, self.identity))
        if self._is_erased(scores):
            self._report_omission(f"reducing to {self.image_size} px", scores, f"--image-size {larger_size}")
            self.pixels, self.image_size, self.recipe_overrides["image_size"] = (
                larger_pixels,
                larger_size,
                larger_size,
            )

    def _check_base_augmentation(self) -> None:
        for name, disabled in DISABLED_AUGMENTATION.items():
            if name not in self.changed_names:
                # Converting only some images to grayscale would hide the loss.
                value = 1.0 if name == "grey" else getattr(Augmentation, name)
                warps, colors = Augmentation(**DISABLED_AUGMENTATION | {name: value}).draw(self.pixels)
                scores = self._score_images(name, augment(self.pixels, warps, colors, self.identity))
                if self._is_erased(scores):
                    self.augmentation_overrides[name] = disabled
                    self._report_omission(name, scores, f"--augmentation {name}={disabled:g}")
        augmentation = {**self.settings.augmentation, **self.augmentation_overrides}
        self.settings = replace(self.settings, augmentation=augmentation)

    def _check_instrument_effects(self) -> None:
        augmentation = parse_config(Augmentation, self.settings.augmentation, "augmentation setting")
        for name, strength in resolve_effects(self.options, augmentation)._asdict().items():
            if strength and name not in self.changed_names:
                chunks = (encode(chunk, self.identity) for chunk in self.pixels.split(BATCH_SIZE))
                views = torch.cat(
                    [imitate_instrument(x, NO_EFFECTS._replace(**{name: strength})) for x in chunks]
                )
                # Objects stay recognizable upside down, but no other domain shows them so.
                retention = STRICT_VIEW_RETENTION if name == "turns" else AUGMENTATION_RETENTION
                self._omit_if(
                    self._is_erased(scores := self._score_images(name, views), retention), name, scores
                )

    def _check_restyling(self) -> None:
        options, overrides = self.options, self.option_overrides
        if "rotation" not in self.changed_names:
            warps, colors = Augmentation(**DISABLED_AUGMENTATION).draw(self.pixels)
            warps = rotate_warps(warps, math.radians(options.rotation), torch.rand_like(warps[:, 0, 0]))
            scores = self._score_images("rotation", augment(self.pixels, warps, colors, self.identity))
            self._omit_if(self._is_erased(scores), "rotation", scores)
        # Restyling replaces low-level statistics, so it can only erase the classes that these determine.
        if self.baseline.low_level_accuracy < MIN_ACCURACY:
            return

        options = replace(options, **overrides)  # type: ignore[arg-type]
        has_default_renderings = options.renderings and "renderings" not in self.changed_names
        view_scores = {}
        for name in ["styles", *(STYLIZATIONS if has_default_renderings else ())]:
            if getattr(options, name) and name not in self.changed_names:
                views = render_views(self.pixels, name, options, self.settings)
                if name == "inverted":  # it is invertible, and loses information only among clean views
                    views[::2] = encode(self.pixels[::2], self.identity)
                view_scores[name] = self._score_images(name, views)
        if self.messages or any(self._has_lost(scores, VIEW_RETENTION) for scores in view_scores.values()):
            for name, scores in view_scores.items():
                self._omit_if(self._has_lost(scores, STRICT_VIEW_RETENTION), name, scores)
        weights = {name: getattr(options, name) for name in STYLIZATIONS}
        if omitted_weight := sum(weights[name] for name in overrides if name in weights):
            # The rows of the omitted stylizations become clean views.
            overrides["renderings"] = options.renderings * (1 - omitted_weight / sum(weights.values()))
            if not overrides["renderings"]:  # the options require one nonzero weight
                self.option_overrides = {name: x for name, x in overrides.items() if name not in weights}

    def _omit_if(self, is_erased: bool, option_name: str, scores: ProbeScores) -> None:
        if is_erased:
            self.option_overrides[option_name] = 0.0
            self._report_omission(option_name, scores, f"--set {option_name}=0")

    def _remove_detail(self, pixels: Tensor) -> Tensor:
        """Stretching leaves traces of the aspect ratio in the grain and edges, too faint to learn from."""
        cropping = Augmentation(**DISABLED_AUGMENTATION | {"min_area": Augmentation.min_area})
        images = augment(pixels, *cropping.draw(pixels), self.identity)
        images = functional.interpolate(images, self.image_size // 2, mode="bilinear", antialias=True)
        return images + GRAIN_STD * torch.randn_like(images)

    def _score_images(self, name: str, images: Tensor) -> ProbeScores:
        scores = score_images(self.network, images, self.labels)
        self.accuracies[name] = round(100 * scores.accuracy, 1)
        return scores

    def _has_lost(self, scores: ProbeScores, retention: float) -> bool:
        counts, accuracies = self.labels.bincount(), torch.tensor([self.baseline.accuracy, scores.accuracy])
        return _has_significant_loss(accuracies[0], accuracies[1], 1 / len(counts), counts.sum(), retention)

    def _is_erased(self, scores: ProbeScores, retention: float = AUGMENTATION_RETENTION) -> bool:
        """Whether all classes, or any two of them, have become much harder to distinguish."""
        counts, before = self.labels.bincount(), self.baseline.pair_accuracies
        return self._has_lost(scores, retention) or _has_significant_loss(
            before, scores.pair_accuracies, 0.5, 2 * counts.minimum(counts[:, None]), PAIR_RETENTION
        )

    def _report_omission(self, name: str, scores: ProbeScores, setting: str) -> None:
        self.messages.append(
            f"Omitting {name} ({setting}), which erases what distinguishes the classes: it lowers a linear "
            f"probe's accuracy from {self.baseline.accuracy:.0%} to {scores.accuracy:.0%}"
        )


def _has_significant_loss(
    before: Tensor, after: Tensor, chance: float, count: Tensor, retention: float
) -> bool:
    is_significant = (before >= MIN_ACCURACY) & ((before - after) * count >= MIN_LOST_IMAGES)
    return bool((is_significant & (after - chance <= retention * (before - chance))).any())
