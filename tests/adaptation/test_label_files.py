import pytest

from promea.adaptation.label_files import read_labels, resolve_frequencies
from promea.errors import PromeaError

CLASSES = ("good", "hair crack")


@pytest.fixture
def read(tmp_path):
    images = tmp_path / "images"
    (images / "line").mkdir(parents=True)
    for name in ("a.png", "line/b.png", "c.png"):
        (images / name).touch()

    def read_text(text):
        (tmp_path / "labels.csv").write_bytes(text.format(images=images).encode())
        labels = read_labels(tmp_path / "labels.csv", [str(images)], CLASSES)
        return {path.removeprefix(f"{images}/"): label for path, label in labels.items()}

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        "path,label\n{images}/a.png,good\n{images}/line/b.png,hair crack\n{images}/c.png,\n",
        "\ufeffPath;Label\r\na.png;Good \r\nline\\b.png;hair_crack\r\nc.png\r\n;\r\n",
        'label\tfile\tnote\ngood\timages/a.png\t"x, y"\nHAIR-CRACK\t"line/b.png"\nunlabeled\tc.png',
    ],
)
def test_saved_variants_give_the_same_labels(read, text):
    assert read(text) == {"a.png": "good", "line/b.png": "hair crack"}


def test_new_class_keeps_its_first_spelling(read):
    assert set(read("path,label\na.png,Dent\nc.png,dent\n").values()) == {"Dent"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.png,\n", "has no label"),
        ("missing.png,good\n", "line 2: the image 'missing.png' does not exist"),
        ("a.png,good\nimages/a.png,hair crack\n", "line 3.*both 'good' and 'hair crack'"),
        ("a.png,good\nc.png,hair crak\n", "if it means 'hair crack'"),
        ("a.png,0\nc.png,1\n", "expected at least one of 'good'"),
        ("a.png,good,hair crack\n", "more cells than the header"),
    ],
)
def test_ambiguous_labels_raise(read, rows, message):
    with pytest.raises(PromeaError, match=message):
        read(f"path,label\n{rows}")


def test_path_that_names_two_images_raises(read, tmp_path):
    (tmp_path / "a.png").touch()
    with pytest.raises(PromeaError, match="Use absolute paths"):
        read("path,label\na.png,good\n")


def test_frequencies_are_normalized():
    assert resolve_frequencies({"Hair_crack": 10, "good": 30}, CLASSES) == [0.75, 0.25]
    assert resolve_frequencies("equal", CLASSES) == [0.5, 0.5]


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), "many", 0])
def test_invalid_frequency_raises(value):
    with pytest.raises(PromeaError, match="must be numbers"):
        resolve_frequencies({"good": value, "hair crack": 0}, CLASSES)


@pytest.mark.parametrize("frequencies", ["source", {"good": 1}, {"good": 1, "hair crack": 1, "dent": 1}])
def test_frequencies_must_name_every_class(frequencies):
    with pytest.raises(PromeaError, match="expected"):
        resolve_frequencies(frequencies, CLASSES)
