import json
import os
import shutil

import pytest

from promea.cli.data_report import print_report
from promea.data.check import check_data


@pytest.fixture
def data_path(tmp_path, write_files, create_image):
    names = [
        f"{domain}/{label}/{index}.png"
        for domain in ("photo", "sketch")
        for label in ("[red]", "dog")
        for index in "123"
    ]
    write_files(tmp_path, [*names, "sketch/Owl/1.png", "art/dog/1.png", "art/Dog/1.png", "photo/.DS_Store"])
    for seed, name in enumerate(names):
        create_image(seed).save(tmp_path / name)
    (tmp_path / "photo/cat").mkdir()
    for original, copy in [("dog/1", "photo/dog/3"), ("dog/2", "photo/[red]/2"), ("dog/2", "sketch/dog/2")]:
        shutil.copyfile(tmp_path / f"photo/{original}.png", tmp_path / f"{copy}.png")
    lists = {
        "photo_train.txt": [name for name in names[:6] if "3" not in name],
        "photo_val.txt": names[2:6:3],
    }
    return write_files(tmp_path, {name: "\n".join(lines) for name, lines in lists.items()})


def test_report_lists_errors_splits_duplicates_and_unused_paths(data_path):
    report = check_data(data_path)
    art, photo, sketch = report.domains.values()
    assert "'Dog', 'dog' have the same name" in art.error
    assert (photo.images, photo.classes, photo.missing_classes) == (6, {"[red]": 3, "dog": 3}, ["Owl"])
    assert (photo.splits, photo.split_origin) == ({"train": 4, "val": 2, "test": 0, "unassigned": 0}, "lists")
    assert photo.validation_twins == [f"{data_path}/photo/dog/3.png"]
    assert len(photo.duplicates) == 2
    assert photo.conflicting_duplicates == [
        [f"{data_path}/photo/[red]/2.png", f"{data_path}/photo/dog/2.png"]
    ]
    assert (photo.shared_with_other_domains, sketch.shared_with_other_domains) == (2, 1)
    assert (sketch.splits["train"], sketch.splits["val"], sketch.split_origin) == (5, 2, "seeded")
    assert (photo.bad_files, list(sketch.bad_files)) == ({}, [f"{data_path}/sketch/Owl/1.png"])
    assert (report.empty_folders, report.ignored_files) == (
        [f"{data_path}/photo/cat"],
        [f"{data_path}/photo/.DS_Store"],
    )
    assert not report.ok


def test_printed_report_preserves_markup_and_non_unicode_names(data_path, capsys):
    (data_path / "sketch/dog" / os.fsdecode(b"caf\xe9.jpg")).write_bytes(b"")
    report = check_data(data_path)
    print_report(report, as_json=True)
    assert json.loads(capsys.readouterr().out) == report.to_dict()
    print_report(report, as_json=False)
    text = capsys.readouterr().out
    assert ["[red]", "3", "3"] in [line.split() for line in text.splitlines()]
    assert "caf\\udce9.jpg: the file is empty" in text


def test_single_class_domain_is_ok_but_not_a_source(data_path):
    shutil.rmtree(data_path / "photo/dog")
    report = check_data(data_path / "photo")
    assert report.ok
    assert "only the class '[red]'" in report.domains["photo"].not_a_source


def test_json_keys_are_stable(data_path):
    report = check_data(data_path).to_dict()
    assert (
        " ".join(report) == "ok path domains empty_folders broken_links ignored_files warnings label_issues"
    )
    assert " ".join(report["domains"]["photo"]) == (
        "error images classes missing_classes splits split_origin lists not_a_source duplicates "
        "conflicting_duplicates validation_twins test_twins shared_with_other_domains bad_files warnings"
    )
