import glob
import io
import os
import random
from pathlib import Path

import pytest

from promea.data.layouts.file_search import find_images
from promea.data.layouts.prediction_lists import read_path_list, read_path_stream
from promea.errors import PromeaError

NAMES = ["set/a b.jpg", "set/c,d.png", "set/é.JPG"]


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def listed(text, name="list.txt"):
    touch(name)
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return list(read_path_list(Path(name)))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(*NAMES)


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("", "{}\n"),
        ("\ufeff", "{}\r\n"),
        ("# my pictures\n\n", "  {} \t\n\n"),
        ("", '"{}"\r'),
        ("", "{} 3\n"),
        ("", '"{}",dog\n,\n'),
        ("", "{};;\n"),
        ("Filename\n", "{}\n"),
        ("path,label,confidence,error\n", '"{}",dog,0.5,\n'),
        ("Pictures of 2024\n\nid; Image Path\n", "7; {}\n"),
        ("label\tfile\n", "dog\t{}\n"),
    ],
)
@pytest.mark.parametrize("slash", "/\\")
def test_a_list_as_people_save_it(header, line, slash):
    assert listed(header + "".join(line.format(name.replace("/", slash)) for name in NAMES)) == NAMES


def test_a_line_that_names_a_file_is_taken_literally():
    odd = ["#1.jpg", " x.jpg", "'q'.jpg", "set/a b.jpg copy", "back\\slash.jpg"]
    touch(*odd, "img/1.jpg")
    assert listed("\n".join(["img", *odd])) == ["img/1.jpg", *odd]


def test_what_is_missing_stays_in_the_list():
    missing = ["gone.jpg", "set/c,d.png set/é.JPG", "x" * 5000, "https://example.invalid/1.jpg"]
    assert listed("\n".join(missing)) == missing


def test_paths_start_from_here_or_from_the_list_and_never_from_both():
    touch("lists/near.jpg")
    assert listed(f"near.jpg\n{NAMES[0]}", "lists/a.txt") == ["lists/near.jpg", NAMES[0]]
    touch("near.jpg")
    with pytest.raises(PromeaError, match=r"line 2: both 'near\.jpg' and 'lists/near\.jpg'"):
        listed("\nnear.jpg", "lists/a.txt")


def test_a_stream_keeps_any_name_and_other_encodings_are_refused():
    touch(os.fsdecode(b"\xe9.jpg"))
    assert list(read_path_stream(io.BytesIO(b"\xe9.jpg\r\nset\n"), "input")) == [
        os.fsdecode(b"\xe9.jpg"),
        *NAMES,
    ]
    with pytest.raises(PromeaError, match="not UTF-8"):
        listed(NAMES[0].encode("utf-16"))
    with pytest.raises(PromeaError, match="not UTF-8"):
        list(read_path_stream(io.BytesIO(NAMES[0].encode("utf-16")), "input"))


def test_a_pipe_is_read_once():
    reading, writing = os.pipe()
    os.write(writing, b"set\n")
    os.close(writing)
    assert list(read_path_list(Path(f"/dev/fd/{reading}"))) == NAMES
    os.close(reading)


def test_a_real_name_wins_over_a_pattern_and_patterns_pass_junk_and_loops():
    touch("[a].jpg", "a.jpg", "[x]/1.jpg", "x/2.jpg", "x/__MACOSX/3.jpg", "x/._4.jpg", "x/notes.txt")
    Path("x/loop").symlink_to(Path.cwd())
    assert list(find_images(["[a].jpg", "[x]/*", "[wx]/**"])) == ["[a].jpg", "[x]/1.jpg", "x/2.jpg"]
    assert list(find_images([f"{Path.cwd()}/**/[23].jpg"])) == [f"{Path.cwd()}/x/2.jpg"]
    with pytest.raises(PromeaError, match=r"no image matches: 'x/\*\.txt'"):
        find_images(["x", "x/*.txt"])


def test_a_pattern_gives_each_image_once_that_the_shells_expansion_would():
    choose = random.Random(0)
    touch(*("/".join([*choose.choices("ab", k=choose.randrange(4)), f"{n}.jpg"]) for n in range(30)))
    for _ in range(200):
        parts = choose.choices(["a", "b", "*", "**", "?", "[ab]"], k=choose.randrange(4))
        pattern = "/".join([*parts, choose.choice(["*.jpg", "1*", "*", "?", "*/"])])
        expected = sorted(set(find_images(glob.glob(pattern, recursive=True))))  # noqa: PTH207
        assert not expected or sorted(find_images([pattern])) == expected, pattern
