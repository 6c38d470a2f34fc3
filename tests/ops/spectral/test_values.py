"""The outputs and gradients of every backend against float64."""

import math

import pytest
import torch

import promea
from promea import ops
from promea.ops.spectral import reference
from tests.ops.spectral.reference_check import (
    BACKENDS,
    OPERATORS,
    check_operator,
    compute_outputs_and_grads,
    compute_relative_error,
    make_inputs,
    make_random_tensor,
)

parametrize_operator = pytest.mark.parametrize("name", OPERATORS)
# Excludes the emulated CUDA kernel, which does not support every size.
parametrize_real_backends = pytest.mark.parametrize("device", BACKENDS, indirect=True)


def test_reference_recombine_equals_polar_form():
    x, amplitude = (tensor.double() for tensor in make_inputs("recombine", (2, 3, 12, 9)))
    expected = torch.fft.irfft2(torch.polar(amplitude, torch.fft.rfft2(x).angle()), s=(12, 9), norm="ortho")
    torch.testing.assert_close(reference.recombine(x, amplitude, eps=0), expected)


def test_reference_align_weights_follow_cosines():
    x, bank = (tensor.double() for tensor in make_inputs("align", (2, 3, 6, 8)))
    radius = torch.hypot(torch.fft.fftfreq(6, dtype=x.dtype)[:, None], torch.fft.rfftfreq(8, dtype=x.dtype))
    images, weighted_bank = (torch.fft.rfft2(x).abs() * radius).flatten(1), (bank * radius).flatten(1)
    cosines = torch.cosine_similarity(images[:, None], weighted_bank, dim=2)
    torch.testing.assert_close(reference.align(x, bank).weights, (cosines / 0.07).softmax(1))
    torch.testing.assert_close(reference.align(x, bank, mixing="cosine")[1:], (cosines / 3, cosines.mean(1)))


@parametrize_real_backends
@parametrize_operator
@pytest.mark.parametrize(
    "shape",
    [
        (2, 3, 224, 224),
        (1, 2, 227, 227),
        (2, 1, 45, 75),
        (3, 2, 34, 96),
        (2, 2, 143, 38),
        (1, 2, 289, 299),
        (5, 314),
        (37, 512),
        (5, 3, 101),
    ],
    ids=str,
)
def test_even_odd_prime_and_non_square_sizes_match_reference(device, name, shape):
    ndim = 2 if len(shape) == 4 else 1
    check_operator(name, make_inputs(name, shape, ndim, style_count=8), device, ndim=ndim)


@parametrize_real_backends
def test_lengths_up_to_66_match_reference_on_each_axis(device):
    for length in range(1, 67):
        # The CPU kernel uses narrower vectors for small inputs, so some shapes must fill the widest.
        for shape in [(2, 1, length, 6), (1, 1, length, 18), (2, 1, 5, length), (17, length)]:
            ndim = 2 if len(shape) == 4 else 1
            # With at most two samples the phase is a sign, whose gradient is zero.
            grad_indices = [1] if math.prod(shape[-ndim:]) < 3 else [0, 1]
            check_operator(
                "recombine", make_inputs("recombine", shape, ndim), device, grad_indices, ndim=ndim
            )


@pytest.mark.parametrize("shape", [(2, 40000), (1, 3, 4099), (1, 1, 2, 2500), (1, 1, 2500, 3)], ids=str)
@parametrize_operator
def test_extreme_aspect_ratios_match_reference(name, shape):
    ndim = 2 if len(shape) == 4 else 1
    check_operator(name, make_inputs(name, shape, ndim), ndim=ndim)


@pytest.mark.parametrize(
    ("name", "grad_indices"),
    [(name, [index]) for name in OPERATORS for index in (0, 1)] + [("mix_recombine", [2]), ("align", [])],
    ids=str,
)
@pytest.mark.parametrize(("shape", "ndim"), [((3, 2, 12, 10), 2), ((19, 20), 1)], ids=str)
def test_single_input_gradients_match_reference(device, name, grad_indices, shape, ndim):
    check_operator(name, make_inputs(name, shape, ndim), device, grad_indices, ndim=ndim)


@pytest.mark.parametrize("name", OPERATORS[1:])
@pytest.mark.parametrize(
    ("shape", "style_count"), [((150, 45), 1), ((81, 64), 9), ((35, 1, 30), 33)], ids=str
)
def test_bank_with_large_signal_batch_matches_reference(device, name, shape, style_count):
    check_operator(name, make_inputs(name, shape, 1, style_count), device, ndim=1)


