from pathlib import Path

import pytest
import torch

from promea.errors import PromeaError
from promea.prompts.clip import Clip
from promea.runtime.device import DeviceContext

FP32 = DeviceContext(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("ViT-B-32", "openai", "ViT-B-32-quickgelu"),
        ("ViT-B-32-quickgelu", "missing.safetensors", "missing.safetensors"),
        ("ViT-Z", "openai", "ViT-Z"),
    ],
)
def test_wrong_activation_or_missing_weights_are_rejected(name, weights, message):
    with pytest.raises(PromeaError, match=message):
        _ = Clip(name, weights, FP32).model


def test_model_directory_without_weights_is_rejected(tiny_clip, tmp_path):
    (tmp_path / "open_clip_config.json").write_bytes((Path(tiny_clip) / "open_clip_config.json").read_bytes())
    with pytest.raises(PromeaError, match="cannot load CLIP"):
        _ = Clip(str(tmp_path), "", FP32).model
