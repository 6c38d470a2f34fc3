import pytest
import torch
from torch.nn import functional

from promea.methods.plus.foreground import segment_foreground
from promea.methods.plus.image_filters import blur_images
from promea.methods.plus.stylizations import STYLIZATIONS, RandomParameters, deform_images, restore_colors

CPU = torch.device("cpu")
parametrize_stylizations = pytest.mark.parametrize("stylize", STYLIZATIONS.values(), ids=STYLIZATIONS)


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def compute_radius(size=96):
    coordinates = torch.linspace(-1, 1, size)
    return torch.hypot(coordinates[:, None], coordinates)


def draw_disk(count=1):
    """Return a dark red disk on a pale blue background."""
    colors = torch.tensor([[0.5, 0.1, 0.1], [0.7, 0.8, 0.9]])[..., None, None]
    return torch.where(compute_radius() < 0.6, *colors).repeat(count, 1, 1, 1)


def draw_open_ring():
    image = ((compute_radius() - 0.6).abs() > 0.02).float()
    image[47:50, :48] = 1
    return image.repeat(1, 3, 1, 1)


def test_blur_equals_a_gaussian_convolution_with_per_image_sigma():
    images, sigmas = torch.rand(2, 3, 40, 40), torch.tensor([1.0, 2.0])
    blurred = blur_images(images, sigmas[:, None, None, None])
    for image, sigma, result in zip(images, sigmas, blurred, strict=True):
        taps = (-0.5 * (torch.arange(-10, 11) / sigma) ** 2).softmax(0)
        expected = functional.conv2d(image[:, None], torch.outer(taps, taps)[None, None])[:, 0]
        torch.testing.assert_close(result[:, 10:-10, 10:-10], expected, atol=1e-5, rtol=0)


def test_open_outline_is_detected_as_a_line_drawing_and_filled():
    foreground = segment_foreground(torch.cat([draw_open_ring(), draw_disk(), torch.rand(1, 3, 96, 96)]))
    assert foreground.is_line_drawing.flatten().tolist() == [True, False, False]
    assert (foreground.mask[:2, 0, compute_radius() < 0.5] > 0.9).all()
    assert (foreground.mask[:2, 0, compute_radius() > 0.7] < 0.1).all()


@pytest.mark.parametrize("name", ["strokes", "outlines"])
def test_lines_are_drawn_only_at_edges(name):
    darkness = 1 - STYLIZATIONS[name](draw_disk(8), RandomParameters.sample(8, 0, CPU))[:, 0]
    assert (darkness[:, (compute_radius() - 0.6).abs() > 0.12] == 0).all()
    assert (darkness.sum((1, 2)) > 60).all()


@parametrize_stylizations
@pytest.mark.parametrize("size", [16, 33, 100])
def test_output_is_finite_and_has_the_input_shape(stylize, size):
    blank = torch.tensor([0, 0.5, 1])[:, None, None, None].expand(-1, 3, size, size)
    gray = torch.rand(1, 1, size, size).expand(-1, 3, -1, -1)
    images = torch.cat([blank, gray, torch.rand(2, 3, size, size)])
    random = RandomParameters.sample(6, 0.5, CPU)
    stylized = deform_images(stylize(images, random), random, 0.02)
    assert stylized.shape == images.shape
    assert stylized.isfinite().all()


@parametrize_stylizations
def test_output_depends_only_on_its_image_and_random_parameters(stylize):
    images = torch.cat([draw_disk(), draw_open_ring(), torch.rand(1, 3, 96, 96)])
    random = RandomParameters.sample(3, 0.5, CPU)
    state = torch.get_rng_state()
    single_output = stylize(images[1:2], RandomParameters(*(tensor[1:2] for tensor in random)))
    assert (stylize(images, random)[1:2] - single_output).abs().mean() < 1e-4
    assert torch.equal(state, torch.get_rng_state())


@parametrize_stylizations
def test_restore_colors_recovers_the_mean_color_of_each_region(stylize):
    images = draw_disk(4)
    stylized = stylize(images, RandomParameters.sample(4, 0.5, CPU)).clamp(0, 1)
    restored = restore_colors(images, stylized).clamp(0, 1)
    for region in (compute_radius() < 0.4, compute_radius() > 0.8):
        assert (restored - images)[..., region].mean(2).abs().max() < 0.05


def test_inked_draws_an_outline_and_removes_the_background():
    stylized = STYLIZATIONS["inked"](draw_disk(8), RandomParameters.sample(8, 1, CPU))
    assert (stylized[..., compute_radius() > 0.8] > 0.99).all()
    outline = stylized.amax(1)[:, (compute_radius() - 0.6).abs() < 0.1]
    assert ((outline < 0.6).sum(1) > 100).all()
