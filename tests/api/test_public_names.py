import dataclasses
import re

import pytest

import promea
from promea.config import keywords, settings
from tests.support import ROOT, start_python


def test_import_does_not_load_torch():
    code = "import sys, promea; dir(promea); promea.train; print('torch' in sys.modules)"
    output, errors = start_python(code).communicate()
    assert output.strip() == "False", errors


@pytest.mark.parametrize("name", promea.__all__)
def test_public_name_exists_and_is_documented(name):
    assert getattr(promea, name) is not None
    assert re.search(rf"[ \[.]{name}\b", (ROOT / "docs/reference/python.md").read_text())


@pytest.mark.parametrize(
    ("keywords_type", "config_type"),
    [
        (keywords.RuntimeKeywords, settings.RuntimeConfig),
        (keywords.StyleKeywords, settings.StyleConfig),
        (keywords.TrainKeywords, settings.TrainConfig),
    ],
)
def test_every_setting_is_a_typed_keyword(keywords_type, config_type):
    names = {
        field.name
        for dataclass_type in (config_type, settings.RuntimeConfig)
        for field in dataclasses.fields(dataclass_type)
    }
    assert keywords_type.__optional_keys__ == names - {"backbone"}
