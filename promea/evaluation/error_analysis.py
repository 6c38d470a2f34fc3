"""Write an evaluation's predictions as CSV, and its most confident errors as a page."""

import csv
import heapq
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from promea.evaluation.gallery_page import Gallery, render_gallery_page
from promea.utils.outputs import write_output
from promea.utils.text import escape_spreadsheet_cell

PRODUCER = "promea evaluate"
MAX_ERRORS_PER_DOMAIN = 48


class ImagePrediction(NamedTuple):
    path: str
    true_label: str
    label: str
    confidence: float


class DomainPredictions(NamedTuple):
    name: str
    images: Sequence[ImagePrediction]
    bit_depth: int


def write_predictions(domains: Sequence[DomainPredictions], path: Path) -> None:
    with (
        write_output(path, PRODUCER) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["domain", *ImagePrediction._fields])
        for domain in domains:
            for *texts, confidence in domain.images:
                writer.writerow([*map(escape_spreadsheet_cell, [domain.name, *texts]), f"{confidence:.4f}"])


def write_error_page(domains: Sequence[DomainPredictions], path: Path) -> None:
    galleries = []
    for domain in domains:
        errors = [image for image in domain.images if image.label != image.true_label]
        shown = heapq.nlargest(MAX_ERRORS_PER_DOMAIN, errors, key=lambda image: image.confidence)
        note = f"{len(errors):,} of {len(domain.images):,} images are misclassified."
        note += f" These are the {len(shown)} most confident errors." if len(shown) < len(errors) else ""
        items = [(x.path, f"{x.true_label}, predicted as {x.label} ({x.confidence:.0%})") for x in shown]
        galleries.append(Gallery(domain.name, note, items, domain.bit_depth))
    with write_output(path, PRODUCER) as temporary_path:
        temporary_path.write_text(
            render_gallery_page("The most confident errors", galleries), encoding="utf-8"
        )
