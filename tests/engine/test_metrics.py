import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from promea.engine.metrics import compute_confusion


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_confusion_counts_every_pair_and_omits_zeros(pairs):
    counts = compute_confusion(*np.array(pairs).T, "01234")
    cells = {
        (int(label), int(predicted)): count
        for label, row in counts.items()
        for predicted, count in row.items()
    }
    assert cells == {pair: pairs.count(pair) for pair in pairs}
