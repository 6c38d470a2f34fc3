"""Fetch a benchmark from the Hugging Face hub, and write it as DOMAIN/CLASS/IMAGE with its original bytes."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

from promea.data.adapters.huggingface import iterate_undecoded_rows
from promea.errors import PromeaError, format_names, get_first_line
from promea.utils.progress import create_progress_bar, log
from promea.utils.storage import write_atomically

BenchmarkName = Literal["pacs", "officehome"]
CREDIT_FILE_NAME = "CREDIT.txt"
# Hidden, so that no command trains on half a domain.
_STAGING_DIRECTORY_NAME = ".unfinished"
_SAFE_FILE_NAME = re.compile(r"\w[\w ,.()+-]{0,120}", re.ASCII)


class Benchmark(NamedTuple):
    title: str
    repository: str
    image_count: int
    credit: str
    terms: str


BENCHMARKS: dict[BenchmarkName, Benchmark] = {
    "pacs": Benchmark(
        "PACS",
        "flwrlabs/pacs",
        9_991,
        "Li, Yang, Song and Hospedales, 2017",
        "For research use; cite its authors.",
    ),
    "officehome": Benchmark(
        "OfficeHome",
        "flwrlabs/office-home",
        15_588,
        "Venkateswara, Eusebio, Chakraborty and Panchanathan, 2017",
        "For non-commercial research and education; cite its authors.",
    ),
}


def download_benchmark(name: BenchmarkName, output_directory: Path, repository: str | None = None) -> None:
    """Write what `out` lacks. `repository` is a mirror or a local folder with the same columns."""
    benchmark = BENCHMARKS[name]
    heading = f"{benchmark.title}, written by promea data download"
    notice = (
        f"Credit: {benchmark.credit}.\nTerms: {benchmark.terms} promea's licence does not cover the images."
    )
    _check_output_directory(output_directory, heading)
    log.info(notice)
    data = _load_dataset(repository or benchmark.repository)

    output_directory.mkdir(parents=True, exist_ok=True)
    if not (output_directory / CREDIT_FILE_NAME).exists():
        with write_atomically(output_directory / CREDIT_FILE_NAME) as temporary:
            temporary.write_text(
                f"{heading}\n{notice}\nFrom: {repository or benchmark.repository}\n", "utf-8"
            )
    changed = []
    with create_progress_bar("Writing images", len(data)) as bar:
        for path, content in _iterate_files(iterate_undecoded_rows(data)):
            if not _write_image(output_directory, path, content):
                changed.append(path)
            bar.update()
    if (unfinished := output_directory / _STAGING_DIRECTORY_NAME).exists():
        for domain in sorted(unfinished.iterdir()):
            domain.rename(output_directory / domain.name)
        unfinished.rmdir()

    if changed:
        log.warning(
            "These files differ from the data set's, and are left as they are: %s", format_names(changed)
        )
    if len(data) != benchmark.image_count:
        log.warning(
            f"This copy has {len(data):,} images, where {benchmark.title} has {benchmark.image_count:,}."
        )


def _check_output_directory(out: Path, heading: str) -> None:
    if out.exists() and not out.is_dir():
        raise PromeaError(f"{str(out)!r} is a file; DIR names the folder to write")
    if (out / CREDIT_FILE_NAME).is_file() and (out / CREDIT_FILE_NAME).read_bytes().startswith(
        heading.encode()
    ):
        return
    if others := sorted(path.name for path in out.glob("[!.]*") if path.name != "lost+found"):
        raise PromeaError(f"{str(out)!r} already holds {format_names(others, 5)}: give a new or empty folder")


def _load_dataset(repository: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise PromeaError("Downloading needs the datasets library: pip install datasets.") from None
    try:
        data = datasets.load_dataset(repository, split="train")
    except Exception as error:  # the hub, the network and Arrow each have errors of their own
        raise PromeaError(f"cannot get {repository!r}: {get_first_line(error)}") from error
    if not {"image", "domain", "label"} <= set(data.column_names):
        raise PromeaError(
            f"{repository!r} has the columns {format_names(data.column_names)}, not image, domain, label"
        )
    return data


def _iterate_files(rows: Iterable[dict[str, Any]]) -> Iterator[tuple[Path, bytes]]:
    taken = set()
    for position, row in enumerate(rows):
        image = row["image"]
        if not isinstance(image, dict) or not image.get("bytes"):
            raise PromeaError(f"row {position} of the data set holds no image")
        for folder in (row["domain"], row["label"]):
            if not isinstance(folder, str) or not _SAFE_FILE_NAME.fullmatch(folder):
                raise PromeaError(
                    f"row {position} of the data set has {folder!r}, which cannot name a folder"
                )
        name = PurePosixPath(image.get("path") or "").name
        if not _SAFE_FILE_NAME.fullmatch(name):
            name = f"{position:06}{'.png' if image['bytes'][1:4] == b'PNG' else '.jpg'}"
        # Some file systems do not tell cases apart.
        while (key := f"{row['domain']}/{row['label']}/{name}".lower()) in taken:
            name = f"{position:06}-{name}"
        taken.add(key)
        yield Path(row["domain"], row["label"], name), image["bytes"]


def _write_image(out: Path, path: Path, content: bytes) -> bool:
    """False where a finished domain has other content under this name."""
    finished = (out / path.parts[0]).exists()
    target = out / path if finished else out / _STAGING_DIRECTORY_NAME / path
    if target.exists() and target.read_bytes() == content:
        return True
    target.parent.mkdir(parents=True, exist_ok=True)
    if not finished:
        target.write_bytes(content)
    elif target.exists():
        return False
    else:
        with write_atomically(target) as temporary:
            temporary.write_bytes(content)
    return True
