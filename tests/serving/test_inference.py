"""The optimized copy gives the results of the model, for any batch and backbone."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import promea
from promea.data.loading.image_decoding import load_resized_image
from promea.errors import PromeaError
from promea.serving import inference as inference_module
from promea.serving.inference import Inference
from tests.support import TINY_SETTINGS

MODES = ["off", "always", "gate", "blend"]


@pytest.fixture(scope="module")
def pixels(shapes):
    return torch.from_numpy(
        np.stack([load_resized_image(path, 32) for path in sorted(shapes.glob("*/*/[01].png"))])
    )


@pytest.mark.parametrize("mode", MODES)
def test_prediction_is_independent_of_the_batch(model, pixels, mode):
    inference = Inference(model.classifier, model.hardware, mode)
    batch = torch.cat([pixels[::6], torch.zeros_like(pixels[:1]), torch.full_like(pixels[:1], 255)])
    unbatched = torch.cat([inference(image[None]) for image in batch])
    torch.testing.assert_close(inference(batch), unbatched, atol=1e-5, rtol=0)
    torch.testing.assert_close(model(batch, mode), unbatched, atol=1e-4, rtol=0)


def test_concurrent_batches_give_the_same_predictions_in_order(tiny_run, shapes, monkeypatch, request):
    monkeypatch.setattr(inference_module, "get_inference_batch_size", lambda device, size: 5)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    model, paths = promea.load(tiny_run, precision="fp32", device="cpu"), sorted(shapes.glob("*/*/*.png"))
    torch.set_num_threads(3)
    sequential, concurrent = (
        list(model.stream((path for path in paths), expected=image_count)) for image_count in (0, len(paths))
    )
    assert [prediction[:2] for prediction in concurrent] == [prediction[:2] for prediction in sequential]
    assert [prediction.confidence for prediction in concurrent] == pytest.approx(
        [prediction.confidence for prediction in sequential], abs=1e-5
    )
    assert torch.get_num_threads() == ThreadPoolExecutor().submit(torch.get_num_threads).result() == 3


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "backbone", ["resnet18", "test_resnet", "test_efficientnet", "test_vit", "test_convnext", "test_nfnet"]
)
def test_optimized_copy_matches_forward_for_each_backbone_family(
    shapes, pixels, tmp_path, backbone, precision
):
    settings = TINY_SETTINGS | {"method": "erm", "backbone": backbone, "steps": 2, "precision": precision}
    model = promea.train(shapes, tmp_path, **settings).requires_grad_(False)
    actual = Inference(model.classifier, model.hardware)(pixels[::4])
    torch.testing.assert_close(actual, model(pixels[::4]), atol=1e-5 if precision == "fp32" else 0.02, rtol=0)
    with pytest.raises(PromeaError, match="no styles"):
        model(pixels, "gate")
