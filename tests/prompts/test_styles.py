import json

import pytest
import safetensors.torch
import torch

from promea.errors import PromeaError
from promea.prompts.styles import Styles, load_styles, project_to_amplitude
from tests.support import ROOT


def test_projection_removes_the_class_component():
    torch.manual_seed(0)
    # Styles and classes in separate dimensions, each of unit norm, so that a class adds a constant.
    styles, classes = (torch.nn.functional.normalize(torch.randn(n, 8), dim=1) for n in (5, 3))
    embeddings = torch.cat([styles.expand(3, -1, -1), classes[:, None].expand(-1, 5, -1)], dim=2)
    coordinates = project_to_amplitude(embeddings, torch.randn(12, 16))
    torch.testing.assert_close(coordinates, coordinates[:1].expand(3, -1, -1))
    torch.testing.assert_close(coordinates.norm(dim=2), torch.full((3, 5), 2.5))


def test_single_style_projects_to_zero_with_finite_gradients():
    embeddings = torch.randn(1, 16, requires_grad=True)
    coordinates = project_to_amplitude(embeddings, torch.randn(12, 16))
    coordinates.sum().backward()
    assert not coordinates.any()
    assert embeddings.grad.isfinite().all()


def test_prepared_styles_match_classes_by_name(tmp_path):
    path, vectors = tmp_path / "styles.safetensors", torch.randn(3, 2, 12)
    Styles(["a", "b"], vectors[0], vectors).save(path, ["Alarm_Clock", "cat", "dog"], "image")
    assert torch.equal(load_styles(path, ["dog", "alarm clock"], "image").class_codes, vectors[[2, 0]])
    with pytest.raises(PromeaError, match="'horse'"):
        load_styles(path, ["dog", "horse"], "image")
    with pytest.raises(PromeaError, match="'feature'"):
        load_styles(path, ["dog"], "feature")
    path.write_bytes(b"nothing")
    with pytest.raises(PromeaError, match=r"styles\.safetensors"):
        load_styles(path, ["dog"], "image")


def test_rewriting_a_released_styles_file_gives_the_same_bytes(tmp_path):
    """A run's identity covers the hash of this file."""
    path, classes = ROOT / "tests/released/a8a36a0/styles/cartoon.safetensors", ["heart", "star", "tree"]
    load_styles(path, classes, "image").save(tmp_path / "styles", classes, "image")
    assert (tmp_path / "styles").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format": 2}, "upgrade promea"),
        ({"extra": 1}, "is corrupt.*extra"),
        ({"words": "sketch"}, "is corrupt.*words"),
    ],
)
def test_invalid_metadata_is_rejected(tmp_path, overrides, message):
    metadata = {"format": 1, "reading": "image", "words": ["sketch"], "classes": []} | overrides
    tensors = {"style_codes": torch.zeros(1, 12), "class_codes": torch.zeros(0, 1, 12)}
    safetensors.torch.save_file(tensors, tmp_path / "styles", {"promea_styles": json.dumps(metadata)})
    with pytest.raises(PromeaError, match=message):
        load_styles(tmp_path / "styles", [], "image")
