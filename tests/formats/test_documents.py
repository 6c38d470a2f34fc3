import json

import pytest

from promea.errors import PromeaError
from promea.formats.documents import Document, read_document, write_document
from promea.formats.migrations import MIGRATIONS
from promea.formats.run import RunRecord
from tests.support import ROOT

RELEASED_RECORDS = sorted((ROOT / "tests" / "released").rglob("run.json"))


@pytest.mark.parametrize("path", RELEASED_RECORDS, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_migrated_record_round_trips_in_the_newest_format(path, tmp_path):
    record = read_document(RunRecord, path)
    write_document(record, tmp_path / "run.json")
    assert json.loads((tmp_path / "run.json").read_text())["format"] == RunRecord.FORMAT
    assert read_document(RunRecord, tmp_path / "run.json") == record


def test_every_old_format_has_a_migration():
    schemas = Document.__subclasses__()
    assert RunRecord in schemas
    for schema in schemas:
        assert sorted(MIGRATIONS.get(schema.KIND, {})) == list(range(1, schema.FORMAT))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 99}, "has format 99.*upgrade promea"),
        ({"format": 0}, "is corrupt"),
        ({"format": "1"}, "is corrupt"),
        ({"extra": 1}, "unknown field `extra`"),
        ({"versions": 3}, r"Expected `object`, got `int` - at `\$.versions`"),
        ({"settings": {}}, "missing key 'method'"),
    ],
)
def test_invalid_document_raises_with_its_cause(tmp_path, changes, message):
    (tmp_path / "run.json").write_text(json.dumps(json.loads(RELEASED_RECORDS[0].read_text()) | changes))
    with pytest.raises(PromeaError, match=message):
        read_document(RunRecord, tmp_path / "run.json")


@pytest.mark.parametrize("text", ["", "[]", "null", "{}", '{"format": 1'])
def test_malformed_json_raises(tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(PromeaError, match=r"run\.json' is corrupt"):
        read_document(RunRecord, tmp_path / "run.json")
