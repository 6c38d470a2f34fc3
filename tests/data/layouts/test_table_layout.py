"""Directories and tables as competitions, annotation tools and Hugging Face hand them out."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promea.config.settings import TableConfig
from promea.data.check import check_data
from promea.data.layouts.detection import read_data
from promea.errors import PromeaError


@pytest.fixture
def root(tmp_path):
    return tmp_path / "pets"


def read_samples(path, class_map=None, **table):
    """Return {domain: {file content: (label, split)}}. Each test file holds its own name."""
    data = read_data(path, class_map, TableConfig(**table))
    return {
        name: {Path(file).read_text(): (label, split) for file, label, split in data.get_domain(name).samples}
        for name in data.domain_names
    }


def write_parquet(path, records):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.Table.from_pylist(records), path)


@pytest.mark.parametrize(
    ("pattern", "splits"),
    [
        ("{domain}/{split}-00000-of-00001.parquet", ["train"]),
        ("{domain}/{split}/0000.parquet", ["train", "test"]),
        ("data/{split}/{domain}/part-0.parquet", ["train", "test"]),
        ("domain={domain}/3f2a9c1b7d6e4f08a1b2c3d4e5f60718-0.parquet", ["train"]),
        ("domain={domain}/split={split}/part-00000.snappy.parquet", ["train", "test"]),
        ("data/{domain}-{split}-00000-of-00001.parquet", ["train", "test"]),
        ("{domain}.parquet", ["train"]),
    ],
)
def test_parquet_paths_give_domains_and_splits(root, pattern, splits):
    expected = {}
    for domain in ("photo", "real_world"):
        expected[domain] = {domain + split: ("cat", split if splits[1:] else None) for split in splits}
        for split in splits:
            record = {"image": {"bytes": (domain + split).encode(), "path": None}, "label": "cat"}
            write_parquet(root / pattern.format(domain=domain, split=split), [record])
    assert read_samples(root) == expected


@pytest.mark.parametrize(
    "pattern",
    ["train-0000{}-of-00002-9a8b7c6d", "part-{}", "pets_000{}", "{}f2a9c1b7d6e4f08a1b2c3d4e5f60718-0"],
)
def test_parquet_shards_are_one_domain(root, pattern):
    for index in (0, 1):
        write_parquet(
            root / f"data/{pattern.format(index)}.parquet", [{"image": b"%d" % index, "label": "cat"}]
        )
    assert read_samples(root) == {"pets": {"0": ("cat", None), "1": ("cat", None)}}


@pytest.mark.parametrize("prefix", ["{root}/", "", "/another/machine/"])
def test_parquet_images_may_be_paths(root, write_files, prefix):
    write_files(root, ["files/a.jpg"])
    image = {"bytes": None, "path": prefix.format(root=root) + "files/a.jpg"}
    write_parquet(root / "pets.parquet", [{"image": image, "label": "cat"}])
    assert read_samples(root / "pets.parquet") == {"pets": {"files/a.jpg": ("cat", None)}}


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl", "parquet"])
def test_table_settings_apply_to_every_format(root, tmp_path, write_files, suffix):
    record = {"code": "a", "species": "oak", "label": "unused"}
    texts = {
        "csv": "code,species,label\na,oak,unused",
        "json": json.dumps([record]),
        "jsonl": json.dumps(record),
    }
    table = root / f"trees.{suffix}"
    write_parquet(table, [record]) if suffix == "parquet" else write_files(root, {table.name: texts[suffix]})
    write_files(tmp_path, ["elsewhere/a.jpg"])
    with pytest.raises(PromeaError, match=r"columns 'code', 'species', 'label'.*--path-column"):
        read_samples(table)
    with pytest.raises(PromeaError, match="'kind' of --label-column is missing"):
        read_samples(table, path_column="code", label_column="kind")
    with pytest.raises(PromeaError, match=r"None of the 1 images.*--image-root"):
        read_samples(table, path_column="code")
    samples = read_samples(
        table, path_column="code", label_column="species", image_root=tmp_path / "elsewhere"
    )
    assert samples == {"trees": {"elsewhere/a.jpg": ("oak", None)}}


@pytest.mark.parametrize(
    "text",
    [
        "path,label,is_valid\n1.jpg,cat,False\n2.jpg,dog,TRUE\n",
        "path,label,Usage\n1.jpg,cat,Training\n2.jpg,dog,Validation\n",
        "photo;label;is_val\n1.jpg;cat;0\n2.jpg;dog;1\n",
        "filename, cat, dog, is_valid\n1.jpg, 1, 0, 0\n2.jpg, 0, 1, 1\n",
    ],
)
def test_columns_are_inferred(root, write_files, text):
    write_files(write_files(root, ["1.jpg", "2.jpg"]), {"labels.csv": text})
    expected = {"pets": {"1.jpg": ("cat", "train"), "2.jpg": ("dog", "val")}}
    assert read_samples(root) == read_samples(root / "labels.csv") == expected


@settings(max_examples=30)
@given(
    st.sampled_from(["train_images", "train", "images/train", "Train Set"]),
    st.sampled_from(["{}.jpg", "{}", "./{}.jpg"]),
    st.sampled_from(["", "train.csv"]),
)
def test_a_competition_is_labelled_by_its_training_table(
    tmp_path_factory, write_files, directory, cell, table
):
    root = tmp_path_factory.mktemp("data") / "pets"
    test_directory = directory.replace("rain", "est")
    write_files(root, [f"{each}/{number}.jpg" for each in (directory, test_directory) for number in (1, 2)])
    rows = f"image_id,label\n{cell.format(1)},cat\n{cell.format(2)},dog\n"
    write_files(root, {"train.csv": rows, "sample_submission.csv": rows, "test.csv": "image_id\n1.jpg\n"})
    expected = {f"{directory}/1.jpg": ("cat", None), f"{directory}/2.jpg": ("dog", None)}
    assert read_samples(root / table) == {"pets": expected}


def test_an_image_is_not_guessed(root, write_files):
    write_files(write_files(root, ["large/1.jpg", "small/1.jpg"]), {"a.csv": "path,label\n1.jpg,cat\n"})
    with pytest.raises(PromeaError, match=r"line 2: 1.jpg could be .*large.*small.*--image-root"):
        read_samples(root / "a.csv")
    write_files(root, {"a.csv": "path,label,domain\n1.jpg,cat,medium\n1.jpg,cat,large\n1.jpg,cat,small\n"})
    data = read_data(root / "a.csv")
    assert data.get_domain("small").samples[0].path == str(root / "small/1.jpg")
    with pytest.raises(PromeaError, match="None of the 1 images"):
        data.get_domain("medium")


def test_each_directorys_table_gives_its_domain_and_split(root, write_files):
    expected = {"photo": {}, "sketch": {}}
    for directory, split in {"photo/train": "train", "photo/test": "test", "sketch": None}.items():
        files = {f"{directory}/1.jpg": ("cat", split), f"{directory}/2.jpg": ("dog", split)}
        write_files(
            write_files(root, list(files)),
            {f"{directory}/metadata.csv": "file_name,label\n1.jpg,cat\n2.jpg,dog"},
        )
        expected[directory.partition("/")[0]] |= files
    assert read_samples(root) == expected
    data = read_data(root / "photo/test/metadata.csv")
    assert data.domain_names == [data.get_source_domain("metadata").name] == ["photo"]


def test_a_label_studio_task_list_is_read(root, write_files):
    def create_task(choices):
        result = {"type": "choices", "from_name": "choice", "value": {"choices": choices}}
        return {"data": {"image": "/data/upload/1/a.jpg"}, "annotations": [{"result": [result]}]}

    write_files(write_files(root, ["upload/1/a.jpg"]), {"export.json": json.dumps([create_task(["cat"])])})
    assert read_samples(root / "export.json") == {"pets": {"upload/1/a.jpg": ("cat", None)}}
    write_files(root, {"export.json": json.dumps([create_task(["cat", "dog"])])})
    with pytest.raises(PromeaError, match="record 1: it has the labels 'cat', 'dog'"):
        read_samples(root / "export.json")


@pytest.mark.parametrize(
    ("header", "labels", "expected"),
    [
        ("label", "x y x y", {"x", "y"}),
        ("label", "0 0 1 1", {"left", "right"}),
        ("label", "w x y z", {"left", "right"}),
        ("label", "left right left right", {"left", "right"}),
        ("label,confidence", "x y x y", {"left", "right"}),
    ],
)
def test_a_table_overrides_only_directories_that_mix_its_labels(
    root, write_files, caplog, header, labels, expected
):
    files = ["left/1.jpg", "left/2.jpg", "right/3.jpg", "right/4.jpg"]
    rows = "".join(f"{file},{label}\n" for file, label in zip(files, labels.split(), strict=True))
    write_files(write_files(root, files), {"labels.csv": f"path,{header}\n{rows}"})
    assert set(read_data(root).get_source_domain(None).classes) == expected
    assert ("gives other labels" in caplog.text) == (labels == "w x y z")


def test_shard_directories_are_no_classes_beside_a_table(root, write_files):
    write_files(
        write_files(root, ["images_part_1/a.jpg", "images_part_2/b.jpg"]),
        {"meta.csv": "image_id,dx\na,x\nb,y\n"},
    )
    with pytest.raises(PromeaError, match=r"'image_id', 'dx'.*--label-column"):
        read_data(root)
    assert read_data(root, None, TableConfig(label_column="dx")).get_source_domain(None).classes == ["x", "y"]


def test_a_faulty_one_hot_row_is_named(root, write_files):
    write_files(root, {"a.csv": "file,cat,dog\n1.jpg,1,0\n2.jpg,0,1.0\n3.jpg,n/a,0\n4.jpg,1,0\n"})
    with pytest.raises(PromeaError, match="line 4: the label is empty"):
        read_samples(root / "a.csv")


def test_unicode_normalization_does_not_split_a_class(root, write_files):
    write_files(root, {"1.jpg": "1", "a.csv": "path,label\n1.jpg,caf\u00e9\n2.jpg,cafe\u0301\n"})
    assert len(read_data(root / "a.csv").get_source_domain(None).classes) == 1


def test_combined_labels_are_named(root, write_files, caplog):
    labels = ["scab", "rust", "scab rust", "hot scab", "rust|mildew"]
    rows = "".join(f"{index}.jpg,{label}\n" for index, label in enumerate(labels))
    read_data(
        write_files(write_files(root, ["0.jpg"]), {"a.csv": f"path,label\n{rows}"}) / "a.csv"
    ).get_source_domain(None)
    assert "The labels 'rust|mildew', 'scab rust' are made of other labels" in caplog.text


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("seg_{split}/seg_{split}", ["pets"]),
        ("{split}2017", ["pets"]),
        ("{domain}/{split}_images", ["photo", "sketch"]),
        ("{domain}/seg_{split}", ["photo", "sketch"]),
        ("{domain}-{split}", ["photo", "sketch"]),
    ],
)
def test_split_names_may_have_affixes(root, write_files, pattern, names):
    for domain in names:
        for split in ("train", "test"):
            write_files(root / pattern.format(domain=domain, split=split), ["cat/1.jpg", "dog/1.jpg"])
    data = read_data(root)
    assert data.domain_names == names
    assert Counter(sample.split for sample in data.get_domain(names[0]).samples) == {"train": 2, "test": 2}


def test_a_domain_named_by_an_affix_does_not_depend_on_the_others(root, write_files):
    write_files(root, [f"photo_{split}/{label}/1.jpg" for split in ("train", "test") for label in "ab"])
    alone = read_data(root).get_source_domain("photo").samples
    write_files(root, ["sketch/a/1.jpg", "sketch/b/1.jpg"])
    assert (
        read_data(root).get_source_domain("photo").samples
        == read_data(root).get_source_domain("photo_train").samples
        == alone
    )


def test_split_directories_without_a_table_are_no_classes(root, write_files):
    with pytest.raises(PromeaError, match="2 images, but no class folders"):
        read_data(write_files(root, ["train_images/1.jpg", "test_images/1.jpg"]))


@pytest.mark.parametrize(
    ("pattern", "extra_files", "warning"),
    [
        ("{}/images/1.jpg", ["cat/masks/1.jpg", "dog/masks/1.jpg"], "hold masks.*cat/masks"),
        ("{}/1.jpg", ["cat/1_mask.png", "dog/1.NEF"], r"camera raw.*1_mask\.png.*1\.NEF"),
        ("{}/1.jpg", ["no_label/1.jpg"], "no_label are left out"),
        ("{}/1.jpg", ["images/1.jpg"], "images are left out"),
        ("{}/1.jpg", ["fox/.keep"], "have no image.*fox"),
    ],
)
def test_what_is_no_class_is_left_out_and_named(root, write_files, caplog, pattern, extra_files, warning):
    expected = {pattern.format(label): (label, None) for label in ("cat", "dog")}
    assert read_samples(write_files(root, [*expected, *extra_files])) == {"pets": expected}
    assert re.search(warning, caplog.text)


def test_names_that_only_look_structural_stay_classes(root, write_files):
    labels = ["blood_test", "label", "mask", "no_label", "no_mask", "toy_train"]
    assert (
        read_data(write_files(root, [f"{label}/1.jpg" for label in labels])).get_source_domain(None).classes
        == labels
    )


def test_a_class_map_keeps_a_structural_name(root, write_files):
    write_files(root, ["images/1.jpg", "text/1.jpg"])
    assert read_data(root, {"images": "images"}).get_source_domain(None).classes == ["images", "text"]


def test_a_broken_link_is_named_and_fails_the_check(root, create_image):
    (root / "cat").mkdir(parents=True)
    create_image(0).save(root / "cat/1.jpg")
    (root / "horse").symlink_to("../unmounted")
    report = check_data(root)
    assert (report.broken_links, report.ignored_files) == ([str(root / "horse")], [])
    assert "broken" in report.warnings[0] and not report.ok


def test_shards_are_named(root, write_files):
    with pytest.raises(PromeaError, match=r"'train-0\.tar'.*WebDataset"):
        read_data(write_files(root, ["train-0.tar"]))


def test_a_class_map_must_match_a_class_of_some_domain(root, write_files, caplog):
    write_files(root, ["photo/cat/1.jpg", "photo/dog/1.jpg", "sketch/Hund/1.jpg", "sketch/cat/1.jpg"])
    assert read_data(root, {"hund": "dog", "kat": "cat"}).get_source_domain("photo").classes == ["cat", "dog"]
    assert "'kat' match no class" in caplog.text
    with pytest.raises(PromeaError, match=r"renames nothing.*'chien'.*'Hund', 'cat', 'dog'"):
        read_data(root, {"chien": "dog"})
