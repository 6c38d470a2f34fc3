"""Most tests use 224 px images, for which the published corruptions define their lengths."""

import io

import numpy as np
import pytest
import torch
from matplotlib.colors import hsv_to_rgb, rgb_to_hsv
from PIL import Image
from scipy import ndimage, stats

from promea.methods.comparison.common import corruptions, spatial
from promea.methods.comparison.common.corruptions import SEVERITY_CONSTANTS, Corruptions, RandomInputs


@pytest.fixture(scope="module")
def image():
    random = np.random.default_rng(0)
    coarse = ndimage.gaussian_filter(random.normal(size=(224, 224, 3)), (6, 6, 0))
    pixels = (128 + 1200 * coarse + 10 * random.normal(size=(224, 224, 1))).clip(0, 255).round()
    return pixels / 255


def to_batch(image):
    return torch.from_numpy(image).float().permute(2, 0, 1)[None].contiguous()


def corrupt_image(name, image, severity, uniform=0.5):
    corruption, images = getattr(corruptions, name), to_batch(image)
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    constants = torch.tensor(SEVERITY_CONSTANTS[corruption]).float()[:, severity - 1].view(-1, 1, 1, 1, 1)
    random = RandomInputs(noise, torch.full((1, 1, 1, 1), uniform))
    return corruption(images, random, *constants)[0].permute(1, 2, 0).numpy()


def adjust_hsv(image, channel, factor, offset):
    hsv = rgb_to_hsv(image)
    hsv[..., channel] = (hsv[..., channel] * factor + offset).clip(0, 1)
    return hsv_to_rgb(hsv)


def transform_spectrum(image, transform):
    spectrum = np.fft.fft2(image, axes=(0, 1))
    amplitude, phase = transform(np.abs(spectrum), np.angle(spectrum))
    return np.fft.ifft2(amplitude * np.exp(1j * phase), axes=(0, 1)).real


def to_uint8(image):
    return (255 * image).astype(np.int64).astype(np.uint8)


def compute_motion_blur(image):
    weights = stats.norm.pdf(range(31), scale=8)
    return ndimage.correlate1d(image, np.r_[np.zeros(30), weights / weights.sum()], 1, mode="nearest")


def compute_defocus_blur(image):
    disk = np.hypot(*np.mgrid[-6:7, -6:7]) <= 6
    return ndimage.correlate(image, (disk / disk.sum())[..., None], mode="nearest")


def compute_zoom_blur(image):
    scales = 1 / np.arange(1, 1.21, 0.02)
    layers = [
        ndimage.affine_transform(image, [s, s, 1], [111.5 * (1 - s)] * 2 + [0], order=1) for s in scales
    ]
    return np.mean(layers, 0)


def compute_pixelation(image):
    small = Image.fromarray(to_uint8(image + 1e-6)).resize((89, 89), Image.Resampling.BOX)
    return np.array(small.resize((224, 224), Image.Resampling.NEAREST)) / 255


def compute_high_pass(image):
    frequencies = np.fft.fftfreq(224, 1 / 224).round()
    passband = (np.hypot(frequencies, frequencies[:, None]) >= 6)[..., None]
    return np.abs(transform_spectrum(image, lambda amplitude, phase: (amplitude * passband, phase)))


REFERENCES_AT_SEVERITY_THREE = {
    "apply_gaussian_blur": (lambda x: ndimage.gaussian_filter(x, (3, 3, 0), mode="nearest"), 1e-4),
    "apply_defocus_blur": (compute_defocus_blur, 1e-3),
    "apply_motion_blur": (compute_motion_blur, 1e-5),
    "apply_zoom_blur": (compute_zoom_blur, 1e-2),
    "pixelate_images": (compute_pixelation, 3e-3),
    "reduce_contrast": (lambda x: 0.2 * x + 0.8 * x.mean((0, 1)), 1e-6),
    "increase_brightness": (lambda x: adjust_hsv(x, 2, 1, 0.3), 1e-6),
    "adjust_saturation": (lambda x: adjust_hsv(x, 1, 2, 0), 1e-6),
    "apply_high_pass": (compute_high_pass, 1e-5),
    "apply_constant_amplitude": (
        lambda x: to_uint8(transform_spectrum(x, lambda a, p: (0.85, p))) / 255,
        1e-3,
    ),
    "apply_phase_scaling": (lambda x: to_uint8(transform_spectrum(x, lambda a, p: (a, 0.7 * p))) / 255, 5e-3),
}


