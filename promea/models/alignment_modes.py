"""The alignment modes: how the scores of an image and of its aligned view are combined."""

from collections.abc import Callable

import torch
from torch import Tensor

from promea.config.settings import Alignment


def classify_in_modes(
    modes: tuple[Alignment, ...],
    classify_original: Callable[[], Tensor],
    classify_aligned: Callable[[Tensor | None, bool], Tensor],
    compute_flat_mask: Callable[[], Tensor],
    gate_mask: Tensor | None = None,
    blend: Callable[[Tensor, Tensor], Tensor] = lambda aligned, original: (aligned + original) / 2,
) -> list[Tensor]:
    """Return the scores (N, classes) of one batch in each of `modes`. Each callback is called at most once.

    Args:
        modes: The alignment modes.
        classify_original: Returns the scores of the unaligned images.
        classify_aligned: Takes row indices, or None for all rows, and `gated`. Returns the scores of those
            rows' aligned views. With `gated`, the images that pass the gate stay unaligned.
        compute_flat_mask: Returns a bool tensor (N,) that is true for the images that "selective" blends.
        gate_mask: True for the images that the gate aligns. Required if `modes` has "gate" and another mode.
        blend: Combines the aligned and the unaligned scores. The default is for probabilities.
    """
    if modes == ("off",):
        return [classify_original()]
    if modes in (("always",), ("gate",)):
        return [classify_aligned(None, modes == ("gate",))]
    if modes == ("selective",) and not torch.compiler.is_compiling():  # its shapes depend on the data
        # Before the first pass, so that the host synchronizes with a GPU while the least work is queued.
        rows = compute_flat_mask().nonzero()[:, 0]
        original = classify_original()
        if not len(rows):
            return [original]
        return [original.index_put((rows,), blend(classify_aligned(rows, False), original[rows]))]
    aligned, original = classify_aligned(None, False), classify_original()
    scores = {"off": original, "always": aligned, "blend": blend(aligned, original)}
    if "gate" in modes:
        assert gate_mask is not None
        scores["gate"] = torch.where(gate_mask[:, None], aligned, original)
    if "selective" in modes:
        scores["selective"] = torch.where(compute_flat_mask()[:, None], scores["blend"], original)
    return [scores[mode] for mode in modes]
