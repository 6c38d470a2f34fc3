import io
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promea.data.layouts.detection import read_data
from promea.errors import PromeaError

TRAIN = ["Real World/Alarm Clock/1.jpg", "Real World/TV/1.jpg", "Real World/TV/my 2.jpg"]
VAL = ["Real World/Alarm Clock/3.jpg", "Real World/TV/3.jpg"]
EXPECTED = dict.fromkeys(TRAIN, "train") | dict.fromkeys(VAL, "val")


def lines(names, form="{path} {number}\n", first=0):
    return "".join(form.format(path=name, number=first + ("TV" not in name)) for name in names)


def splits_of(root):
    domain = read_data(root).get_domain("real_world")
    assert all(sample.label == Path(sample.path).parent.name for sample in domain.samples)
    return {Path(sample.path).read_text(): sample.split for sample in domain.samples}


@pytest.mark.parametrize(
    ("images", "train", "val", "whole"),
    [
        ("images", "splits/real_world_train_kfold.txt", "splits/real_world_crossval_kfold.txt", "test_kfold"),
        ("", "image_list/Real_World_train.txt", "image_list/Real_World_val.txt", "all"),
        (
            "Raw images/kfold",
            "Train val splits/Real World_train.txt",
            "Train val splits/Real World_val.txt",
            "test",
        ),
        ("", "train.txt", "val.txt", "test"),
        ("", "Real World/train.txt", "Real World/val.txt", "all"),
    ],
)
def test_where_lists_are_kept(tmp_path, write_files, images, train, val, whole):
    write_files(tmp_path / images, [*TRAIN, *VAL, "Art/TV/3.jpg"])
    everything = Path(train).with_name(f"real_world_{whole}.txt")
    write_files(
        tmp_path, {train: lines([*TRAIN, "Art/TV/3.jpg"]), val: lines(VAL), everything: lines(TRAIN + VAL)}
    )
    assert splits_of(tmp_path) == EXPECTED


@settings(max_examples=30)
@given(
    st.sampled_from(["", "\ufeff", "path label\n\n"]),
    st.sampled_from(
        ["{path} {number}", "{path}\t{number} ", "{path},{number}", '"{path}";{number}', "{path}"]
    ),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["", "./", "/home/someone/kfold/", "C:/data/"]),
    st.sampled_from(
        [str, str.lower, lambda name: name.replace("/", "\\"), lambda name: name.replace("m C", "m_C")]
    ),
    st.integers(0, 1),
)
def test_any_spelling_of_a_list_gives_the_clean_result(
    tmp_path_factory, write_files, start, form, end, prefix, spell, first
):
    root = write_files(tmp_path_factory.mktemp("data"), TRAIN + VAL)
    for split, names in {"train": TRAIN, "val": VAL}.items():
        text = start + lines([spell(prefix + name) for name in names], form + end, first)
        write_files(root, {f"lists/Real_World_{split}.txt": text})
    assert splits_of(root) == EXPECTED


def test_official_lists_win_over_another_machines(tmp_path, write_files, caplog):
    write_files(tmp_path, TRAIN + VAL)
    for split, (official, other) in {"train": (TRAIN, VAL), "val": (VAL, TRAIN)}.items():
        write_files(tmp_path, {f"splits/real_world_{split}.txt": lines(official)})
        write_files(tmp_path, {f"jigen/real_world_{split}.txt": lines(f"/home/x/{name}" for name in other)})
    assert splits_of(tmp_path) == EXPECTED
    assert f"those in {tmp_path}/splits are used" in caplog.text
    shutil.rmtree(tmp_path / "splits")
    assert splits_of(tmp_path) == dict.fromkeys(TRAIN, "val") | dict.fromkeys(VAL, "train")
    assert "no official split" in caplog.text


def test_faults_of_a_list_are_reported(tmp_path, write_files, caplog):
    train = lines([*TRAIN, "Real World/TV/gone.jpg"])
    val = lines([*VAL, TRAIN[0]], "{path} 4\n")
    write_files(
        write_files(tmp_path, TRAIN + VAL), {"real_world_train.txt": train, "real_world_val.txt": val}
    )
    assert splits_of(tmp_path) == EXPECTED
    for message in ("missing: 'Real World/TV/gone.jpg'", "also listed for training", "gives the label 4"):
        assert message in caplog.text


def test_a_test_list_sets_aside_only_what_training_lacks(tmp_path, write_files):
    lists = {"real_world_train.txt": lines(TRAIN), "real_world_test.txt": lines([TRAIN[0], *VAL])}
    assert splits_of(write_files(write_files(tmp_path, TRAIN + VAL), lists)) == EXPECTED | dict.fromkeys(
        VAL, "test"
    )