@pytest.mark.parametrize("name", REFERENCES_AT_SEVERITY_THREE)
def test_corruption_matches_reference(image, name):
    compute_reference, tolerance = REFERENCES_AT_SEVERITY_THREE[name]
    assert np.abs(corrupt_image(name, image, 3) - compute_reference(image)).mean() < tolerance


def test_saturating_gray_shifts_hue_to_red():
    gray = np.full((16, 16, 3), 0.5)
    np.testing.assert_allclose(
        corrupt_image("adjust_saturation", gray, 5), adjust_hsv(gray, 1, 20, 0.2), atol=1e-6
    )


def test_jpeg_artifacts_match_pillow(image):
    file = io.BytesIO()
    Image.fromarray(to_uint8(image + 1e-6)).save(file, "JPEG", quality=10)
    expected = to_batch(np.array(Image.open(file)) / 255)
    actual = Corruptions().jpeg(to_batch(image), torch.tensor([3])).clamp(0, 1)
    assert (actual - expected).abs().mean() < 0.15 * (to_batch(image) - expected).abs().mean()


@pytest.mark.parametrize("intensity", [0, 0.03, 0.5])
def test_noise_corruptions_follow_their_distributions(intensity):
    flat = np.full((224, 224, 3), intensity)
    assert corrupt_image("add_gaussian_noise", flat, 3).std() == pytest.approx(0.18, rel=0.02)
    assert corrupt_image("add_speckle_noise", flat, 3).std() == pytest.approx(0.35 * intensity, rel=0.02)
    assert (corrupt_image("add_impulse_noise", flat, 3) == 1).mean() == pytest.approx(0.045, rel=0.05)
    counts = (12 * corrupt_image("add_shot_noise", flat, 3)).round().astype(int).ravel()
    probabilities = np.bincount(counts, minlength=13)[:13] / len(counts)
    np.testing.assert_allclose(probabilities, stats.poisson.pmf(range(13), 12 * intensity), atol=0.015)


def test_elastic_displacement_matches_std_of_blurred_uniform_noise():
    ramp = np.broadcast_to(np.arange(224.0)[:, None], (224, 224, 3)).copy()
    field = ndimage.gaussian_filter(np.random.default_rng(0).uniform(-1.12, 1.12, (500, 500)), 2.24)
    assert (corrupt_image("apply_elastic_transform", ramp, 5) - ramp).std() == pytest.approx(
        30 * field.std(), rel=0.06
    )


@pytest.mark.parametrize("name", ["add_fog", "add_frost", "add_snow", "add_spatter", "apply_glass_blur"])
def test_field_corruptions_reduce_correlation_with_severity(image, name):
    mild, severe = (
        np.corrcoef(corrupt_image(name, image, severity).clip(0, 1).ravel(), image.ravel())[0, 1]
        for severity in (1, 5)
    )
    assert 0.2 < severe < mild < 0.999


def test_blur_sigma_scales_with_image_size():
    images = torch.rand(1, 1, 112, 112, generator=torch.Generator().manual_seed(0))
    expected = ndimage.gaussian_filter(images[0, 0].numpy(), 2, mode="nearest")
    np.testing.assert_allclose(
        spatial.apply_gaussian_blur(images, torch.full((1, 1, 1, 1), 4.0), 6)[0, 0], expected, atol=1e-4
    )


@pytest.mark.parametrize("batch_size", [2, 30])
def test_outputs_keep_image_order_and_corruptions_are_uniformly_distributed(batch_size):
    torch.manual_seed(0)
    module = Corruptions()
    module.corruptions = [lambda images, *arguments, index=index: images + index / 100 for index in range(21)]
    module.jpeg.forward = lambda images, severity: images + 0.21
    images = (torch.arange(batch_size) / 1e4).view(-1, 1, 1, 1).expand(-1, 3, 1, 1)
    outputs = [module(images, module.sample_parameters(batch_size, 1)) for _ in range(600 // batch_size)]
    offsets = 100 * torch.cat([output - images for output in outputs])
    torch.testing.assert_close(offsets, offsets.round(), atol=1e-4, rtol=0)
    assert stats.chisquare(offsets[:, 0, 0, 0].round().long().bincount(minlength=22)).pvalue > 1e-3


@pytest.mark.parametrize(("image_size", "intensity"), [(16, 0.0), (17, 1.0), (37, 0.5)])
def test_blank_images_of_any_size_stay_in_range(image_size, intensity):
    torch.manual_seed(0)
    module, images = Corruptions(), torch.full((110, 3, image_size, image_size), intensity)
    random = module.sample_parameters(110, image_size) | {"severity": torch.arange(5).expand(22, 5)}
    result = module(images, random)
    assert result.shape == images.shape
    assert ((result >= 0) & (result <= 1)).all()
