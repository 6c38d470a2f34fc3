"""A signature of an image's pixels that re-encoding and resizing change little.

It is a random projection of the low spatial frequencies of a thumbnail. It is stored with a model, and
`PROJECTION_SIZE` numbers are too few to hold the picture. A change to it needs a new model format.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from promea.data.loading.image_decoding import decode_image
from promea.data.loading.pixel_formats import MIN_BIT_DEPTH
from promea.errors import PromeaError
from promea.runtime.threads import map_in_threads
from promea.utils.progress import create_progress_bar

PROJECTION_SIZE = 64
# The columns after the projection. The size is 0 x 0 unless the file format is lossless.
TOLERANCE, LOSSLESS_WIDTH, LOSSLESS_HEIGHT, BIT_DEPTH = range(PROJECTION_SIZE, PROJECTION_SIZE + 4)
SIGNATURE_SIZE = PROJECTION_SIZE + 4

_THUMBNAIL_SIZE = 32
_LUMA_FREQUENCY_COUNT, _CHROMA_FREQUENCY_COUNT = 12, 3
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF", "HEIF")
# Not PPM: images in memory are written in it after resizing, so their origin is unknown.
_LOSSLESS_FORMATS = ("PNG", "TIFF", "BMP", "TGA")

# Re-encoding and resizing move a signature in proportion to the image's diagonal detail and contrast. These
# factors lie between the distances of copies and those of distinct PACS sketches and distinct solar cells.
_DETAIL_TOLERANCE, _CONTRAST_TOLERANCE = 0.38, 0.045
# The quantization noise of a lossy file of the thumbnail's size. Larger files average it out.
_QUANTIZATION_TOLERANCE = 4.0
_MAX_CONTRAST_TOLERANCE = 0.6

_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
# Rows of the DCT-II, scaled so that coefficients are root mean square gray levels.
_FREQUENCIES = np.arange(_LUMA_FREQUENCY_COUNT)[:, None]
_DCT = np.cos(np.pi * _FREQUENCIES * (np.arange(_THUMBNAIL_SIZE) + 0.5) / _THUMBNAIL_SIZE)
_DCT = (_DCT * np.where(_FREQUENCIES, np.sqrt(2), 1) / _THUMBNAIL_SIZE).astype(np.float32)
# Images that are alike share their lowest frequencies, so those count less.
_LUMA_WEIGHTS = np.sqrt(np.maximum(np.hypot(_FREQUENCIES, _FREQUENCIES.T), 1) / 4).astype(np.float32)
_CHROMA_WEIGHT = 0.5
# RandomState's stream is frozen across NumPy versions.
_PROJECTION = np.random.RandomState(0).choice(
    [-1, 1], (_LUMA_FREQUENCY_COUNT**2 + 2 * _CHROMA_FREQUENCY_COUNT**2, PROJECTION_SIZE)
).astype(np.float32) / np.float32(np.sqrt(PROJECTION_SIZE))


@dataclass(frozen=True)
class ImageIdentities:
    """What identifies images wherever their files are."""

    digests: np.ndarray
    """Of the files' bytes, as uint64."""
    signatures: np.ndarray
    """float16 (images, SIGNATURE_SIZE). A row is NaN if the image is unreadable or its pixels are unknown."""

    @classmethod
    def from_digests(cls, digests: np.ndarray) -> "ImageIdentities":
        return cls(digests, np.full((len(digests), SIGNATURE_SIZE), np.nan, np.float16))

    @classmethod
    def concatenate(cls, parts: Sequence["ImageIdentities"]) -> "ImageIdentities":
        return cls(
            np.concatenate([part.digests for part in parts]),
            np.concatenate([part.signatures for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.digests)

    def select(self, indices: np.ndarray | slice) -> "ImageIdentities":
        return ImageIdentities(self.digests[indices], self.signatures[indices])

    @property
    def has_signature(self) -> np.ndarray:
        return ~np.isnan(self.signatures[:, TOLERANCE])

    @property
    def bit_depth(self) -> int:
        """The lowest bit depth that holds every 16-bit sample of these images."""
        return int(self.signatures[self.has_signature, BIT_DEPTH].max(initial=MIN_BIT_DEPTH))


def compute_signatures(paths: Sequence[str], description: str) -> tuple[np.ndarray, dict[int, str]]:
    """Decode every file. Return the signatures, and a message for the index of each unreadable file."""
    signatures, errors = np.full((len(paths), SIGNATURE_SIZE), np.nan, np.float16), {}
    with create_progress_bar(description, len(paths)) as bar:
        for index, result in enumerate(map_in_threads(_compute_signature, paths)):
            if isinstance(result, str):
                errors[index] = result
            else:
                signatures[index] = result
            bar.update()
    return signatures, errors


def _compute_signature(path: str) -> np.ndarray | str:
    try:
        image = decode_image(path, _THUMBNAIL_SIZE, draft=True)
    except PromeaError as error:
        return str(error)
    planes = np.moveaxis((image.pixels - np.float32(128)) @ _TO_YCBCR.T, 2, 0)
    spectra = _DCT @ planes @ _DCT.T
    luma = (spectra[0] * _LUMA_WEIGHTS).ravel()
    chroma = _CHROMA_WEIGHT * spectra[1:, :_CHROMA_FREQUENCY_COUNT, :_CHROMA_FREQUENCY_COUNT].ravel()

    contrast = float(np.linalg.norm(luma[1:]))
    detail = float(np.linalg.norm(np.diff(np.diff(planes[0], axis=0)))) / (2 * (_THUMBNAIL_SIZE - 1))
    tolerance = max(_DETAIL_TOLERANCE * detail, _CONTRAST_TOLERANCE * contrast)
    if image.file_format in _LOSSY_FORMATS:
        width, height = image.stored_size
        tolerance = max(tolerance, _QUANTIZATION_TOLERANCE * _THUMBNAIL_SIZE**2 / (width * height))
    tolerance = min(tolerance, _MAX_CONTRAST_TOLERANCE * contrast)
    size = np.minimum(image.stored_size, 2**15) if image.file_format in _LOSSLESS_FORMATS else (0, 0)
    return np.concatenate([np.concatenate([luma, chroma]) @ _PROJECTION, [tolerance, *size, image.bit_depth]])
