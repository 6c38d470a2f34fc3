import re

import pytest

from promea.errors import PromeaError
from promea.methods.registry import METHODS, load_method_type

# Each range is a pair of lists: accepted values and rejected values.
POSITIVE, NON_NEGATIVE = ([1e-9], [0.0]), ([0.0], [-1e-9])
POSITIVE_INT, NON_NEGATIVE_INT = ([1], [0]), ([0], [-1])
FRACTION, POSITIVE_FRACTION, BELOW_ONE = ([0.0, 1.0], [-0.1, 1.1]), ([1.0], [0.0, 1.1]), ([0.0], [-0.1, 1.0])
STAGE = ([1, 3], [0, 4])
GENERATOR = {"blend": POSITIVE_FRACTION, "generator_interval": POSITIVE_INT}
ACVC = {"temperature": POSITIVE, "wrong_classes": NON_NEGATIVE_INT}
# An option that is not listed is NON_NEGATIVE.
RANGES = {
    "ada": {"rounds": POSITIVE_INT, "ascent_steps": POSITIVE_INT, "ascent_share": ([0.5], [0.0, 1.0])}
    | {"step_size": POSITIVE, "store_mb": POSITIVE},
    "augmix": {"severity": ([0.1, 10.0], [0.09, 10.1]), "width": POSITIVE_INT},
    "padain": {"probability": FRACTION},
    "sagnet": {"dropout": BELOW_ONE, "stage": STAGE, "style_interval": POSITIVE_INT},
    "mixstyle": {"probability": FRACTION, "alpha": POSITIVE, "stages": STAGE},
    "l2d": GENERATOR,
    "cada": GENERATOR,
    "stydesty": GENERATOR | {"inner_steps": NON_NEGATIVE_INT},
    "fact": {"strength": FRACTION, "temperature": POSITIVE}
    | {"ramp": POSITIVE_FRACTION, "teacher_memory": POSITIVE_FRACTION},
    "acvc": ACVC,
    "mad": ACVC | {"heads": POSITIVE_INT, "first_stage": BELOW_ONE},
    "pro-randconv": {"repeats": POSITIVE_INT, "contrast": POSITIVE},
    "unifreqsdg": {"noise": POSITIVE, "stages": STAGE},
}


@pytest.mark.parametrize("method", [name for name, path in METHODS.items() if ".comparison." in path])
def test_out_of_range_option_is_rejected_with_name_value_and_bound(method):
    options_type = load_method_type(method).options_type
    for name in options_type.__dataclass_fields__:
        accepted_values, rejected_values = RANGES[method].get(name, NON_NEGATIVE)
        for value in accepted_values:
            assert getattr(options_type(**{name: value}), name) == value
        for value in rejected_values:
            with pytest.raises(PromeaError, match=re.escape(f"{name}={value}") + r": Expected .* [<>]=? \d"):
                options_type(**{name: value})