@pytest.mark.parametrize(
    "text",
    [
        "path,label,split\na/1.jpg,NA,train\na/2 b.jpg,007,val\n",
        "\ufeffPath;Label;Split\r\na\\2 b.jpg;007;Validation\r\n;;\r\n./a/1.jpg;NA;TRAIN\r\n",
        'Labels\n\n,split,note,class,file_name\n0,train,"a\nb",NA,a/1.jpg\n1,val,,"007",a/2 b.jpg',
        "sep=\t\npath \t label\tsplit\t\na/1.jpg \t NA\ttrain\t\na/2 b.jpg\t007\tval\na/1.jpg\tNA\ttest\t\n",
        "path,label,split\n{folder}/a/1.jpg,NA,train\n{folder}/a/2 b.jpg,007,val\n{folder}/a/3.jpg,,test\n",
    ],
)
def test_csv_forms(tmp_path, write_files, text):
    write_files(tmp_path, ["a/1.jpg"])
    domain = read_data(
        write_files(tmp_path, {"pets.csv": text.format(folder=tmp_path)}) / "pets.csv"
    ).get_source_domain(None)
    assert domain.name == "pets"
    assert domain.samples == [(f"{tmp_path}/a/1.jpg", "NA", "train"), (f"{tmp_path}/a/2 b.jpg", "007", "val")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("3.jpg,,sketch,", "line 5: the label is empty"),
        ("3.jpg,dog,sketch,tarin", "line 5: the split 'tarin'"),
        ("2.jpg,cat,sketch,", "line 5: 2.jpg is labelled both 'dog' and 'cat'"),
        ("3.jpg,dog,sketch,train,blurred", "line 5: there are more cells"),
        ("3.jpg,Dog,sketch,", "'Dog', 'dog' have the same name"),
    ],
)
def test_a_faulty_row_stops_only_its_domain(tmp_path, write_files, row, message):
    text = f"path,label,domain,split\n0.jpg,cat,Real World\n1.jpg,dog,real_world,\n2.jpg,dog,sketch,\n{row}\n"
    data = read_data(write_files(tmp_path, {"all.csv": text, "0.jpg": "0", "2.jpg": "2"}) / "all.csv")
    assert data.get_domain("RealWorld").classes == ["cat", "dog"]
    with pytest.raises(PromeaError, match=message):
        data.get_domain("sketch")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "1.jpg,dog\n", "no header that names the columns"),
        ("a.csv", "path,label\n", "names no images"),
        ("a.csv", 'path,label,note\n1.jpg,dog,"open\n2.jpg,cat,\n', "line 2: a quote is left open"),
        ("a.csv", "path,label\n1.jpg,dog".encode("utf-16"), "Save it as UTF-8"),
        ("a.zip", "PK", "Unpack an archive"),
    ],
)
def test_an_unreadable_table_is_explained(tmp_path, write_files, name, content, message):
    with pytest.raises(PromeaError, match=message):
        read_data(write_files(tmp_path, {name: content}) / name)


def write_parquet(path, rows):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    features = {"label": {"names": ["dog", "a/b"], "_type": "ClassLabel"}, "image": {"_type": "Image"}}
    records = [{"image": {"bytes": data, "path": "same.jpg"}, "domain": d, "label": n} for data, d, n in rows]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(pyarrow.Table.from_pylist(records, metadata=metadata), path)


def test_hugging_face_parquet(tmp_path, write_files, create_image):
    file = io.BytesIO()
    create_image(0).save(file, "PNG")
    rows = [(file.getvalue(), "photo", 1), (b"2", "sketch", 0), (b"3", "photo", 0)]
    write_files(tmp_path, ["README.md", "assets/preview.png"])
    write_parquet(tmp_path / "data/train-00000-of-00001.parquet", rows)
    before = sorted(tmp_path.rglob("*"))

    data = read_data(tmp_path)
    assert data.domain_names == ["photo", "sketch"]
    found = [
        (Path(path).read_bytes(), label, split) for path, label, split in data.get_domain("photo").samples
    ]
    assert found == [(file.getvalue(), "a/b", None), (b"3", "dog", None)]
    assert sorted(tmp_path.rglob("*")) == before

    first = Path(data.get_domain("photo").samples[0].path)
    unpacked = first.stat().st_mtime_ns
    assert Path(read_data(tmp_path).get_domain("photo").samples[0].path).stat().st_mtime_ns == unpacked

    write_parquet(tmp_path / "data/validation-00000-of-00001.parquet", [(b"4", "photo", 0)])
    assert Counter(s.split for s in read_data(tmp_path).get_domain("photo").samples) == {"train": 2, "val": 1}


def test_a_damaged_parquet_file_is_named(tmp_path, write_files):
    pytest.importorskip("pyarrow")
    with pytest.raises(PromeaError, match=r"Cannot read .*train\.parquet"):
        read_data(write_files(tmp_path, ["train.parquet"]))
