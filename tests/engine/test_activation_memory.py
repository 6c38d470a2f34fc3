import pytest

import promea
from tests.support import read_weights


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_recomputation_starts_at_the_memory_limit_and_changes_no_weight(shapes, tmp_path, caplog, precision):
    settings = {"source": "photo", "method": "erm", "backbone": "test_vit", "weights": "random"}
    settings |= {"image_size": 32, "steps": 2, "device": "cpu", "precision": precision}
    for memory_gb in (8, 1):
        with caplog.at_level("INFO", "promea"):
            promea.train(shapes, tmp_path / str(memory_gb), **settings, memory_gb=memory_gb)
        assert ("Recomputing activations" in caplog.text) == (memory_gb == 1)
    assert read_weights(tmp_path / "1") == read_weights(tmp_path / "8")
