"""Write torch and Hugging Face datasets as image files and a CSV manifest, which the layout readers accept.

A dataset is read again at every call, because nothing else reveals a change of its content. The resume check
and the image cache hash the files' bytes, so both work as they do for a directory.

- A torch `Dataset`, a finite `IterableDataset`, a list or a generator has items `(image, label)`, or dicts
  with `image`, `label` and optionally `domain`. An image is a PIL image, a path, or an array or tensor of
  uint8, uint16 or floats from 0 to 1. Normalized images are rejected.
- An `ImageFolder`, also in a `Subset` or `ConcatDataset`, is read from its files without its `transform`,
  unless it has a custom `loader`. A Hugging Face dataset keeps its bytes, without its format or transform.
- In a dict, a key such as `train` or `val` is a split, and any other is a domain.
- Integer labels get their names from `classes=`, `.classes` or `ClassLabel`. `model.classes` is sorted.
- A dataset is read once per call, under a fixed torch seed. An item that raises stops the call. Images that
  are not files are stored in the cache until the call ends.
"""

import os
import shutil
import tempfile
import time
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from operator import length_hint
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.datasets.folder import DatasetFolder, default_loader, pil_loader

from promea.config.settings import DEFAULT_TABLE_CONFIG, TableConfig
from promea.data.adapters.huggingface import is_hugging_face_dataset, iterate_undecoded_rows
from promea.data.adapters.image_sampling import is_map_style_dataset
from promea.data.adapters.in_memory_images import encode_image
from promea.data.adapters.manifest_writer import (
    MANIFEST_FILENAME,
    ManifestRow,
    ResizedVariants,
    write_manifest_rows,
)
from promea.data.class_names import normalize_name, select_names
from promea.data.domain import SPLIT_NAMES
from promea.data.loading.image_decoding import is_encoded_image, read_encoded_image
from promea.errors import PromeaError, format_names, get_first_line, require
from promea.utils.progress import create_progress_bar, log
from promea.utils.storage import get_cache_dir

type ClassNames = Sequence[str] | None

_EXPECTED_DATA = "data must be a path, a Dataset of (image, label), a Hugging Face dataset or a dict of them"
# The owner of a newer directory may not have acquired its lock yet.
_STALE_AFTER_SECONDS = 600


class _Partition(NamedTuple):
    data: Any
    domain: str | None
    split: str


@contextmanager
def materialize_dataset(
    data: object,
    classes: ClassNames,
    image_size: int,
    sources: Sequence[str],
    default_domain: str,
    table: TableConfig = DEFAULT_TABLE_CONFIG,
    supports_pad: bool = False,
) -> Iterator[Path]:
    """Yield the path of a CSV manifest of `data`, which is deleted with its images on exit.

    If `data` is a dict that has a domain of `sources`, only those are read. An unnamed domain gets the
    first source's name, or else that of its ImageFolder's root, or else `default_domain`. The images can be
    decoded with resize="pad" only if `supports_pad` is true.
    """
    require(not isinstance(classes, str), f"classes= must be a list of names by label, not {classes!r}")
    partitions = list(_iterate_partitions(data))
    if source := next(iter(sources), None):
        partitions = [p for p in partitions if select_names([p.domain or source], sources)] or partitions
    # Unnamed partitions share one name, so that train/ and val/ are one domain.
    root_names = {_get_root_directory_name(p.data) for p in partitions if p.domain is None}
    default_domain = source or (root_names.pop() if len(root_names) == 1 else None) or default_domain
    with _create_temporary_directory() as directory:
        for index, (dataset, domain, split) in enumerate(partitions):
            reader = _DatasetReader(classes, image_size, table, supports_pad)
            with closing(reader.iterate_rows(dataset, domain or default_domain, split)) as rows:
                try:
                    write_manifest_rows(directory, f"part-{index:05}", rows)
                except OSError as error:
                    message = f"Cannot write images in {directory}: {error}. PROMEA_CACHE moves the cache."
                    raise PromeaError(message) from None
        yield directory / MANIFEST_FILENAME


def _iterate_partitions(data: Any, domain: str | None = None, split: str = "") -> Iterator[_Partition]:
    if isinstance(data, Mapping):
        require(bool(data), f"the dict is empty; {_EXPECTED_DATA}")
        for key, value in data.items():
            if normalize_name(str(key)) not in SPLIT_NAMES:
                yield from _iterate_partitions(value, str(key), split)
            else:  # Hugging Face uses the key "train" for a dataset without splits.
                yield from _iterate_partitions(value, domain, str(key) if len(data) > 1 else split)
        return
    require(not isinstance(data, DataLoader), "data must be the DataLoader's .dataset: promea batches it")
    is_dataset = isinstance(data, Iterable) or is_map_style_dataset(data)
    require(is_dataset and not isinstance(data, str | bytes), f"{_EXPECTED_DATA}, not {type(data).__name__}")
    yield _Partition(data, domain, split)


def _get_root_directory_name(data: Any) -> str | None:
    while isinstance(data, Subset):
        data = data.dataset
    return Path(data.root).absolute().name if isinstance(data, DatasetFolder) else None