@parametrize_operator
@pytest.mark.parametrize(("shape", "ndim"), [((3, 2, 12, 10), 2), ((19, 20), 1)], ids=str)
def test_inactive_lanes_add_no_nan_with_zero_eps(device, name, shape, ndim):
    check_operator(name, make_inputs(name, shape, ndim), device, ndim=ndim, eps=0.0)


@pytest.mark.parametrize("mixing", ["softmax", "cosine"])
@pytest.mark.parametrize("shape", [(6, 2, 12, 10), (20, 3, 24), (20, 1, 24)], ids=str)
def test_gate_returns_items_above_threshold_unchanged(device, mixing, shape):
    ndim = len(shape) - 2
    x, bank = make_inputs("align", shape, ndim)
    sorted_similarity = reference.align(x, bank, ndim=ndim).similarity.sort().values
    options = {
        "ndim": ndim,
        "mixing": mixing,
        "temperature": 0.2,
        "threshold": float(sorted_similarity[2:4].mean()),
    }
    check_operator("align", [x, bank], device, **options)
    output, _, similarity = ops.align(x.to(device), bank.to(device), **options)
    unchanged = (output.cpu() == x).flatten(1).all(1)
    assert unchanged.tolist() == (similarity >= options["threshold"]).tolist()
    assert int(unchanged.sum()) == len(x) - 3


@pytest.mark.parametrize("output_name", ["weights", "similarity"])
def test_gradients_of_weights_or_similarity_alone_match_reference(device, output_name):
    def run_operator(module, x, bank):
        return compute_outputs_and_grads(
            lambda *inputs: getattr(module.align(*inputs), output_name), [x, bank]
        )[1]

    x, bank = make_inputs("align", (3, 2, 12, 10))
    actual, expected = (
        run_operator(ops, x.to(device), bank.to(device)),
        run_operator(reference, x.double(), bank.double()),
    )
    assert max(compute_relative_error(actual[index], expected[index]) for index in (0, 1)) < 1e-5


@pytest.mark.parametrize(
    "shape",
    [(4, 3, 10, 7), (4, 1, 10, 7), (1, 3, 10, 7), (3, 10, 7), (10, 7), (7,), (), (2, 1, 1, 10, 1)],
    ids=str,
)
def test_broadcast_amplitudes_match_reference(device, shape):
    check_operator(
        "recombine", [make_random_tensor(4, 3, 10, 12), make_random_tensor(*shape, seed=1) + 0.1], device
    )


@pytest.mark.parametrize(
    ("x_shape", "amplitude_shape", "ndim"),
    [
        ((10, 12), (10, 7), 2),
        ((12,), (7,), 1),
        ((2, 3, 4, 10, 12), (2, 1, 4, 10, 7), 2),
        ((5, 3, 12), (5, 1, 7), 1),
        ((7, 3, 12), (3, 7), 1),
        ((19, 12), (7,), 1),
        ((12,), (2, 3, 7), 1),
        ((3, 10, 12), (10, 7), 2),
        ((1, 3, 10, 12), (4, 3, 10, 7), 2),
    ],
    ids=str,
)
def test_any_leading_axes_match_reference(device, x_shape, amplitude_shape, ndim):
    check_operator(
        "recombine",
        [make_random_tensor(*x_shape), make_random_tensor(*amplitude_shape, seed=1)],
        device,
        ndim=ndim,
    )


@pytest.mark.parametrize("name", OPERATORS[1:])
def test_bank_broadcast_over_channels_matches_reference(device, name):
    x, bank, *weights = make_inputs(name, (2, 3, 10, 12))
    check_operator(name, [x, bank[:, 0], *weights], device)


@parametrize_operator
@pytest.mark.parametrize(
    "change_strides",
    [
        lambda tensor: tensor.movedim(1, -1).contiguous().movedim(-1, 1),
        lambda tensor: tensor.mT.contiguous().mT,
        lambda tensor: torch.nn.functional.pad(tensor, (1, 2), value=math.nan)[..., 1:-2],
        lambda tensor: tensor[:1].expand_as(tensor),
    ],
    ids=["channels-last", "transposed", "cropped", "expanded"],
)
def test_strided_inputs_match_reference(device, name, change_strides):
    check_operator(
        name, [change_strides(tensor.to(device)) for tensor in make_inputs(name, (2, 3, 20, 18))], device
    )


