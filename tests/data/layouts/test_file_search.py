import glob
import random
from pathlib import Path

import pytest

from promea.data.layouts.file_search import find_images
from promea.errors import PromeaError


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_existing_path_takes_precedence_and_patterns_skip_ignored_files_and_loops(tmp_path, write_files):
    paths = ["[a].jpg", "a.jpg", "[x]/1.jpg", "x/2.jpg", "x/__MACOSX/3.jpg", "x/._4.jpg", "x/notes.txt"]
    write_files(tmp_path, paths)
    Path("x/loop").symlink_to(Path.cwd())
    assert list(find_images(["[a].jpg", "[x]/*", "[wx]/**"])) == ["[a].jpg", "[x]/1.jpg", "x/2.jpg"]
    assert list(find_images([f"{Path.cwd()}/**/[23].jpg"])) == [f"{Path.cwd()}/x/2.jpg"]
    with pytest.raises(PromeaError, match=r"no image matches: 'x/\*\.txt'"):
        find_images(["x", "x/*.txt"])


def test_patterns_match_the_same_images_as_glob_without_repeats(tmp_path, write_files):
    generator = random.Random(0)
    directories = (generator.choices("ab", k=generator.randrange(4)) for _ in range(30))
    write_files(tmp_path, ["/".join([*parts, f"{index}.jpg"]) for index, parts in enumerate(directories)])
    has_matches = []
    for _ in range(200):
        parts = generator.choices(["a", "b", "*", "**", "?", "[ab]"], k=generator.randrange(4))
        pattern = "/".join([*parts, generator.choice(["*.jpg", "1*", "*", "?", "*/"])])
        expected = sorted(set(find_images(glob.glob(pattern, recursive=True))))  # noqa: PTH207
        has_matches.append(bool(expected))
        if expected:
            assert sorted(find_images([pattern])) == expected, pattern
        else:
            with pytest.raises(PromeaError, match="no image matches"):
                find_images([pattern])
    assert 100 < sum(has_matches) < len(has_matches)
