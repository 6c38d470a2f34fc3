"""A styles file, from `promea styles` or `StyleSet.save`.

It is a safetensors file with the tensors `style_codes` (K, D) and `class_codes` (classes, K, D), and with
`StylesMetadata` as JSON under `METADATA_KEY`. A run's identity covers its bytes, and so the order of keys.
"""

from typing import Literal

from promea.formats.documents import Document

METADATA_KEY = "promea_styles"


class StylesMetadata(Document, frozen=True):
    KIND = "styles"
    FORMAT = 1

    reading: Literal["image", "feature"]
    """The alignment space: D is 12 amplitude coordinates, or the width of CLIP's text embeddings."""
    words: tuple[str, ...]
    """The K style names."""
    classes: tuple[str, ...]
    """The class name of each row of `class_codes`."""
