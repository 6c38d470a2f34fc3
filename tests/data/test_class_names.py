import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promea.data.class_names import format_prompt_names, normalize_name, read_class_map
from promea.errors import PromeaError


@pytest.mark.parametrize(
    "names",
    [
        ["Alarm_Clock", "alarm clock", "alarm-clock", " ALARM  CLOCK "],
        ["Real World", "real_world", "RealWorld", "Real\N{NO-BREAK SPACE}World"],
        ["Vögel", unicodedata.normalize("NFD", "vögel")],
        ["Straße", "STRASSE"],
        ["class_1", "Class1"],
    ],
)
def test_spellings_of_one_name_match(names):
    assert len({normalize_name(name) for name in names}) == 1


def test_different_names_stay_apart():
    names = [
        "C",
        "C++",
        "C#",
        "007",
        "7",
        "-7",
        "A",
        "A-",
        "A+",
        "1_1",
        "11",
        "1.1",
        "猫",
        "狗",
        "कि",
        "की",
        "_",
    ]
    assert len({normalize_name(name) for name in names}) == len(names)


@given(st.lists(st.text("abcéß猫", min_size=1), min_size=1), st.sampled_from([" ", "_", "-", "", " - "]))
def test_the_joining_of_words_never_counts(words, joint):
    assert normalize_name(joint.join(words).upper()) == normalize_name(" ".join(words))


def test_prompts_get_readable_words():
    names = ["Alarm_Clock", "TV", "PaperClip", "001.Black_Albatross", "n02085620-Chihuahua", "C++", "7_up"]
    words = ["alarm clock", "tv", "paper clip", "black albatross", "chihuahua", "c++", "7 up"]
    assert format_prompt_names(names) == words


def test_numbers_that_tell_classes_apart_stay_in_prompts():
    assert format_prompt_names(["01_crane", "02_crane", "03_dog"]) == ["01 crane", "02 crane", "dog"]


@pytest.mark.parametrize("names", [["0", "1", "2"], ["class_0", "class_1"], ["n02084071", "n01503061"]])
def test_meaningless_names_are_refused_with_the_remedy(names):
    with pytest.raises(PromeaError, match=f"{names[0]}.*--class-map FILE"):
        format_prompt_names(names)


def test_names_in_other_scripts_are_kept_with_a_warning(caplog):
    assert format_prompt_names(["猫", "Vögel"]) == ["猫", "vögel"]
    assert "'猫' make poor prompts" in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("map.csv", "hund,dog\n007,spy\nNA,dog\n"),
        ("map.csv", "\ufefffrom;to\r\nhund;dog\r\n\r\n007;spy\r\nNA;dog\r\n;\r\n"),
        ("map.csv", 'sep=,\n"hund", "dog",\n007 , spy,\nNA,dog'),
        ("map.tsv", "old name\tnew name\nhund\tdog\n007\tspy\nNA\tdog\nNA\tdog\n"),
        ("map.json", '\ufeff{"hund": "dog", "007": "spy", "NA": "dog"}'),
    ],
)
def test_class_map_forms(tmp_path, write_files, name, text):
    assert read_class_map(write_files(tmp_path, {name: text}) / name) == {
        "hund": "dog",
        "007": "spy",
        "NA": "dog",
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("map.csv", "hund,dog\nhund,cat\n", "'hund' to both 'dog' and 'cat'"),
        ("map.json", '{"hund": "dog", "hund": "cat"}', "'hund' to both"),
        ("map.csv", "hund,dog\nkatze\n", "line 2: expected two columns"),
        ("map.csv", "", "maps no class"),
        ("map.csv", "vögel,bird".encode("cp1252"), "Save it as UTF-8"),
        ("map.json", '["dog"]', "one object"),
        ("map.json", '{"a": ', "not valid JSON"),
        ("other.csv", "", "No such file"),
    ],
)
def test_a_faulty_class_map_is_explained(tmp_path, write_files, name, content, message):
    write_files(tmp_path, {name: content})
    with pytest.raises(PromeaError, match=message):
        read_class_map(tmp_path / name.replace("other", "absent"))
