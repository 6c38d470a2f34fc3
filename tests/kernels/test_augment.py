"""`augment`, `encode` and `recolour` on every backend, against float64 torch and torchvision."""

import pytest
import torch
from torch.nn import functional

from promea.ops.augment import augment, backends, encode, recolour
from tests.kernels.harness import assert_close_to_reference, run_with_injected_fault

IDENTITY = torch.eye(3, 4)

parametrize_size = pytest.mark.parametrize("size", [(16, 48), (7, 13), (3, 301), (5, 1), (1, 1)], ids=str)
parametrize_output_format = pytest.mark.parametrize(
    ("dtype", "channels_last"),
    [(torch.float32, False), (torch.float32, True), (torch.bfloat16, True)],
    ids=str,
)


def make_random_images(*shape):
    return torch.randint(256, (*shape, 3), dtype=torch.uint8)


def to_unit_range(images):
    return images.permute(0, 3, 1, 2).double() / 255


def apply_color_matrix(matrix, x):
    matrix = matrix.double().expand(len(x), 3, 4)
    return torch.einsum("nij,njhw->nihw", matrix[..., :3], x) + matrix[..., 3, None, None]


def run_operator(device, operator, *tensors, dtype=torch.float32, channels_last=False):
    result = operator(*(tensor.to(device) for tensor in tensors), dtype=dtype, channels_last=channels_last)
    assert result.dtype == dtype
    assert result.is_contiguous(
        memory_format=torch.channels_last if channels_last else torch.contiguous_format
    )
    return result


def check_augment(device, size, dtype=torch.float32, channels_last=True):
    images, normalization = make_random_images(3, *size), torch.randn(3, 4)
    # These warps rotate, shear and sample far outside the image.
    warp, color = torch.eye(2, 3) + 0.4 * torch.randn(3, 2, 3), IDENTITY + 0.2 * torch.randn(3, 3, 4)
    grid = functional.affine_grid(warp.double(), [3, 3, *size], align_corners=False)
    warped = functional.grid_sample(to_unit_range(images), grid, padding_mode="border", align_corners=False)
    actual = run_operator(
        device, augment, images, warp, color, normalization, dtype=dtype, channels_last=channels_last
    )
    assert_close_to_reference(
        actual,
        apply_color_matrix(normalization, apply_color_matrix(color, warped).clamp(0, 1)),
        max(1e-4, torch.finfo(dtype).eps),
    )


def check_encode(device, size, dtype, channels_last):
    images, normalization = make_random_images(3, *size), torch.randn(3, 4)
    actual = run_operator(device, encode, images, normalization, dtype=dtype, channels_last=channels_last)
    assert_close_to_reference(
        actual, apply_color_matrix(normalization, to_unit_range(images)), max(1e-6, torch.finfo(dtype).eps)
    )


def check_recolour(device, size, dtype=torch.float32, channels_last=False, view=None):
    x = torch.rand(3, 3, *size).to(device)
    x = (VIEWS[view](x) if view else x).detach().requires_grad_()
    x_float64 = x.detach().cpu().double().requires_grad_()
    color, normalization = 1.5 * IDENTITY + 0.3 * torch.randn(3, 4), torch.randn(3, 4)
    actual = run_operator(device, recolour, x, color, normalization, dtype=dtype, channels_last=channels_last)
    expected = apply_color_matrix(normalization, apply_color_matrix(color, x_float64).clamp(0, 1))
    assert_close_to_reference(actual, expected, max(1e-6, torch.finfo(dtype).eps))
    # The gradient of a sum has zero strides.
    grad = actual.new_ones(()).expand_as(actual) if view else torch.randn_like(actual)
    actual.backward(grad)
    expected.backward(grad.cpu().double())
    assert_close_to_reference(x.grad, x_float64.grad, max(1e-6, torch.finfo(x.dtype).eps))


VIEWS = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(2, 3),
    "sliced": lambda x: x[1:, :, 1:, ::2],
    "grayscale": lambda x: x[:, :1].expand_as(x),
    "bfloat16": torch.Tensor.bfloat16,
}


@parametrize_size
@parametrize_output_format
@pytest.mark.parametrize("check", [check_augment, check_encode, check_recolour])
def test_outputs_and_gradients_match_reference(backend_runner, check, size, dtype, channels_last):
    backend_runner(check, size, dtype, channels_last)


