"""No command or function replaces a file that it did not write."""

import os
import pwd
import shutil
import tempfile

import pytest
import torch

import promea
from promea.cli import main
from promea.data.shapes_dataset import check_shapes_directory
from promea.errors import PromeaError
from promea.utils.storage import get_cache_root
from tests.support import write_styles


@pytest.mark.parametrize(
    "arguments",
    [
        "predict {run} {data} --out {run}/metrics.jsonl",
        "styles {data} --source photo --out {run}/model.safetensors",
        "styles {data} --source photo --out {run}/mine.png",
        "preview {run} {data}/photo/star/0.png --out {run}/mine.png",
        "export {run} --out {run}/mine.pt2",
        "demo --out {run}",
    ],
)
def test_a_users_file_is_kept(arguments, tiny_run, shapes, tmp_path, capsys):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    (run / "shapes").mkdir()
    for name in ("mine.png", "mine.pt2", "shapes/mine.png"):
        (run / name).write_bytes(b"promea preview")
    expected = {path: path.is_file() and path.read_bytes() for path in run.rglob("*")}
    assert main([word.format(run=run, data=shapes) for word in arguments.split()]) == 1
    assert "choose another" in capsys.readouterr().err
    assert {path: path.is_file() and path.read_bytes() for path in run.rglob("*")} == expected


def test_a_style_set_replaces_only_a_style_set(tmp_path):
    for word in ("first", "second"):
        promea.StyleSet((word,), torch.ones(1, 12)).save(tmp_path / "set")
    style_set = promea.StyleSet.load(tmp_path / "set")
    assert style_set.words == ("second",)
    with pytest.raises(PromeaError, match="not overwritten"):
        style_set.save(write_styles(tmp_path / "with-classes"))


def test_the_demo_recognizes_its_images_by_their_pixels(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMEA_CACHE", str(tmp_path / "cache"))
    directory = tmp_path / "shapes"
    shutil.copytree(shapes / "sketch/star", directory / "sketch/star", copy_function=shutil.copyfile)
    check_shapes_directory(directory)
    shutil.copy(directory / "sketch/star/1.png", directory / "sketch/star/0.png")
    with pytest.raises(PromeaError, match=r"star/0\.png"):
        check_shapes_directory(directory)


def test_a_preview_of_corrupt_weights_is_refused(tiny_run, shapes, tmp_path, capsys):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    weights = bytearray((run / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (run / "model.safetensors").write_bytes(weights)
    assert (
        main(["preview", str(run), str(shapes / "photo/star/0.png"), "--out", str(tmp_path / "a.png")]) == 1
    )
    assert "checksum" in capsys.readouterr().err


def test_the_cache_needs_no_home_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: {}[uid])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert str(get_cache_root()) == os.environ["PROMEA_CACHE"]
    monkeypatch.delenv("PROMEA_CACHE")
    assert get_cache_root().parent == tmp_path
    get_cache_root().chmod(0o777)
    with pytest.raises(PermissionError, match="not private"):
        get_cache_root()
