import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from promea.data.layouts.detection import Domain, Sample, read_data
from promea.data.train_validation_split import (
    MAX_CLASSES,
    UNREADABLE_DIGEST,
    compute_file_digests,
    split_source,
)
from promea.errors import PromeaError


def split(labels, digests=None, given=None, seed=0):
    given = given or [None] * len(labels)
    samples = [Sample(f"{n}.jpg", str(label), given[n]) for n, label in enumerate(labels)]
    domain = Domain("photo", samples, sorted({sample.label for sample in samples}))
    digests = range(1, len(labels) + 1) if digests is None else digests
    return tuple(part.tolist() for part in split_source(domain, np.array(digests, np.uint64), seed))


@given(st.lists(st.integers(2, 200), min_size=2, max_size=5), st.integers(0, 2**40))
def test_a_tenth_of_each_class_validates(sizes, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    train, validation = split(labels, seed=seed)
    assert sorted(train + validation) == list(range(len(labels)))
    assert np.bincount(labels[validation]).tolist() == [max(1, round(size / 10)) for size in sizes]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 30)), min_size=2), st.integers(0, 99))
def test_identical_files_stay_on_one_side_and_every_class_trains(files, seed):
    labels, digests = np.array([(0, 100), (0, 101), *files]).T
    assume(len(set(labels)) > 1)
    train, validation = split(labels, digests, seed=seed)
    assert sorted(train + validation) == list(range(len(labels)))
    assert not set(digests[train]) & set(digests[validation])
    assert set(labels[train]) == set(labels)


def test_the_seed_alone_decides():
    labels = [0] * 950 + [1] * 50
    assert split(labels, seed=1) == split(labels, seed=1) != split(labels, seed=2)
    assert split(labels, seed=1) == split(["z" if label == 0 else "a" for label in labels], seed=1)


def test_five_images_a_class_and_a_class_of_one():
    train, validation = split("aaaaabbbbbc")
    assert (len(train), len(validation)) == (9, 2)
    assert 10 in train


def test_a_set_that_holds_every_image_twice_still_validates():
    assert len(split("aaaabbbb", [1, 1, 2, 2, 3, 3, 4, 4])[1]) == 4


def test_a_given_split_is_kept_but_for_twins(caplog):
    given = ["train", "train", "val", "val", "test", None]
    assert split("ababab", [1, 2, 1, 3, 4, 5], given) == ([0, 1], [3])
    assert "1 images of 'photo' are in no split" in caplog.text


def test_test_images_are_in_neither_part():
    train, validation = split("aabbab", given=["train"] * 4 + ["test"] * 2)
    assert (sorted(train + validation), len(validation)) == ([0, 1, 2, 3], 2)


def test_unreadable_files_are_not_twins():
    assert split("abab", [UNREADABLE_DIGEST, 1, UNREADABLE_DIGEST, 2], ["train"] * 2 + ["val"] * 2) == (
        [0, 1],
        [2, 3],
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["aaa"], "only the class 'a'"),
        (["ab"], "validation split of domain 'photo' is empty"),
        (["aba", [1, 2, 1], ["train", "train", "val"]], "copy of a training image"),
        (["ab", None, ["val", "test"]], "training split of domain 'photo' is empty"),
        (["aab", None, ["train", "val", "val"]], "has no image of 'b'"),
        ([range(MAX_CLASSES + 1)], "25,001 classes, and the limit is 25,000"),
    ],
)
def test_what_cannot_train_is_refused_by_name(arguments, message):
    with pytest.raises(PromeaError, match=message):
        split(*arguments)


@pytest.mark.parametrize(("images", "empty"), [("train", "val/cat/.keep"), ("", "val.txt")])
def test_an_empty_validation_folder_or_list_is_refused(tmp_path, write_files, images, empty):
    write_files(tmp_path / images, ["cat/1.jpg", "cat/2.jpg", "dog/1.jpg"])
    domain = read_data(write_files(tmp_path, {empty: ""})).get_source_domain(None)
    with pytest.raises(PromeaError, match=r"empty split: .*/val"):
        split_source(domain, np.arange(1, 4, dtype=np.uint64), 0)


def test_digests_follow_the_bytes(tmp_path, write_files):
    write_files(tmp_path, {"a": "abc", "b": "abc", "c": bytes(200_000), "d": bytes(199_999) + b"\1"})
    a, b, c, d, absent, folder = compute_file_digests([str(tmp_path / name) for name in "abcde."]).tolist()
    assert a == b == 0xBA7816BF8F01CFEA  # SHA-256's published value for "abc"
    assert c != d
    assert absent == folder == UNREADABLE_DIGEST