@parametrize_operator
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [18, 21])
def test_half_precision_rounds_only_the_results(device, name, dtype, width):
    x, *operands = make_inputs(name, (2, 3, 20, width))
    check_operator(name, [x.to(dtype), *operands], device, tolerance=torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_conversions_equal_torch(device, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    finite = values[values.abs() < 1e15].view(1, 1, -1)
    x = torch.nn.functional.pad(finite, (0, -finite.numel() % 512)).view(-1, 1, 16, 32).to(device)
    assert torch.equal(ops.align(x[::8], torch.ones(1, 17, device=device), threshold=-1.0).output, x[::8])

    # A signal of one sample is recombined to its amplitude.
    amplitude = torch.cat(
        [2 ** (make_random_tensor(200) * 50 - 30), torch.tensor([65519.0, 65520, 1 + 2**-8, 1 + 2**-11])]
    )
    ones = torch.ones(len(amplitude), 1, device=device)
    float32_output = ops.recombine(ones, amplitude[:, None].to(device), ndim=1)
    assert torch.equal(
        ops.recombine(ones.to(dtype), amplitude[:, None].to(device), ndim=1), float32_output.to(dtype)
    )


@parametrize_real_backends
@pytest.mark.parametrize("size", [(56, 60), (47, 47)], ids=str)
def test_constant_images_give_finite_results_and_uniform_weights(device, size):
    x = torch.tensor([0, 0.3, 1, 255]).view(4, 1, 1, 1).expand(4, 3, *size).to(device)
    for name in OPERATORS:
        operands = [tensor.to(device) for tensor in make_inputs(name, x.shape)[1:]]
        outputs, gradients = compute_outputs_and_grads(getattr(ops, name), [x, *operands])
        assert all(tensor.isfinite().all() for tensor in [*outputs, *gradients.values()])
    _, weights, similarity = outputs
    torch.testing.assert_close(weights, torch.full_like(weights, 1 / 3))
    assert not similarity.any()


@pytest.mark.parametrize("width", [20, 21])
@pytest.mark.parametrize(("x_scale", "amplitude_scale"), [(1e4, 1e-4), (1e-2, 1e6)])
def test_extreme_input_scales_match_reference(device, width, x_scale, amplitude_scale):
    x, amplitude = make_inputs("recombine", (2, 1, 21, width))
    check_operator("recombine", [x_scale * x, amplitude_scale * amplitude], device)


def test_zero_style_matches_reference(device):
    x, bank = make_inputs("align", (2, 3, 12, 10))
    bank[1] = 0
    check_operator("align", [x, bank], device)


@parametrize_operator
@pytest.mark.parametrize("shape", [(3, 2, 12, 10), (18, 2, 16), (18, 1, 16)], ids=str)
def test_item_output_is_independent_of_other_items(device, name, shape):
    def run_operator(x):
        return compute_outputs_and_grads(
            getattr(ops, name), [tensor.to(device) for tensor in (x, *operands)], [], ndim=len(shape) - 2
        )[0]

    x, *operands = make_inputs(name, shape, len(shape) - 2)
    nan_batch = torch.full_like(x, math.nan)
    nan_batch[1] = x[1]
    assert all(torch.equal(a[1], b[1]) for a, b in zip(run_operator(x), run_operator(nan_batch), strict=True))


@parametrize_operator
@pytest.mark.parametrize(
    "shape",
    [(5, 3, 80, 72), (1, 3, 96, 97), (1, 1, 200, 225), (1, 2, 320, 320), (70, 2, 256), (330, 1, 96)],
    ids=str,
)
def test_results_are_bitwise_equal_across_thread_counts(name, shape):
    def run_operator(thread_count):
        torch.set_num_threads(thread_count)
        outputs, gradients = compute_outputs_and_grads(getattr(ops, name), inputs, ndim=len(shape) - 2)
        return [*outputs, *gradients.values()]

    inputs, original_thread_count = (
        make_inputs(name, shape, len(shape) - 2, style_count=8),
        torch.get_num_threads(),
    )
    try:
        single_threaded, *multi_threaded = [run_operator(thread_count) for thread_count in (1, 2, 4)]
    finally:
        torch.set_num_threads(original_thread_count)
    assert all(
        torch.equal(a, b) for results in multi_threaded for a, b in zip(single_threaded, results, strict=True)
    )


@parametrize_operator
@pytest.mark.parametrize("domain", ["photo", "sketch"])
def test_pacs_images_match_reference(real_data, name, domain):
    paths = sorted((real_data / "pacs" / "images" / domain / "dog").iterdir())[:2]
    x = torch.stack([promea.read_image(path) for path in paths]) / 255
    for size in (227, 224):
        check_operator(
            name, [x[..., :size, :size], *make_inputs(name, (2, 3, size, size), style_count=8)[1:]]
        )
