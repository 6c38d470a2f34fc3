import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promea.data.layouts.detection import find_images, read_data
from promea.errors import PromeaError

JUNK = [
    ".DS_Store",
    "Thumbs.db",
    "README.md",
    "._0.jpg",
    ".ipynb_checkpoints/0-checkpoint.jpg",
    "__MACOSX/dog/0.jpg",
    "@eaDir/0.jpg/thumb.jpg",
]


def tree(pattern, domains=("photo", "sketch"), classes=("cat", "dog"), splits=("",), count=3):
    names = (
        f"{pattern.format(domain=domain, label=label, split=split)}/{split}{number}.jpg"
        for domain in domains
        for split in splits
        for label in classes
        for number in range(count)
    )
    return list(names)


def counts(domain):
    return Counter((sample.label, sample.split) for sample in domain.samples)


def described(domain):
    return [(Path(sample.path).read_text(), sample.label, sample.split) for sample in domain.samples]


@pytest.mark.parametrize(
    "pattern",
    [
        "{domain}/{label}",
        "PACS/{domain}/{label}",
        "images/{domain}/{label}",
        "Raw images/kfold/{domain}/{label}",
        "{domain}/images/{label}",
        "{domain}/{domain}/{label}",
        "{domain}/{label}/images",
        "{domain}/{label}/{label}",
        "{domain}/full/{label}",
    ],
)
def test_domains_of_classes(tmp_path, write_files, pattern):
    data = read_data(write_files(tmp_path, tree(pattern)))
    assert data.domain_names == ["photo", "sketch"]
    assert counts(data.get_source_domain("Sketch")) == {("cat", None): 3, ("dog", None): 3}
    assert all("sketch" in sample.path for sample in data.get_domain("sketch").samples)


@pytest.mark.parametrize(
    "pattern", ["{domain}/{split}/{label}", "{split}/{domain}/{label}", "{domain}/{label}/{split}"]
)
def test_split_folders(tmp_path, write_files, pattern):
    data = read_data(write_files(tmp_path, tree(pattern, ["art", "real_world"], splits=["train", "val"])))
    assert data.domain_names == ["art", "real_world"]
    expected = {(label, split): 3 for label in ("cat", "dog") for split in ("train", "val")}
    assert counts(data.get_domain("Real World")) == expected


@pytest.mark.parametrize("splits", [[""], ["train", "valid", "test"]])
def test_a_folder_of_classes_is_one_domain_named_after_it(tmp_path, write_files, monkeypatch, splits):
    monkeypatch.chdir(write_files(tmp_path / "pets", tree("./{split}/{label}", ["pets"], splits=splits)))
    domain = read_data(".").get_source_domain(None)
    assert (domain.name, domain.classes, len(domain.samples)) == ("pets", ["cat", "dog"], 6 * len(splits))


def test_vlcs_numbers_are_named_and_full_is_not_counted_twice(tmp_path, write_files):
    files = tree(
        "{domain}/{split}/{label}", ["CALTECH", "SUN"], "01234", ["train", "crossval", "test", "full"], 1
    )
    domain = read_data(write_files(tmp_path, files)).get_domain("caltech")
    assert domain.classes == ["bird", "car", "chair", "dog", "person"]
    assert Counter(sample.split for sample in domain.samples) == {"train": 5, "val": 5, "test": 5}
    assert {sample.label for sample in domain.samples if "/3/" in sample.path} == {"dog"}


def test_other_numbered_classes_are_named_only_by_a_map(tmp_path, write_files):
    write_files(tmp_path, tree("{domain}/{label}", ["sun"], "01"))
    assert read_data(tmp_path).get_source_domain(None).classes == ["0", "1"]
    assert read_data(tmp_path, {"0": "dusk", "1": "dawn"}).get_source_domain(None).classes == ["dawn", "dusk"]


def test_a_class_may_be_called_train(tmp_path, write_files):
    files = [*tree("{label}", ["x"], ["car", "test", "train"]), "car/train/1.jpg"]
    domain = read_data(write_files(tmp_path, files)).get_source_domain(None)
    assert counts(domain) == {("car", None): 4, ("test", None): 3, ("train", None): 3}


