import pytest
import torch

from promea.models.alignment_modes import classify_in_modes

ORIGINAL, ALIGNED = torch.zeros(3, 2), torch.ones(3, 2)
GATE_MASK, FLAT_MASK = torch.tensor([True, False, False]), torch.tensor([False, False, True])
EXPECTED_SCORES = {
    "off": [0, 0, 0],
    "always": [1, 1, 1],
    "gate": [1, 0, 0],
    "blend": [0.5, 0.5, 0.5],
    "selective": [0, 0, 0.5],
}


def classify_batch(modes, flat_mask=FLAT_MASK, **options):
    """Return the first class's scores in each mode, and the row count of each pass."""
    row_counts = []

    def classify_original():
        row_counts.append(len(ORIGINAL))
        return ORIGINAL

    def classify_aligned(rows, gated):
        scores = torch.where(GATE_MASK[:, None], ALIGNED, ORIGINAL) if gated else ALIGNED
        scores = scores if rows is None else scores[rows]
        row_counts.append(len(scores))
        return scores

    results = classify_in_modes(
        modes, classify_original, classify_aligned, lambda: flat_mask, GATE_MASK, **options
    )
    return [scores[:, 0].tolist() for scores in results], row_counts


@pytest.mark.parametrize(
    ("mode", "expected_row_counts"),
    [("off", [3]), ("always", [3]), ("gate", [3]), ("blend", [3, 3]), ("selective", [3, 1])],
)
def test_single_mode_classifies_only_the_required_rows(mode, expected_row_counts):
    assert classify_batch((mode,)) == ([EXPECTED_SCORES[mode]], expected_row_counts)


def test_all_modes_share_two_passes():
    assert classify_batch(tuple(EXPECTED_SCORES)) == (list(EXPECTED_SCORES.values()), [3, 3])


def test_selective_mode_skips_the_second_pass_without_flat_images():
    assert classify_batch(("selective",), torch.zeros(3, dtype=torch.bool)) == ([[0, 0, 0]], [3])


def test_custom_blend_function_applies_to_blend_and_selective_modes():
    assert classify_batch(("selective",), blend=torch.maximum)[0] == [[0, 0, 1]]
    assert classify_batch(("blend",), blend=torch.maximum)[0] == [[1, 1, 1]]
