import copy
import io
import pickle
from dataclasses import replace

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import promea
from promea.errors import PromeaError
from promea.models.normalization import IMAGENET_NORMALIZATION
from promea.models.opponent_colors import OpponentColors
from promea.prompts.amplitude import AmplitudeParameterization
from tests.support import TINY_SETTINGS

COORDINATES = 0.7 * torch.randn(3, 12, generator=torch.Generator().manual_seed(0))
STYLES = promea.StyleSet(("one", "two", "three"), COORDINATES)
STYLE_NAMES = ["sketch", "oil painting", "cartoon"]


def create_noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(1))


def call_with_seed(transform, *inputs):
    torch.manual_seed(0)
    return transform(*inputs)


def find_changed_rows(before, after):
    return (before != after).flatten(1).any(1)


@pytest.mark.parametrize("size", [(32, 32), (17, 40), (45, 23), (1, 2), (227, 300)])
def test_restyle_combines_the_style_amplitude_with_the_image_phase(size, any_device):
    images, basis = create_noise(3, 3, *size), OpponentColors().from_rgb[:, :3].double()
    spectrum = torch.fft.rfft2(torch.einsum("oc,nchw->nohw", basis, images.double() / 255), norm="ortho")
    spectrum = (
        AmplitudeParameterization(*size)(COORDINATES[:1]) * spectrum / (spectrum.abs() ** 2 + 1e-8).sqrt()
    )
    expected = torch.einsum("oc,nohw->nchw", basis, torch.fft.irfft2(spectrum, size, norm="ortho")).clamp(
        0, 1
    )

    restyle = promea.Restyle(promea.StyleSet(("one",), COORDINATES[:1]), p=1, noise=0)
    images = images.to(any_device)
    assert (restyle(images / 255).cpu() - expected).abs().max() < 1e-3
    assert (restyle(images).cpu() - 255 * expected).abs().max() < 0.75


@pytest.mark.parametrize("size", [(24, 24), (15, 40), (40, 15)])
def test_a_style_has_the_same_contrast_at_any_size(size):
    amplitude = AmplitudeParameterization(*size)(torch.zeros(1, 12))[0]
    phase = torch.fft.rfft2(create_noise(3, *size).float()).sgn()
    std = torch.fft.irfft2(amplitude * phase, size, norm="ortho").std((1, 2), correction=0)
    torch.testing.assert_close(std, torch.tensor([0.38, 0.06, 0.08]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(3, 9, 12), (1, 9, 12), (4, 3, 9, 12), (2, 2, 1, 9, 12), (0, 3, 9, 12)])
def test_restyle_preserves_shape_and_dtype_and_does_not_modify_its_input(dtype, shape):
    images = v2.functional.to_dtype(create_noise(*shape), dtype, scale=True)
    before = images.clone()
    result = call_with_seed(promea.Restyle(STYLES, p=1), images)
    assert (result.shape, result.dtype) == (images.shape, dtype) and torch.equal(images, before)
    assert not images.numel() or not torch.equal(result, images)


def test_restyle_treats_all_image_types_equally_and_passes_other_items_through():
    restyle, image = promea.Restyle(STYLES, p=1), create_noise(3, 20, 30)
    expected = call_with_seed(restyle, image)
    pil_image, label = call_with_seed(restyle, v2.functional.to_pil_image(image), 3)
    assert torch.equal(v2.functional.pil_to_tensor(pil_image), expected) and label == 3
    sample = {"label": torch.tensor(1), "image": tv_tensors.Image(image), "mask": tv_tensors.Mask(image)}
    result = call_with_seed(restyle, sample)
    assert type(result["image"]) is tv_tensors.Image and torch.equal(result["image"], expected)
    assert result["label"] is sample["label"] and result["mask"] is sample["mask"]
    frames = call_with_seed(restyle, tv_tensors.Video(image.expand(2, -1, -1, -1)))
    assert torch.equal(frames[0], expected) and torch.equal(frames[1], expected)


def test_restyle_samples_per_image_from_the_torch_generator(monkeypatch):
    monkeypatch.setattr("promea.transforms._PIXELS_PER_CHUNK", {"cpu": 30 * 8 * 8})
    images, labels = create_noise(1, 3, 8, 8).expand(400, -1, -1, -1), torch.arange(400)
    pipeline = v2.Compose([promea.Restyle(STYLES, p=0.25), v2.Identity()])
    result, output_labels = call_with_seed(pipeline, images, labels)
    assert output_labels is labels and 70 < find_changed_rows(images, result).sum() < 130
    assert len(result.unique(dim=0)) == find_changed_rows(images, result).sum() + 1
    assert not torch.equal(pipeline(images), result) and torch.equal(call_with_seed(pipeline, images), result)
    assert torch.equal(promea.Restyle(STYLES, p=0)(images), images)


