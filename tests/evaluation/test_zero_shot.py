import numpy as np
import pytest
import torch

from promea.config.settings import RuntimeConfig, SourceConfig
from promea.data.loading.image_decoding import load_resized_image
from promea.errors import PromeaError
from promea.evaluation.zero_shot import evaluate_zero_shot
from promea.prompts.clip import Clip
from promea.runtime.device import create_device_context

RUNTIME = RuntimeConfig(device="cpu", precision="fp32")


def test_scores_equal_those_of_open_clip_itself(shapes, tiny_clip):
    clip = Clip(tiny_clip, "", create_device_context(RUNTIME))
    classes = sorted(folder.name for folder in (shapes / "sketch").iterdir())
    paths = sorted((shapes / "sketch").glob("*/*"))
    pixels = torch.from_numpy(np.stack([load_resized_image(path, 32) for path in paths])) / 255
    mean, std = (torch.tensor(clip.model.visual.preprocess_cfg[name]) for name in ("mean", "std"))
    images = clip.model.encode_image(((pixels - mean) / std).permute(0, 3, 1, 2), normalize=True)
    tokens = clip.text_encoder.tokenizer([f"a photo of a {name}" for name in classes])
    answers = (images @ clip.model.encode_text(tokens, normalize=True).T).argmax(1)
    right = [classes[answer] == path.parent.name for answer, path in zip(answers, paths, strict=True)]

    scores = evaluate_zero_shot(shapes, SourceConfig(clip=tiny_clip), RUNTIME)
    assert set(scores) == {folder.name for folder in shapes.iterdir() if folder.is_dir()}
    assert scores["sketch"].images == len(paths)
    for name in classes:
        own = [each for each, path in zip(right, paths, strict=True) if path.parent.name == name]
        assert scores["sketch"].classes[name] == pytest.approx(100 * np.mean(own))


def test_a_moved_copy_is_answered_from_the_cache(shapes, writable_shapes, tiny_clip, monkeypatch):
    settings = SourceConfig(clip=tiny_clip)
    first = evaluate_zero_shot(shapes, settings, RUNTIME, images_per_domain=10)
    assert {each.images for each in first.values()} == {10}
    monkeypatch.delattr(Clip, "model")
    assert evaluate_zero_shot(writable_shapes, settings, RUNTIME, images_per_domain=10) == first


def test_an_unreadable_image_is_in_no_score(writable_shapes, tiny_clip, caplog):
    next((writable_shapes / "sketch").glob("*/*")).write_bytes(b"not an image")
    assert evaluate_zero_shot(writable_shapes, SourceConfig(clip=tiny_clip), RUNTIME)["sketch"].images == 35
    assert "1 images of 'sketch' cannot be read" in caplog.text


def test_numbered_classes_are_refused(writable_shapes, tiny_clip):
    for domain in filter(lambda each: each.is_dir(), writable_shapes.iterdir()):
        for number, folder in enumerate(sorted(domain.iterdir())):
            folder.rename(domain / str(number))
    with pytest.raises(PromeaError, match="mean nothing"):
        evaluate_zero_shot(writable_shapes, SourceConfig(clip=tiny_clip), RUNTIME)
