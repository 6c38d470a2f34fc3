"""Find the domains of a dataset that a model was trained on, and the images to exclude from its scores."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from promea.data.class_names import select_names
from promea.data.duplicates.digests import match_digests
from promea.data.duplicates.matching import compute_duplicate_mask, find_near_duplicates
from promea.data.duplicates.signatures import ImageIdentities
from promea.models.serialization import SourceImageIdentities

# A domain is a source if its training images exceed a fraction of the domain or of the training set. That is
# 0.5, or `_MIN_MERGED_FRACTION` if DATA holds `_MIN_COVERED_FRACTION` of the set and so is the training data.
_MIN_COVERED_FRACTION, _MIN_MERGED_FRACTION = 0.9, 0.02


class Overlap(NamedTuple):
    is_source: bool
    is_excluded: np.ndarray
    duplicate_count: int
    """The number of excluded images, not counting a source's training images themselves."""


def find_overlaps(
    domains: Mapping[str, ImageIdentities], source_names: Sequence[str], source_images: SourceImageIdentities
) -> dict[str, Overlap]:
    """Exclude training images from a source, and training and validation images from any other domain."""
    training = _recover_signatures(source_images.training, domains)
    # One search over all domains keeps the time independent of their number.
    all_images = ImageIdentities.concatenate(list(domains.values()))
    image_indices, training_indices = find_near_duplicates(all_images, training)
    in_training = match_digests(all_images.digests, training.digests)
    in_training[image_indices] = True
    in_source = in_training.copy()
    remaining_images = all_images.select(~in_training)
    in_source[~in_training] = compute_duplicate_mask(remaining_images, source_images.validation)

    contained, spans, start = {}, {}, 0
    for name, images in domains.items():
        span = spans[name] = slice(start, start := start + len(images))
        contained[name] = match_digests(training.digests, images.digests)
        contained[name][training_indices[(span.start <= image_indices) & (image_indices < span.stop)]] = True
    sources = _find_sources(domains, contained, source_names)

    overlaps = {}
    for name in (*sources, *(name for name in domains if name not in sources)):
        is_source = name in sources
        is_excluded = (in_training if is_source else in_source)[spans[name]]
        # Equal training images are matched once, so count them by their digests.
        is_original = is_source and np.isin(training.digests, training.digests[contained[name]])
        overlaps[name] = Overlap(is_source, is_excluded, max(0, int(is_excluded.sum() - np.sum(is_original))))
    return overlaps


def _recover_signatures(training: ImageIdentities, domains: Mapping[str, ImageIdentities]) -> ImageIdentities:
    """If the model stores only digests, take the signatures from its training files in DATA."""
    signatures = training.signatures.copy()
    if not training.has_signature.any():
        for images in domains.values():
            _, indices, file_indices = np.intersect1d(training.digests, images.digests, return_indices=True)
            signatures[indices] = images.signatures[file_indices]
    return ImageIdentities(training.digests, signatures)


def _find_sources(
    domains: Mapping[str, ImageIdentities], contained: Mapping[str, np.ndarray], source_names: Sequence[str]
) -> list[str]:
    """Return the domains in `source_names`, and those that hold the training images which they lack.

    This finds a renamed source, and each of the domains that one table merged. A target that only has
    duplicates of another domain's images stays a target. `contained` has a mask over the training images.
    """
    sources = select_names(domains, source_names)
    is_found = np.any(list(contained.values()), axis=0)
    min_fraction = _MIN_MERGED_FRACTION if is_found.mean() >= _MIN_COVERED_FRACTION else 0.5
    is_unassigned = ~np.any([contained[name] for name in sources], axis=0) if sources else is_found
    while candidates := [name for name in domains if name not in sources]:
        counts = {name: (contained[name] & is_unassigned).sum() for name in candidates}
        # In a tie, the domain with the fewest other images is the original.
        name = max(counts, key=lambda name: (counts[name], -len(domains[name])))
        if counts[name] <= min_fraction * min(len(domains[name]), len(is_found)):
            break
        sources.append(name)
        is_unassigned = is_unassigned & ~contained[name]
    return sources