def test_unlabelled_test_images_are_left_out_aloud(tmp_path, write_files, caplog):
    files = [*tree("train/{label}", ["x"]), "test/1.jpg", "val/1.jpg"]
    assert counts(read_data(write_files(tmp_path, files)).get_source_domain(None)) == {
        ("cat", "train"): 3,
        ("dog", "train"): 3,
    }
    assert f"{tmp_path}/test are in no class folder" in caplog.text


def test_subfolders_of_a_class_belong_to_it(tmp_path, write_files):
    files = [*tree("{label}", ["x"]), "bird/crow/1.jpg", "bird/owl/1.jpg"]
    assert counts(read_data(write_files(tmp_path, files)).get_source_domain(None))["bird", None] == 2


def test_a_tree_that_reads_two_ways_is_not_guessed(tmp_path, write_files):
    data = read_data(write_files(tmp_path, ["cat/1.jpg", "dog/husky/1.jpg", "dog/pug/1.jpg"]))
    with pytest.raises(PromeaError, match="'dog' look like domains but 'cat' like classes"):
        data.get_source_domain(None)


def test_junk_and_empty_folders_are_no_classes(tmp_path, write_files):
    write_files(tmp_path, tree("{domain}/{label}"))
    for folder in ("", "photo", "photo/dog"):
        write_files(tmp_path / folder, JUNK)
        (tmp_path / folder / "empty").mkdir()
    data = read_data(tmp_path)
    assert data.domain_names == ["photo", "sketch"]
    assert counts(data.get_domain("photo")) == {("cat", None): 3, ("dog", None): 3}


def test_images_are_found_whatever_their_suffix(tmp_path, write_files, create_image):
    names = ["a.JPG", "b.jpeg", "c.webp", "d.HEIC"]
    write_files(tmp_path / "dog", [*names, "notes"])
    create_image(0).save(tmp_path / "dog" / "download", "PNG")
    create_image(0).save(tmp_path / "dog" / "e.jpg_large", "JPEG")
    found = [Path(sample.path).name for sample in read_data(tmp_path).get_source_domain(None).samples]
    assert found == [*names, "download", "e.jpg_large"]


def test_links_are_followed_and_loops_are_not(tmp_path, write_files):
    write_files(tmp_path, ["elsewhere/1.jpg", "data/cat/1.jpg"])
    (tmp_path / "data/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cat/2.jpg").symlink_to(tmp_path / "elsewhere/1.jpg")
    (tmp_path / "data/cat/3.jpg").symlink_to("3.jpg")
    (tmp_path / "data/cat/up").symlink_to(tmp_path)
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    domain = read_data(tmp_path / "data").get_source_domain(None)
    assert counts(domain) == {("cat", None): 3, ("dog", None): 1}
    assert list(find_images([tmp_path / "data"])) == [sample.path for sample in domain.samples]


def test_labels_match_by_name_when_a_target_lacks_a_class(tmp_path, write_files):
    domain = read_data(write_files(tmp_path, ["alarm clock/1.jpg", "zebra/1.jpg"])).get_source_domain(None)
    assert domain.get_class_indices(["Alarm_Clock", "Dog", "Zebra"]).tolist() == [0, 2]
    with pytest.raises(PromeaError, match=r"the model lacks: 'zebra'.*--class-map"):
        domain.get_class_indices(["Alarm_Clock", "Dog"])


def test_colliding_classes_need_a_map(tmp_path, write_files):
    write_files(tmp_path, ["A/1.jpg", "a/1.jpg", "b/1.jpg"])
    for class_map in (None, {"A": "A", "a": "a"}):
        with pytest.raises(PromeaError, match="'A', 'a' have the same name"):
            read_data(tmp_path, class_map).get_source_domain(None)
    assert read_data(tmp_path, {"A": "capital a"}).get_source_domain(None).classes == ["a", "b", "capital a"]
    assert counts(read_data(tmp_path, {"A": "a"}).get_source_domain(None))["a", None] == 2


