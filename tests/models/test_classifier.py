import copy
import dataclasses

import numpy as np
import pytest
import torch

import promea
from promea.data.loading.image_decoding import load_resized_image
from promea.errors import PromeaError
from promea.models.classifier import compute_flat_pixel_fraction
from promea.ops.augment import encode
from promea.serving.inference import Inference

MODES = ["off", "always", "gate", "blend"]


@pytest.fixture(scope="module")
def pixels(shapes):
    return torch.from_numpy(
        np.stack([load_resized_image(path, 32) for path in sorted(shapes.glob("*/*/[01].png"))])
    )


@pytest.fixture(scope="module")
def model(tiny_run):
    return promea.load(tiny_run, precision="fp32", device="cpu").requires_grad_(False)


def compute_similarity(model, pixels):
    return model.classifier.aligner(encode(pixels, model.classifier.colors.from_rgb)).similarity


@pytest.fixture
def uncalibrated(tiny_run):
    model = promea.load(tiny_run, precision="fp32", device="cpu").requires_grad_(False)
    model.classifier.reference = None
    return model


@pytest.mark.parametrize("mode", MODES)
def test_calibration_changes_the_confidence_and_no_label(model, uncalibrated, pixels, mode):
    actual, raw = model(pixels, mode), uncalibrated(pixels, mode)
    assert torch.equal(actual.argmax(1), raw.argmax(1))
    assert not torch.allclose(actual, raw, atol=1e-2)
    torch.testing.assert_close(actual.sum(1), torch.ones(len(pixels)))


def test_gate_and_blend_combine_the_off_and_always_modes(uncalibrated, pixels):
    model = uncalibrated
    off, always, gate, blend = (model(pixels, mode) for mode in MODES)
    passes_gate = compute_similarity(model, pixels) >= model.classifier.aligner.config.threshold
    assert 0 < passes_gate.sum() < len(passes_gate)
    assert not torch.allclose(off, always, atol=1e-2)
    torch.testing.assert_close(gate, torch.where(passes_gate[:, None], off, always), atol=1e-5, rtol=0)
    torch.testing.assert_close(blend, (off + always) / 2)


def test_flat_pixel_fraction_counts_pixels_within_tolerance_of_their_neighbors():
    image = torch.full((11, 11, 3), 100, dtype=torch.uint8)
    low_contrast, striped = image.clone(), image.clone()
    low_contrast[::2] += 3
    striped[5, :, 2] -= 4
    assert compute_flat_pixel_fraction(torch.stack([image, low_contrast, striped])).tolist() == pytest.approx(
        [1, 1, 0.8]
    )


def test_selective_mode_blends_images_above_the_flatness_threshold(model, pixels):
    with pytest.raises(PromeaError, match="calibrated"):
        model(pixels, "selective")
    classifier = copy.deepcopy(model.classifier)
    classifier.config = dataclasses.replace(classifier.config, alignment="selective")
    off, blend = model(pixels, "off"), model(pixels, "blend")
    torch.testing.assert_close(classifier(pixels), off)
    classifier.calibrate_gate(pixels.split(7))
    flat_mask = compute_flat_pixel_fraction(pixels) > compute_flat_pixel_fraction(pixels).quantile(0.9)
    assert 0 < flat_mask.sum() < len(pixels)
    expected = torch.where(flat_mask[:, None], blend, off)
    inference = Inference(classifier, model.hardware)
    unbatched = torch.cat([inference(image[None]) for image in pixels])
    for actual in (
        inference(pixels),
        unbatched,
        classifier.predict_modes(pixels, ("off", "selective"))[0][1],
    ):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_calibrated_gate_aligns_a_tenth_of_the_source_images(model, shapes):
    photos = torch.from_numpy(
        np.stack([load_resized_image(path, 32) for path in shapes.glob("photo/*/*.png")])
    )
    gate_mask = compute_similarity(model, photos) < model.classifier.aligner.config.threshold
    assert 3 <= gate_mask.sum() <= 3 + 6  # a tenth of the 30 trained on, and any of the 6 held out


def test_predict_modes_equals_forward_in_selective_mode(model, pixels):
    classifier = copy.deepcopy(model.classifier)
    classifier.config = dataclasses.replace(classifier.config, alignment="selective")
    classifier.calibrate_gate([pixels])
    (actual,), gate_mask = classifier.predict_modes(pixels, ("selective",))
    assert torch.equal(actual, classifier(pixels))
    assert torch.equal(gate_mask, classifier.predict_modes(pixels, ("gate",))[1])
