"""`promea data download`, from local Parquet files with the hub's schema. The hub itself is never asked."""

from pathlib import Path

import pytest

from promea.cli import data as command
from promea.cli import main
from promea.data import download as downloading
from promea.data.layouts.detection import read_data
from promea.errors import PromeaError

datasets = pytest.importorskip("datasets")

ROWS = [
    ("photo", 0, "a.jpg", b"1"),
    ("photo", 0, "A.jpg", b"2"),
    ("photo", 1, "../../b.jpg", b"3"),
    ("Real World", 0, None, b"\x89PNG4"),
    ("Real World", 1, "a.jpg", b"5"),
]
FILES = {
    "photo/dog/a.jpg": b"1",
    "photo/dog/000001-A.jpg": b"2",
    "photo/Alarm_Clock/b.jpg": b"3",
    "Real World/dog/000003.png": b"\x89PNG4",
    "Real World/Alarm_Clock/a.jpg": b"5",
}


@pytest.fixture
def download(tmp_path, monkeypatch):
    import pyarrow.parquet

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "arrow")
    label = datasets.ClassLabel(names=["dog", "Alarm_Clock"])
    features = datasets.Features(image=datasets.Image(), domain=datasets.Value("string"), label=label)

    def download(name="pacs", rows=ROWS):
        file = tmp_path / "hub/data/train-00000-of-00001.parquet"
        if not file.exists():
            file.parent.mkdir(parents=True)
            records = [{"image": {"bytes": b, "path": p}, "domain": d, "label": n} for d, n, p, b in rows]
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records, features.arrow_schema), file)
        return command.download([name, str(tmp_path / "out"), "--repository", str(tmp_path / "hub")])

    return download


def test_the_command_line_reaches_it(tmp_path, write_files, capsys):
    assert (
        main(
            ["data", "download", "pacs", str(write_files(tmp_path, ["mine"])), "--repository", str(tmp_path)]
        )
        == 1
    )
    assert "new or empty folder" in capsys.readouterr().err


def images_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*/*/*") if p.is_file()}


def test_the_original_bytes_land_in_a_folder_of_domains_with_their_credit(download, tmp_path, caplog):
    with caplog.at_level("INFO", "promea"):
        assert download() == 0
    assert images_in(tmp_path / "out") == FILES
    assert read_data(tmp_path / "out").domain_names == ["Real World", "photo"]
    for text in (caplog.text, (tmp_path / "out/CREDIT.txt").read_text()):
        assert "Hospedales" in text and "research use" in text
    assert "has 5 images, where PACS has 9,991" in caplog.text


def test_a_stopped_download_is_no_data_set_and_resumes(download, tmp_path, monkeypatch):
    write = Path.write_bytes

    def stop_halfway(path, content):
        if content == b"\x89PNG4":
            write(path, content[:2])
            raise KeyboardInterrupt
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "write_bytes", stop_halfway)
        download()
    with pytest.raises(PromeaError, match="no images"):
        read_data(tmp_path / "out")
    written = next((tmp_path / "out").rglob("b.jpg")).stat().st_mtime_ns
    download()
    assert images_in(tmp_path / "out") == FILES
    assert (tmp_path / "out/photo/Alarm_Clock/b.jpg").stat().st_mtime_ns == written


def test_a_second_download_restores_missing_files_and_keeps_changed_ones(download, tmp_path, caplog):
    download()
    (tmp_path / "out/photo/Alarm_Clock/b.jpg").unlink()
    (tmp_path / "out/photo/dog/a.jpg").write_bytes(b"mine")
    download()
    assert images_in(tmp_path / "out") == FILES | {"photo/dog/a.jpg": b"mine"}
    assert "left as they are: 'photo/dog/a.jpg'" in caplog.text
    with pytest.raises(PromeaError, match="new or empty folder"):
        download("officehome")


def test_a_folder_with_other_content_is_refused(download, tmp_path, write_files):
    write_files(tmp_path / "out", [downloading.CREDIT_FILE_NAME])
    with pytest.raises(PromeaError, match="new or empty folder"):
        download()
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == [downloading.CREDIT_FILE_NAME]


def test_a_domain_cannot_lead_out_of_the_folder(download, tmp_path):
    with pytest.raises(PromeaError, match="cannot name a folder"):
        download(rows=[("../..", 0, "a.jpg", b"1")])
    assert not list(tmp_path.rglob("a.jpg"))


def test_a_source_that_cannot_be_read_leaves_nothing(download, tmp_path, write_files):
    write_files(tmp_path, ["hub/data/train-00000-of-00001.parquet"])
    with pytest.raises(PromeaError, match="cannot get"):
        download()
    assert not (tmp_path / "out").exists()