class _DatasetReader:
    """Reads one partition. Unwraps Subset and ConcatDataset to get an ImageFolder's files undecoded."""

    def __init__(self, classes: ClassNames, image_size: int, table: TableConfig, supports_pad: bool) -> None:
        self.classes, self.image_size, self.image_root = classes, image_size, table.image_root
        self.columns = table.path_column or "image", table.label_column or "label"
        self.supports_pad, self.has_warned = supports_pad, False

    def iterate_rows(self, data: Any, domain: str, split: str) -> Generator[ManifestRow]:
        name, row_count = f"{domain}/{split}" if split else domain, 0
        total = length_hint(data) or None
        with torch.random.fork_rng(devices=[]), create_progress_bar("Reading the dataset", total) as bar:
            # Seeded, so that random transforms give a resumed run the same images.
            initial_state = torch.default_generator.manual_seed(0).get_state()
            try:
                for item, item_classes in self._iterate_items(data):
                    image, label, item_domain = _extract_fields(item, *self.columns)
                    label = _resolve_class_name(label, item_classes if self.classes is None else self.classes)
                    yield ManifestRow(self._to_content_or_path(image), label, item_domain or domain, split)
                    row_count += 1
                    bar.update()
            except Exception as error:
                summary = f"{type(error).__name__}: {get_first_line(error)}"
                cause = error if isinstance(error, PromeaError) else summary
                raise PromeaError(f"Item {row_count} of the dataset {name!r}: {cause}") from error
            if not torch.equal(initial_state, torch.get_rng_state()):
                log.warning("A dataset's random transform is sampled once per image. promea augments itself.")
        require(row_count > 0, f"The dataset {name!r} is empty.")

    def _iterate_items(self, data: Any) -> Iterator[tuple[Any, ClassNames]]:
        """Yield each item with the class names of the dataset that contains it."""
        if is_hugging_face_dataset(data):
            return ((row, None) for row in iterate_undecoded_rows(data, self.classes, *self.columns))
        if is_map_style_dataset(data):
            return (self._get_item(data, index) for index in range(len(data)))
        return ((item, getattr(data, "classes", None)) for item in data)

    def _get_item(self, data: Any, index: int) -> tuple[Any, ClassNames]:
        getitem, classes = type(data).__getitem__, None
        if getitem is Subset.__getitem__:
            item, classes = self._get_item(data.dataset, int(data.indices[index]))
        elif getitem is ConcatDataset.__getitem__:
            index += len(data) if index < 0 else 0
            child_index = bisect_right(data.cumulative_sizes, index)
            offset = data.cumulative_sizes[child_index - 1] if child_index else 0
            item, classes = self._get_item(data.datasets[child_index], index - offset)
        elif getitem is DatasetFolder.__getitem__:
            item = self._get_image_folder_item(data, index)
        elif is_hugging_face_dataset(data):
            item, classes = data[index], getattr(data.features.get(self.columns[1]), "names", None)
        else:
            item = data[index]
        return item, classes if getattr(data, "classes", None) is None else data.classes

    def _get_image_folder_item(self, data: Any, index: int) -> tuple[Any, Any]:
        path, label = data.samples[index]
        if data.target_transform is not None:
            require(self.classes is not None, "target_transform changes the labels: name them with classes=")
            label = data.target_transform(label)
        if data.loader not in (default_loader, pil_loader):
            return data[index][0], label
        if data.transform is not None and not self.has_warned:
            log.warning("The ImageFolder's transform is not applied: promea decodes and augments its files.")
            self.has_warned = True
        return path, label

    def _to_content_or_path(self, image: Any) -> bytes | ResizedVariants | Path:
        if isinstance(image, Mapping):
            image = image.get("bytes") or image.get("path") or b""
        if isinstance(image, str | os.PathLike):
            return Path(self.image_root or "", image).absolute()
        if is_encoded_image(image):
            return read_encoded_image(image)
        return encode_image(image, self.image_size, self.supports_pad)


def _extract_fields(item: Any, image_key: str, label_key: str) -> tuple[Any, Any, str | None]:
    if isinstance(item, tuple | list) and len(item) >= 2:
        return item[0], item[1], None
    if not isinstance(item, Mapping):
        raise PromeaError(f"it must be (image, label) or a dict with those keys, not {type(item).__name__}")
    if image_key not in item or label_key not in item:
        raise PromeaError(
            f"it must have the keys {image_key!r} and {label_key!r}, but has {format_names(item)}. "
            "Select other keys with path_column= and label_column="
        )
    return item[image_key], item[label_key], None if item.get("domain") is None else str(item["domain"])


def _resolve_class_name(label: Any, classes: ClassNames) -> str:
    if isinstance(label, np.ndarray | np.generic | torch.Tensor) and np.prod(label.shape) == 1:
        label = label.item()
    if label is None or isinstance(label, str):
        return label or ""
    require(isinstance(label, int), f"the label must be a class name or an integer, not {label!r:.60}")
    if label == -1:  # the conventional label of an unlabeled image
        return ""
    if classes is None:
        return str(label)
    require(0 <= label < len(classes), f"the label {label} is out of range for {len(classes)} class names")
    return str(classes[label])


@contextmanager
def _create_temporary_directory() -> Iterator[Path]:
    """Use the cache, since the system's temporary directory is often in RAM. Delete those of killed runs."""
    try:
        parent = get_cache_dir("datasets")
        for sibling in parent.iterdir():
            with suppress(OSError):  # includes filelock.Timeout
                if time.time() - sibling.stat().st_mtime > _STALE_AFTER_SECONDS:
                    with filelock.FileLock(sibling / ".lock", blocking=False):
                        shutil.rmtree(sibling)
        directory = tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise PromeaError(f"Cannot write in the cache: {error}. PROMEA_CACHE moves it.") from None
    with directory as name, filelock.FileLock(Path(name) / ".lock"):
        yield Path(name)
