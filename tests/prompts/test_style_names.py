import pytest
import torch

from promea.errors import PromeaError
from promea.prompts import style_names
from promea.prompts.clip import Clip
from promea.runtime.device import DeviceContext
from promea.runtime.pretrained import load_with_cache


@pytest.mark.parametrize(
    ("domain_name", "expected"),
    [
        ("photo", "photo"),
        ("art_painting", "painting"),
        ("Sketches-v2", "sketch"),
        ("Clip Art", "clip art"),
        ("Clipart", "clipart"),
        ("amazon", "photo"),
        ("train", "photo"),
        ("car parts", "photo"),
    ],
)
def test_source_style_is_photo_unless_the_domain_name_is_a_style(domain_name, expected):
    assert style_names.infer_source_style_name(domain_name) == expected


@pytest.mark.models
def test_generated_style_names_are_distinct_and_cached(monkeypatch):
    clip = Clip("ViT-B-32-quickgelu", "openai", DeviceContext(torch.device("cpu"), torch.float32))
    names = style_names.generate_style_names("photo", 8, "google-bert/bert-base-uncased", clip)
    assert len(set(names)) == 8
    assert {"sketch", "silhouette"} <= set(names)
    assert not {"photo", "photograph", "picture", "image"} & set(names)

    monkeypatch.delattr(style_names, "rank_substitutes")
    assert style_names.generate_style_names("photo", 8, "google-bert/bert-base-uncased", clip) == names


def test_cached_model_is_loaded_without_network_access():
    calls = []
    result = load_with_cache(lambda local_files_only: calls.append(local_files_only) or "file", "it", "--x")
    assert result == "file"
    assert calls == [True]


def test_download_error_names_the_option_for_a_local_model():
    def fail_download(local_files_only):
        raise ConnectionError("no route")

    with pytest.raises(PromeaError, match=r"(?s)the backbone: no route.*--weights"):
        load_with_cache(fail_download, "the backbone", "--weights")