class Collate:
    def __init__(self):
        self.restyle = pickle.loads(pickle.dumps(promea.Restyle(STYLES, p=1)))

    def __call__(self, items):
        return self.restyle(torch.stack([image for (image,) in items]))


def test_loader_workers_sample_distinct_reproducible_styles():
    collate, images = Collate(), create_noise(1, 3, 16, 16).expand(4, -1, -1, -1)
    collate.restyle(images)
    assert len(pickle.dumps(collate)) < 4000
    loader = DataLoader(TensorDataset(images), 2, num_workers=2, collate_fn=collate, timeout=120)
    first, second = (torch.cat(call_with_seed(list, loader)) for _ in range(2))
    assert torch.equal(first, second) and len(first.unique(dim=0)) == 4


def test_gradients_flow_after_a_call_in_inference_mode():
    model = nn.Sequential(promea.Restyle(STYLES, p=1), promea.Aligned(nn.Flatten(), STYLES, "always"))
    images = create_noise(2, 3, 11, 13) / 255
    with torch.inference_mode():
        model(images)
    model(images.requires_grad_()).square().sum().backward()
    assert images.grad.isfinite().all() and images.grad.any()


def test_styles_loaded_from_a_run_equal_its_styles_file(tiny_run, prepared_settings, tmp_path):
    promea.StyleSet.load(tiny_run).save(tmp_path / "styles")
    sources = tiny_run, prepared_settings["prepared_styles"], tmp_path / "styles"
    style_sets = [promea.Restyle(source).styles for source in sources]
    assert {style_set.words for style_set in style_sets} == {("one", "two", "three")}
    for style_set in style_sets:
        amplitude = AmplitudeParameterization(50, 70)
        torch.testing.assert_close(
            amplitude(style_set.coordinates), amplitude(style_sets[1].coordinates), rtol=1e-3, atol=0
        )


def test_from_words_equals_the_initial_styles_of_training(shapes, tiny_clip, tmp_path, monkeypatch):
    jacobian = torch.randn(12, 24, generator=torch.Generator().manual_seed(0))
    for module in ("style_set", "preparation"):
        monkeypatch.setattr(f"promea.prompts.{module}.estimate_jacobian", lambda *_: jacobian)
    settings = {"clip": tiny_clip, "image_size": 32, "precision": "fp32"}
    promea.prepare_styles(ImageFolder(shapes / "photo"), tmp_path / "styles", styles=STYLE_NAMES, **settings)
    styles = promea.StyleSet.from_words(STYLE_NAMES, shapes / "photo", **settings)
    prepared = promea.StyleSet.load(tmp_path / "styles")
    torch.testing.assert_close(styles.coordinates, prepared.coordinates, atol=1e-3, rtol=0)


def test_from_words_accepts_a_directory_dataset_loader_or_no_images(shapes, tiny_clip):
    def compute_coordinates(images, words=STYLE_NAMES):
        return promea.StyleSet.from_words(words, images, clip=tiny_clip, image_size=32).coordinates

    state = torch.get_rng_state()
    expected = compute_coordinates(shapes / "sketch")
    assert torch.equal(torch.get_rng_state(), state)
    batches = DataLoader(ImageFolder(shapes / "sketch", v2.PILToTensor()), 8)
    for images in (ImageFolder(shapes / "sketch"), batches):
        assert torch.equal(compute_coordinates(images), expected)
    assert not torch.equal(compute_coordinates(None), expected)
    assert compute_coordinates(None, ["sketch"]).norm() == pytest.approx(2.5)


@pytest.mark.parametrize("mode", ["off", "always", "gate", "blend", "selective"])
def test_aligned_equals_the_saved_model_in_each_mode(mode, tiny_run, shapes):
    classifier = promea.load(tiny_run).classifier
    classifier.reference = None  # `Aligned` is not calibrated
    preprocess = v2.Compose([v2.Resize((32, 32)), v2.PILToTensor()])
    images = torch.stack([preprocess(Image.open(path)) for path in sorted(shapes.glob("*/*/0.png"))])
    matrix = classifier.network.encoding
    normalization = -matrix[:, 3] / matrix.diagonal(), 1 / matrix.diagonal()
    inputs = v2.functional.normalize(images / 255, *(values.tolist() for values in normalization))
    aligned = promea.Aligned(classifier.network, tiny_run, mode, normalisation=normalization)
    classifier.config = replace(classifier.config, alignment="selective")
    classifier.calibrate_gate([images.permute(0, 2, 3, 1)])
    aligned.calibrate_gate(inputs)
    assert aligned.threshold == pytest.approx(classifier.aligner.config.threshold, abs=1e-4)
    aligned.threshold = classifier.aligner.config.threshold
    expected = classifier(images.permute(0, 2, 3, 1), mode)
    torch.testing.assert_close(aligned(inputs).softmax(1), expected, atol=1e-3, rtol=0)


