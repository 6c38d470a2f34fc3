"""The one writer of user-named files."""

import os
import random
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from promea.errors import PromeaError
from promea.utils.outputs import check_output, is_unmodified_output, open_output, write_output
from tests.support import start_python


def write_bytes(path, content, producer="test"):
    with write_output(path, producer) as temporary:
        temporary.write_bytes(content)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_only_the_same_producers_unedited_output_is_replaced(tmp_path):
    generator, path = random.Random(0), tmp_path / "output.csv"
    owner, expected, outcomes = None, None, set()
    for _ in range(150):
        actor, content = generator.choice(["a", "b", "user", "delete"]), generator.randbytes(8)
        if actor == "delete":
            path.unlink(missing_ok=True)
            owner = expected = None
        elif actor == "user":
            path.write_bytes(content)  # in place and of equal size, so the extended attribute stays
            owner, expected = actor, content
        elif owner in (None, actor):
            write_bytes(path, content, actor)
            outcomes.add("replaced" if owner else "created")
            owner, expected = actor, content
        else:
            with pytest.raises(PromeaError, match="not overwritten"), write_output(path, actor):
                pytest.fail("the block ran")
            outcomes.add("refused")
        assert read_directory(tmp_path) == ({path.name: expected} if expected else {})
    assert outcomes == {"created", "replaced", "refused"}


def test_a_copied_output_is_recognized(tmp_path):
    write_bytes(tmp_path / "original", b"first")
    write_bytes(shutil.copyfile(tmp_path / "original", tmp_path / "copy"), b"second")
    assert read_directory(tmp_path) == {"original": b"first", "copy": b"second"}


def test_a_moved_output_is_recognized_without_the_cache(tmp_path, monkeypatch):
    try:
        os.setxattr(tmp_path, "user.test", b"")
    except (OSError, AttributeError):
        pytest.skip("the file system has no extended attributes")
    write_bytes(tmp_path / "old" / "output", b"first")
    (tmp_path / "old").rename(tmp_path / "new")
    monkeypatch.setenv("PROMEA_CACHE", "/dev/null/unusable")
    write_bytes(tmp_path / "new" / "output", b"second")
    assert is_unmodified_output(tmp_path / "new" / "output", "test")


@pytest.mark.parametrize("name", ["output[1].csv", "語" * 80 + ".csv", os.fsdecode(b"\xe9.csv")])
def test_an_empty_file_is_replaced_and_keeps_its_permissions(tmp_path, name):
    (path := tmp_path / name).touch(0o600)
    with write_output(path, "test") as temporary:
        assert stat.S_IMODE(temporary.stat().st_mode) == 0o600
        temporary.write_bytes(b"content")
    assert (read_directory(tmp_path), stat.S_IMODE(path.stat().st_mode)) == ({name: b"content"}, 0o600)


def test_unwritable_paths_are_refused_by_name(tmp_path):
    write_bytes(tmp_path / "protected", b"content")
    (tmp_path / "protected").chmod(0o444)
    (tmp_path / "loop").symlink_to("loop")
    messages = {"protected": "read-only", "protected/a/b": "writable", ".": "directory", "loop": "regular"}
    for name, message in messages.items():
        with pytest.raises(PromeaError, match=message):
            check_output(tmp_path / name, "test")


def test_a_symbolic_link_is_followed_and_kept(tmp_path):
    (link := tmp_path / "link").symlink_to("target")
    for content in (b"first", b"second"):
        write_bytes(link, content)
        assert (link.is_symlink(), (tmp_path / "target").read_bytes()) == (True, content)
    link.write_bytes(b"edited")
    with pytest.raises(PromeaError, match="not overwritten"):
        write_bytes(link, b"third")


def test_a_file_that_appears_during_the_work_is_kept_beside_the_output(tmp_path):
    path = tmp_path / "labels.csv"
    with (
        pytest.raises(PromeaError, match="The new output is in") as raised,
        open_output(path, "test") as file,
    ):
        file.write(b"computed")
        path.write_bytes(b"user")
    (alternative,) = set(tmp_path.iterdir()) - {path}
    assert (path.read_bytes(), alternative.read_bytes()) == (b"user", b"computed")
    assert alternative.name in str(raised.value)


def test_concurrent_writers_leave_one_complete_output(tmp_path):
    path = tmp_path / "output"
    with open_output(path, "test") as first:
        first.write(b"first ")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(write_bytes, path, b"second").result()
        assert path.read_bytes() == b"second"
        first.write(b"writer")
    assert read_directory(tmp_path) == {"output": b"first writer"}


def test_streams_are_written_and_never_replaced_or_truncated(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with os.fdopen(os.open(fifo, os.O_RDWR | os.O_NONBLOCK), "rb", 0) as reader:
        write_bytes(fifo, b"complete ")
        with open_output(fifo, "test") as stream:
            stream.write(b"row")
            stream.flush()
            assert (reader.read(), fifo.is_fifo()) == (b"complete row", True)
    with (tmp_path / "log").open("wb", 0) as redirected:
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{redirected.fileno()}")
        redirected.write(b"before ")
        write_bytes(tmp_path / "stdout", b"output")
        redirected.write(b" after")
    assert (tmp_path / "log").read_bytes() == b"before output after"


@pytest.mark.parametrize("library_behavior", ["propagates", "swallows", "raises another"])
def test_an_interrupt_keeps_the_earlier_output(tmp_path, library_behavior):
    write_bytes(path := tmp_path / "output", b"earlier")
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), write_output(path, "test") as temporary:
        temporary.write_bytes(b"half")
        with suppress(*[] if library_behavior == "propagates" else [KeyboardInterrupt]):
            signal.raise_signal(signal.SIGINT)
        assert library_behavior != "raises another"
    assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler
    assert read_directory(tmp_path) == {"output": b"earlier"}


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_a_terminated_writer_leaves_no_partial_file(tmp_path, signal_number):
    write_bytes(path := tmp_path / "output", b"earlier")
    code = """
import pathlib, signal, sys
from promea.utils.outputs import write_output
with write_output(pathlib.Path(sys.argv[1]), "test") as temporary:
    temporary.write_bytes(b"half")
    signal.raise_signal(int(sys.argv[2]))
"""
    process = start_python(code, path, int(signal_number))
    assert (process.communicate(), process.returncode) == (("", ""), -signal_number)
    assert path.read_bytes() == b"earlier"
    if signal_number == signal.SIGKILL:  # the next writer removes it
        write_bytes(path, b"earlier")
    assert read_directory(tmp_path) == {"output": b"earlier"}