def test_split_folders_may_spell_a_class_differently(tmp_path, write_files):
    domain = read_data(
        write_files(tmp_path, ["train/Alarm_Clock/1.jpg", "val/alarm clock/1.jpg"])
    ).get_source_domain(None)
    assert domain.classes == ["Alarm_Clock"]


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        (tree("{domain}/{label}"), None, "'photo', 'sketch'. Choose one with --source"),
        (tree("{domain}/{label}"), "foto", "no domain 'foto'. It has 'photo', 'sketch'"),
        (tree("{domain}/{label}", ["Real World", "real_world"]), "RealWorld", "name the same domain"),
        (["1.jpg", "labels.csv"], None, "1 images, but no class folders.*labels.csv has the columns"),
        (["README.md"], None, "has no images"),
        ([], None, "does not exist"),
    ],
)
def test_mistakes_are_explained(tmp_path, write_files, files, source, message):
    with pytest.raises(PromeaError, match=message):
        read_data(write_files(tmp_path / "data", files)).get_source_domain(source)


def test_a_folder_that_cannot_be_listed_stops_only_its_domain(tmp_path, write_files, monkeypatch):
    write_files(tmp_path, tree("{domain}/{label}"))
    scandir = os.scandir

    def guarded(path):
        if path.endswith("sketch/dog"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", guarded)
        data = read_data(tmp_path)
        assert str(tmp_path / "sketch/dog") in find_images([tmp_path])
    assert len(data.get_domain("photo").samples) == 6
    with pytest.raises(PromeaError, match="sketch/dog: Permission denied"):
        data.get_domain("sketch")


def test_find_images_keeps_given_files_and_refuses_missing_ones_at_once(tmp_path, write_files):
    write_files(tmp_path, ["b/2.jpg", "b/deep/1.png", "notes.txt", *(f"b/{name}" for name in JUNK)])
    found = find_images([tmp_path / "notes.txt", f"{tmp_path}/b/"])
    assert list(found) == [str(tmp_path / name) for name in ("notes.txt", "b/2.jpg", "b/deep/1.png")]
    with pytest.raises(PromeaError, match="absent"):
        find_images([tmp_path / "b", tmp_path / "absent"])


def test_reading_a_layout_needs_no_torch():
    code = (
        "import sys, promea.data.check, promea.data.train_validation_split; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0


class_sizes = st.dictionaries(
    st.sampled_from(["dog", "Alarm Clock", "007", "NA", "猫", "C++", "train", "St. Bernard"]),
    st.integers(1, 4),
    min_size=2,
)
faults = st.sets(
    st.sampled_from(
        [
            *JUNK,
            "stray.jpg",
            "figures/plot.png",
            "more figures/plot.png",
            "sketch/stray.jpg",
            "sketch/Dog/1.jpg",
            "sketch/dog/deep/er/1.jpg",
            "sketch/photo/dog/1.jpg",
            "sketch/train.txt",
            "sketch_train.txt",
        ]
    )
)


@settings(max_examples=40)
@given(class_sizes, st.sampled_from(["", "images", "a b/kfold"]), st.booleans(), faults, st.randoms())
def test_a_domain_depends_on_nothing_around_it(
    tmp_path_factory, write_files, sizes, wrapper, listed, faults, random
):
    expected = sorted(
        (f"photo/{label}/{n}.jpg", label, ("val" if n else "train") if listed else None)
        for label, size in sizes.items()
        for n in range(size)
    )
    source = [name for name, _, _ in expected]
    lists = {
        f"splits/photo_{split}.txt": "".join(f"{name} 1\n" for name, _, own in expected if own == split)
        for split in (["train", "val"] if listed else [])
    }
    alone, crowded = (write_files(tmp_path_factory.mktemp("data"), lists) for _ in range(2))
    write_files(alone / wrapper, source)
    others = [*source, *sorted(faults), *tree("{domain}/{label}", ["art", "sketch"], count=1)]
    random.shuffle(others)
    write_files(crowded / wrapper, others)

    assert described(read_data(alone).get_source_domain(None)) == expected
    assert described(read_data(crowded).get_source_domain("photo")) == expected
    for target in ("art", "sketch"):
        shutil.rmtree(crowded / wrapper / target)
    assert described(read_data(crowded).get_source_domain("photo")) == expected