def test_gate_aligns_a_tenth_of_the_images_and_is_saved_in_the_state_dict(any_device):
    images = v2.functional.normalize(create_noise(50, 3, 12, 20) / 255, *IMAGENET_NORMALIZATION)
    aligned = promea.Aligned(nn.Conv2d(3, 2, 1), STYLES, "gate", normalisation=IMAGENET_NORMALIZATION).to(
        any_device
    )
    uncalibrated = copy.deepcopy(aligned)
    aligned.calibrate_gate(DataLoader(TensorDataset(images, torch.zeros(50)), 16), images=40)
    images = images[:40].to(any_device)
    assert ((aligned.align(images, gated=True) - images).abs().amax((1, 2, 3)) > 1e-3).sum() == 4

    torch.save(aligned.state_dict(), file := io.BytesIO())
    with pytest.raises(PromeaError, match="calibrate_gate"):
        uncalibrated(images)
    uncalibrated.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(uncalibrated(images), aligned(images))
    assert aligned.bfloat16()(images.bfloat16(), "always").dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_selective_blends_only_the_flattest_tenth(any_device, dtype):
    images = create_noise(20, 3, 21, 12) / 255
    for index, image in enumerate(images):
        image[:, : index + 1] = 0.5
    classifier, images = nn.Sequential(nn.Flatten(), nn.Linear(3 * 21 * 12, 4)), images.to(any_device, dtype)
    calibrated, aligned = (promea.Aligned(classifier, STYLES, "selective").to(images) for _ in range(2))
    calibrated.calibrate_gate(images)
    aligned.load_state_dict(calibrated.state_dict())
    batch_sizes = []
    classifier.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    logits = aligned(images)
    assert batch_sizes == [20, 2]
    assert torch.equal(logits[:18], classifier(images)[:18].float())
    torch.testing.assert_close(logits[18:], aligned(images[18:], "blend"), atol=1e-2, rtol=0)
    assert torch.equal(aligned(images[:5]), classifier(images[:5]).float())


def test_state_dict_with_only_the_gate_threshold_loads():
    aligned = promea.Aligned(nn.Flatten(), STYLES)
    aligned.load_state_dict({"_extra_state": torch.tensor(0.75, dtype=torch.float64)})
    assert (aligned.threshold, aligned.flatness_threshold) == (0.75, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: promea.Restyle(STYLES)(create_noise(3, 8, 8) / 64 - 2), "before Normalize"),
        (lambda: promea.Restyle(STYLES)(create_noise(8, 8, 3)), r"\(\.\.\., C, H, W\)"),
        (lambda: promea.Restyle(STYLES)(create_noise(3, 8, 8).long()), "uint8 or floats"),
        (lambda: promea.Restyle(STYLES)(create_noise(8, 8, 3).numpy()), "not arrays"),
        (lambda: promea.Restyle(STYLES)(Image.new("P", (8, 8))), "convert it"),
        (lambda: promea.Restyle(STYLES, p=2), "probability"),
        (lambda: promea.Restyle("sketch"), "as a list"),
        (lambda: promea.Restyle([]), "words must list style names"),
        (lambda: promea.StyleSet.from_words(["photo"]), "must differ"),
        (lambda: promea.StyleSet.from_words(["a", "b"], []), "no sample images"),
        (lambda: promea.StyleSet.from_words(["a", "b"], source="x"), "unknown setting 'source'"),
        (lambda: promea.Aligned(nn.Flatten(), STYLES, "on"), "unknown mode"),
        (lambda: promea.Aligned(nn.Flatten(), STYLES)(create_noise(1, 3, 8, 8) / 64 - 2), "normalisation="),
        (lambda: promea.Aligned(nn.Flatten(), STYLES)(create_noise(1, 3, 8, 8)), "takes floats"),
        (lambda: promea.Aligned(nn.Flatten(), STYLES, "selective")(torch.ones(1, 3, 8, 8)), "calibrate_gate"),
        (lambda: promea.StyleSet(("one",), COORDINATES), r"shape \(1, 12\), not \(3, 12\)"),
        (lambda: promea.Aligned(nn.Flatten(), STYLES).calibrate_gate([]), "no images"),
    ],
)
def test_invalid_input_raises_a_specific_error(call, message):
    with pytest.raises(PromeaError, match=message):
        call()


def test_run_without_styles_is_rejected(shapes, tmp_path):
    promea.train(shapes, tmp_path, **TINY_SETTINGS | {"method": "erm", "steps": 1})
    with pytest.raises(PromeaError, match="has no styles"):
        promea.Restyle(tmp_path)
