import hashlib
import importlib
import sys

import pytest

from promea import PromeaError, experiments
from promea.experiments.launchers import local
from promea.experiments.sweeps import execution
from promea.methods.registry import hash_method_sources, load_method_type
from tests.experiments.factories import write_method_file

METHOD = """
from promea.methods import erm
{imports}

class Mine(erm.Erm):
    @staticmethod
    def get_value():
        {lazy_imports}
        return VALUE
"""


def write_method(directory, imports="", lazy_imports="", modules=None):
    files = {"mine.py": METHOD.format(imports=imports, lazy_imports=lazy_imports), **(modules or {})}
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return str(directory / "mine.py")


@pytest.mark.parametrize(
    ("imports", "lazy_imports", "module_path"),
    [
        ("from helper import VALUE", "", "helper.py"),
        ("from .helper import VALUE", "", "helper.py"),
        ("", "from helper import VALUE", "helper.py"),
        ("from indirect import VALUE", "", "helper.py"),
        ("from package import VALUE", "", "package/inner.py"),
        ("", "from namespace.nested import inner; VALUE = inner.VALUE", "namespace/nested/inner.py"),
        ("import importlib", "VALUE = importlib.import_module('helper').VALUE", "helper.py"),
        ("VALUE = __import__('help' + 'er').VALUE", "", "helper.py"),
        ("from on_path import VALUE", "", "../library/on_path.py"),
        ("import sys; sys.path.append(__file__[:-7] + 'lib'); from added import VALUE", "", "lib/added.py"),
    ],
)
def test_edited_module_is_reloaded_and_changes_hash(
    tmp_path, monkeypatch, imports, lazy_imports, module_path
):
    monkeypatch.syspath_prepend(tmp_path / "library")
    modules = {
        "indirect.py": "from helper import VALUE",
        "package/__init__.py": "from .inner import VALUE",
        module_path: "VALUE = 1",
    }
    path = write_method(tmp_path / "method", imports, lazy_imports, modules)
    original_hash = hash_method_sources(path)
    assert load_method_type(path).get_value() == 1

    (tmp_path / "method" / "unrelated.py").write_text("VALUE = 3")
    assert hash_method_sources(path) == original_hash
    (tmp_path / "method" / module_path).write_text("VALUE = 2")
    assert hash_method_sources(path) != original_hash
    assert load_method_type(path).get_value() == 2


def test_hash_without_local_imports_is_file_digest(tmp_path):
    path = write_method(tmp_path, "import json, numpy, torch.nn", "import missing_module")
    expected = hashlib.sha256((tmp_path / "mine.py").read_bytes()).hexdigest()
    assert hash_method_sources(path) == f"sha256:{expected}"


def test_each_method_file_imports_its_sibling(tmp_path, monkeypatch):
    paths = [
        write_method(tmp_path / name, "from helper import VALUE", modules={"helper.py": f"VALUE = {value}"})
        for name, value in (("first", 1), ("second", 2), ("copy", 1))
    ]
    monkeypatch.syspath_prepend(tmp_path / "first")
    assert [load_method_type(path).get_value() for path in paths] == [1, 2, 1]
    first, second, copy = map(hash_method_sources, paths)
    assert first == copy != second


def test_sibling_does_not_shadow_library(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    modules = {"colorsys.py": "raise SystemExit", "numpy.py": "raise SystemExit"}
    path = write_method(tmp_path, "import colorsys, numpy; VALUE = colorsys.ONE_THIRD", modules=modules)
    assert load_method_type(path).get_value() == 1 / 3


def test_module_imported_by_host_keeps_its_state(tmp_path, monkeypatch, request):
    modules = {"host_module.py": "VALUE = 1"}
    path, conflicting_path = (
        write_method(tmp_path / name, "from host_module import VALUE", modules=modules) for name in "ab"
    )
    monkeypatch.syspath_prepend(tmp_path / "a")
    importlib.import_module("host_module").VALUE = 5
    request.addfinalizer(lambda: sys.modules.pop("host_module"))
    assert load_method_type(path).get_value() == 5
    with pytest.raises(PromeaError, match="another module 'host_module' is imported already"):
        load_method_type(conflicting_path)


def test_sweep_trains_again_after_module_changes(shapes, tiny, launched, tmp_path):
    path = write_method_file(tmp_path / "mine.py", "import helper; print('value', helper.VALUE)")
    directories = []
    for value in (1, 2, 1):
        (tmp_path / "helper.py").write_text(f"VALUE = {value}")
        directories += experiments.sweep(shapes, tmp_path / "out", methods=[path], **tiny).finished
        assert f"value {value}" in (directories[-1] / "log.txt").read_text()
    assert len(launched) == 2 and directories[0] == directories[2] != directories[1]


def test_module_edited_during_sweep_fails_run(shapes, tiny, tmp_path, monkeypatch):
    def run_jobs(jobs, launch):
        (tmp_path / "helper.py").write_text("VALUE = 2")
        yield jobs[0], execution.execute_job(jobs[0])

    path = write_method(tmp_path, "from helper import VALUE", modules={"helper.py": "VALUE = 1"})
    monkeypatch.setattr(local, "run_jobs", run_jobs)
    (message,) = experiments.sweep(shapes, tmp_path / "out", methods=[path], **tiny).failed.values()
    assert "changed after the sweep began" in message
