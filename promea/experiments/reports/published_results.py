"""Published single-source accuracies. They are shown beside measurements and never enter one."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from promea.data.class_names import normalize_name

PACS_IMAGE_COUNTS = {"photo": 1670, "artpainting": 2048, "cartoon": 2344, "sketch": 3929}
PACS_CLASSES = {"dog", "elephant", "giraffe", "guitar", "horse", "house", "person"}
PUBLISHED_NOTE = (
    "Published figures are for ResNet-18 under each paper's own recipe, and some released code selects its "
    "checkpoint on the target domains. They do not compare directly with measured ones."
)


@dataclass(frozen=True)
class PublishedResult:
    method: str
    """Its name in `METHODS`, if it has one."""
    accuracies: tuple[float, float, float, float]
    """By source, in the order of `PACS_IMAGES`."""
    citation: str

    def compute_mean(self, sources: Sequence[str]) -> float:
        by_source = dict(zip(PACS_IMAGE_COUNTS, self.accuracies, strict=True))
        return statistics.fmean(by_source[_normalize_pacs_domain(source)] for source in sources)


_TIDE = "TIDE (CVPR 2025)"
_PICTURES = "Not Just Pretty Pictures (ICML 2024)"
_FREQUENCY = "Frequency Simplicity-biased Learning (NeurIPS 2024)"
PACS_RESULTS = (
    PublishedResult("erm", (33.65, 65.38, 64.20, 34.15), _TIDE),
    PublishedResult("erm", (40.95, 68.70, 72.37, 40.38), _PICTURES),
    PublishedResult("padain", (33.66, 64.96, 65.24, 32.04), _TIDE),
    PublishedResult("mixstyle", (37.44, 67.60, 70.38, 34.57), _TIDE),
    PublishedResult("augmix", (38.30, 66.54, 70.16, 52.48), _TIDE),
    PublishedResult("ada", (45.62, 69.47, 73.46, 41.67), _FREQUENCY),
    PublishedResult("fact", (42.7, 69.7, 75.2, 48.9), _FREQUENCY),
    PublishedResult("acvc", (48.05, 73.68, 77.39, 55.30), _TIDE),
    PublishedResult("l2d", (52.29, 76.91, 77.88, 53.66), "the README of L2D's code"),
    PublishedResult("pro-randconv", (57.11, 76.98, 78.54, 62.89), _TIDE),
    PublishedResult("Meta-causal", (59.60, 77.13, 80.14, 62.55), _TIDE),
    PublishedResult("PromptD", (60.09, 78.77, 82.69, 62.94), _TIDE),
    PublishedResult("TIDE, with a diffusion model and an LLM", (74.36, 86.24, 86.37, 73.11), _TIDE),
    PublishedResult(
        "text-to-image diffusion", (71.31, 83.17, 87.12, 87.42), f"the result file of {_PICTURES}"
    ),
)


def get_published_results(data: dict[str, Any]) -> Sequence[PublishedResult]:
    """PACS is known by its domains, their sizes and its classes. Copies of it differ by an image or two."""
    sizes = {_normalize_pacs_domain(name): domain["images"] for name, domain in data["domains"].items()}
    is_pacs = (
        sizes.keys() == PACS_IMAGE_COUNTS.keys()
        and all(math.isclose(sizes[name], images, rel_tol=0.01) for name, images in PACS_IMAGE_COUNTS.items())
        and set(map(normalize_name, data["classes"])) == PACS_CLASSES
    )
    return PACS_RESULTS if is_pacs else ()


def _normalize_pacs_domain(name: str) -> str:
    return "artpainting" if normalize_name(name) == "art" else normalize_name(name)
