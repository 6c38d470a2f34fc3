"""The rows of a Hugging Face data set, with their images as the files that they were."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from promea.data.adapters.manifest_writer import get_name_by_index
from promea.errors import PromeaError, format_names

_ROWS_PER_BATCH = 64


def is_hugging_face_dataset(data: object) -> bool:
    library = sys.modules.get("datasets")  # a user's own package may have this name
    return isinstance(data, tuple(getattr(library, name, ()) for name in ("Dataset", "IterableDataset")))


def iterate_undecoded_rows(
    data: Any, classes: Sequence[str] | None = None, image_column: str = "image", label_column: str = "label"
) -> Iterator[dict[str, Any]]:
    """An image is {"bytes", "path"}. Numbers become names: those of `classes`, or of the schema."""
    import datasets

    features = data.features or {}
    if features and not {image_column, label_column} <= features.keys():
        raise PromeaError(
            f"The data set needs the columns {image_column!r} and {label_column!r}, but has "
            f"{format_names(features)}. Name others with path_column= and label_column=."
        )
    names = {column: getattr(features.get(column), "names", None) for column in (label_column, "domain")}
    if (label_names := names[label_column]) and classes is not None:
        if len(classes) != len(label_names):
            raise PromeaError(f"classes= has {len(classes)} names for {len(label_names)} classes.")
        names[label_column] = classes
    if features:
        data = data.select_columns(list(features.keys() & {image_column, label_column, "domain"}))
    if isinstance(features.get(image_column), datasets.Image):
        data = data.cast_column(image_column, datasets.Image(decode=False))
    for batch in data.with_format(None).iter(_ROWS_PER_BATCH):
        for values in zip(*batch.values(), strict=True):
            row = dict(zip(batch, values, strict=True))
            yield row | {column: get_name_by_index(own, row[column]) for column, own in names.items() if own}
