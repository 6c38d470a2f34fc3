"""Styles for use outside a training run: a name and 12 amplitude coordinates for each."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, Unpack

import numpy as np
import torch
from torch import Tensor

from promea.config.keywords import ClipKeywords
from promea.config.settings import StyleConfig, parse_with_runtime
from promea.data.adapters.image_sampling import ImageCollection, sample_pixels
from promea.data.loading.image_store import ImageStore
from promea.data.shapes_dataset import SOURCE_DOMAIN, generate_shapes_dataset
from promea.data.source_domain import SourceImages
from promea.data.train_validation_split import SplitIndices
from promea.errors import PromeaError, format_names, require
from promea.models.serialization import load_aligner
from promea.prompts.amplitude import COORDINATE_COUNT, AmplitudeParameterization
from promea.prompts.clip import Clip
from promea.prompts.jacobian import MAX_IMAGE_COUNT, estimate_jacobian
from promea.prompts.style_names import STYLE_PREFIX
from promea.prompts.styles import Styles, load_styles, project_to_amplitude
from promea.prompts.text_embeddings import embed_names
from promea.runtime.device import create_device_context
from promea.utils.storage import get_cache_dir

_GENERATED_IMAGES_PER_CLASS = 6


@dataclass(frozen=True, eq=False)
class StyleSet:
    """K named styles for `Restyle` and `Aligned`. It holds no CLIP model and applies to any image size.

    Args:
        words: The K style names, with K >= 1.
        coordinates: Finite amplitude coordinates of shape (K, 12).

    Raises:
        PromeaError: If `words` is empty, or `coordinates` has another shape or is not finite.
    """

    words: tuple[str, ...]
    coordinates: Tensor

    def __post_init__(self) -> None:
        shape, expected = tuple(self.coordinates.shape), (len(self.words), COORDINATE_COUNT)
        require(len(self.words) > 0, "words must contain at least one style name")
        require(shape == expected, f"coordinates must have shape {expected}, not {shape}")
        require(bool(self.coordinates.isfinite().all()), "coordinates must be finite, not NaN or infinite")

    @classmethod
    def from_words(
        cls, words: Sequence[str], images: "ImageCollection | None" = None, **settings: Unpack[ClipKeywords]
    ) -> Self:
        """Compute the amplitude coordinates of each style name with CLIP.

        Args:
            words: Distinct style names. A single name is contrasted with `source_word`, by default "photo".
            images: A directory, list, dataset or `DataLoader`. Up to 160 of its images calibrate the
                projection from text to amplitudes. Default: 36 generated images.
            **settings: `clip`, `clip_weights`, `image_size`, `source_word`, `device` and `precision`.

        Returns:
            A `StyleSet` with coordinates of shape (len(words), 12).

        Raises:
            PromeaError: If `words` or a setting is invalid, `images` is empty, or CLIP cannot be loaded.
        """
        require(len(words) > 0 and not isinstance(words, str), f"words must list style names, not {words!r}")
        known = sorted(ClipKeywords.__optional_keys__)
        for name in settings:
            require(name in known, f"unknown setting {name!r}; known: {format_names(known)}")
        config, runtime = parse_with_runtime({**settings, "styles": list(words)}, StyleConfig)
        # The projection subtracts the mean of the styles, so a single style needs a reference.
        names = [*words, config.source_word or "photo"] if len(words) == 1 else list(words)
        require(len(set(names)) > 1, f"a single style must differ from source_word={names[-1]!r}")
        clip = Clip(config.clip, config.clip_weights, create_device_context(runtime))
        if images is None:
            generate_shapes_dataset(get_cache_dir("shapes"), _GENERATED_IMAGES_PER_CLASS)
            images = get_cache_dir("shapes") / SOURCE_DOMAIN
        pixels = sample_pixels(images, MAX_IMAGE_COUNT, config.image_size)
        with clip.hardware.use_device(), torch.random.fork_rng(devices=[]):
            jacobian = estimate_jacobian(_create_source_images(pixels, clip.hardware.device), clip)
            coordinates = project_to_amplitude(embed_names(clip, names, STYLE_PREFIX), jacobian)
        return cls(config.styles, coordinates[: len(words)].detach())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read the styles of a run or of a styles file.

        Args:
            path: A run directory, or a file written by `promea styles` or `save`.

        Returns:
            A `StyleSet` on the CPU.

        Raises:
            PromeaError: If `path` does not exist, is corrupt, or has no image-space styles from prompts.
        """
        path, label = Path(path), repr(os.fspath(path))
        require(path.exists(), f"there is no run or styles file {label}; pass style names as a list")
        if not path.is_dir():
            styles = load_styles(path, [], "image")
            return cls(styles.names, styles.style_codes)
        aligner = load_aligner(path)
        if aligner is None or aligner.config.space != "image":
            raise PromeaError(f"the run {label} has no styles with reading='image': train one with promea")
        # A run stores amplitudes at its training size. Their coordinates apply to any size.
        amplitude = AmplitudeParameterization(aligner.bank.shape[2])
        coordinates = amplitude.fit_coordinates(aligner.bank)
        if not torch.allclose(amplitude(coordinates), aligner.bank, rtol=1e-2):
            raise PromeaError(f"the styles of {label} are not from prompts, and apply only to that model")
        return cls(aligner.config.style_names, coordinates)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a styles file without classes, which `load` reads and `train` cannot use.

        Args:
            path: The output file.

        Raises:
            PromeaError: If `path` exists and is not an unmodified output of this method.
        """
        class_codes = self.coordinates.new_empty(0, *self.coordinates.shape)
        styles = Styles(self.words, self.coordinates.contiguous(), class_codes)
        styles.save(Path(path), [], "image", producer="StyleSet.save")


def _create_source_images(pixels: np.ndarray, device: torch.device) -> SourceImages:
    """Wrap uint8 images (N, S, S, 3) as an unlabeled source domain with only a training split."""
    digests = np.array([int.from_bytes(hashlib.sha256(row.data).digest()[:8]) for row in pixels], np.uint64)
    store = ImageStore([], pixels.shape[1], device, "pillow", torch.from_numpy(pixels).to(device))
    indices = np.arange(len(pixels))
    return SourceImages(
        ("",), [], indices[:0], np.zeros_like(indices), digests, SplitIndices(indices, indices[:0]), store
    )