def check_random_sizes(device):
    for _ in range(10):
        size = int(torch.randint(1, 6, ())), int(torch.randint(1, 300, ()))
        check_augment(device, size)
        check_recolour(device, size, channels_last=True)


def test_random_sizes_match_reference(backend_runner):
    backend_runner(check_random_sizes)


@pytest.mark.parametrize("view", VIEWS)
def test_recolour_accepts_any_strides(backend_runner, view):
    backend_runner(check_recolour, (6, 10), torch.float32, False, view)


def check_against_torchvision(device):
    torchvision_functional = pytest.importorskip("torchvision.transforms.v2.functional")
    images, mean, std = (
        make_random_images(1, 16, 20),
        torch.tensor([0.48, 0.45, 0.4]),
        torch.tensor([0.22, 0.25, 0.3]),
    )
    normalization = torch.cat([torch.diag(1 / std), -(mean / std)[:, None]], dim=1)
    # The 12 x 15 box at row 2 and column 4, flipped horizontally.
    warp = torch.tensor([[[-15 / 20, 0, (2 * 4 + 15) / 20 - 1], [0, 12 / 16, (2 * 2 + 12) / 16 - 1]]])
    crop = torchvision_functional.horizontal_flip(
        torchvision_functional.resized_crop(to_unit_range(images), 2, 4, 12, 15, [16, 20], antialias=False)
    )
    expected = torchvision_functional.normalize(
        torchvision_functional.adjust_brightness(crop, 1.3), mean.tolist(), std.tolist()
    )
    actual = run_operator(device, augment, images, warp, 1.3 * IDENTITY[None], normalization)
    # At the crop's edge torchvision repeats the crop's pixels, while the warp samples their neighbors.
    assert_close_to_reference(actual[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1], 1e-5)


def test_crop_flip_brightness_and_normalization_match_torchvision(backend_runner):
    backend_runner(check_against_torchvision)


def check_extreme_warps(device):
    images = torch.full((3, 5, 6, 3), 51, dtype=torch.uint8)
    warp = torch.tensor([1e30, -1e30, float("nan")]).view(3, 1, 1).expand(3, 2, 3)
    actual = run_operator(device, augment, images, warp, IDENTITY.expand(3, 3, 4), IDENTITY)
    assert_close_to_reference(actual, to_unit_range(images), 1e-6)


def test_extreme_and_nan_warps_stay_in_bounds(backend_runner):
    backend_runner(check_extreme_warps)


def check_nan_propagation(device):
    x = torch.rand(1, 3, 2, 2)
    x[0, 1, 0, 0] = torch.nan
    assert run_operator(device, recolour, x, IDENTITY, IDENTITY).isnan().sum() == 3


def test_clamp_propagates_nan(backend_runner):
    backend_runner(check_nan_propagation)


def test_cpu_encode_is_bit_exact():
    images = torch.arange(256, dtype=torch.uint8).view(1, 16, 16, 1).expand(-1, -1, -1, 3)
    for dtype in backends.REFERENCE_BACKEND.dtypes:
        assert torch.equal(encode(images, IDENTITY, dtype=dtype), to_unit_range(images).to(dtype))


def test_results_are_bitwise_equal_across_thread_counts(monkeypatch):
    inputs = make_random_images(3, 111, 150), torch.randn(3, 2, 3), torch.rand(3, 3, 4), IDENTITY
    results = []
    for thread_count in 1, 3:
        monkeypatch.setattr(torch, "get_num_threads", lambda thread_count=thread_count: thread_count)
        results.append(augment(*inputs))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("original", "faulty", "check"),
    [
        ("bottom * width", "top * width", check_augment),
        ("index + index // 3", "index + index // 4", check_augment),
        ("image_ptr + 2 * pixel_count + pixel", "image_ptr + pixel_count + pixel", check_recolour),
    ],
)
def test_injected_indexing_fault_is_detected(interpreter_runner, tmp_path, original, faulty, check):
    with pytest.raises(AssertionError, match="not close"):
        interpreter_runner(run_with_injected_fault, tmp_path, "augment", original, faulty, check, (7, 13))
