"""The attribute paths of a method's modules are keys in `checkpoint.pt`: renaming one needs a migration."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from promea.data.augmentation import Augmentation
from promea.engine.train_step import TrainStep
from promea.methods.registry import METHODS
from tests.support import build_method

# timm's layer names and the indices of the momentum buffers are counted, not listed.
COUNTED_SUFFIX = re.compile(r"(?<=\.backbone)\..*|\.0\.layer\d.*|\.\d+$")
EXPECTED_KEYS = json.loads(Path(__file__).with_name("checkpoint_keys.json").read_text())


@pytest.mark.parametrize("method", METHODS)
def test_checkpoint_keys_are_unchanged(shapes, clip_settings, method):
    train_step = TrainStep(build_method(shapes, clip_settings | {"method": method}), Augmentation(), 1, False)
    assert Counter(COUNTED_SUFFIX.sub("", key) for key in train_step.get_state()) == EXPECTED_KEYS[method]
