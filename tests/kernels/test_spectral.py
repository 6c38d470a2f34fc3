"""The Triton backend against the float64 reference, in the interpreter and on a GPU."""

from unittest import mock

import pytest
import torch

from promea import ops
from promea.ops.spectral import backends, reference
from promea.ops.spectral.interface import RecombineOperands
from tests.kernels.harness import assert_close_to_reference, run_with_injected_fault

# Large enough to keep the gradient of x well conditioned, so that tolerances can be tight.
EPS = 1e-2

SHAPES = {
    "even": ((2, 3, 8, 8), 2),
    "odd": ((3, 2, 9, 15), 2),
    "prime": ((2, 1, 13, 7), 2),
    "several tiles and chunks": ((5, 3, 22, 32), 2),
    "one column": ((2, 2, 5, 1), 2),
    "two columns": ((1, 1, 6, 2), 2),
    "1-D even": ((6, 512), 1),
    "1-D prime": ((3, 2, 31), 1),
}
parametrize_shape = pytest.mark.parametrize(("shape", "ndim"), SHAPES.values(), ids=SHAPES)


def get_spectrum_shape(shape):
    return (*shape[:-1], shape[-1] // 2 + 1)


def compare_with_reference(device, name, inputs, tolerance=1e-4, **options):
    """Check each output of one operator, and the gradient of a random projection for each input."""
    device_inputs = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
    float64_inputs = [tensor.double().requires_grad_() for tensor in inputs]
    actual = getattr(ops, name)(*device_inputs, eps=EPS, **options)
    expected = getattr(reference, name)(*float64_inputs, eps=EPS, **options)
    if name != "align":
        actual, expected = [actual], [expected]
    grad_outputs = [torch.randn(result.shape).to(result.dtype) for result in actual]
    torch.autograd.backward(actual, [grad.to(device) for grad in grad_outputs])
    torch.autograd.backward(expected, [grad.double() for grad in grad_outputs])
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_close_to_reference(actual_tensor, expected_tensor, tolerance)
    for actual_tensor, expected_tensor, original in zip(device_inputs, float64_inputs, inputs, strict=True):
        assert_close_to_reference(actual_tensor.grad, expected_tensor.grad, tolerance)
        assert torch.equal(actual_tensor.detach().cpu(), original)


def check_recombine(device, shape, ndim, amplitude_shape=None, dtype=torch.float32):
    inputs = torch.randn(shape).to(dtype), torch.rand(amplitude_shape or get_spectrum_shape(shape))
    compare_with_reference(device, "recombine", inputs, max(1e-4, torch.finfo(dtype).eps), ndim=ndim)


def check_mix_recombine(device, shape, ndim, style_count=3):
    inputs = (
        torch.randn(shape),
        torch.rand(style_count, *get_spectrum_shape(shape)[1:]),
        torch.randn(shape[0], style_count),
    )
    compare_with_reference(device, "mix_recombine", inputs, ndim=ndim)


def check_align(device, shape, ndim, style_count=3, mixing="softmax", tolerance=1e-4):
    inputs = torch.randn(shape), torch.rand(style_count, *get_spectrum_shape(shape)[1:])
    compare_with_reference(device, "align", inputs, tolerance, ndim=ndim, mixing=mixing)


@parametrize_shape
@pytest.mark.parametrize("check", [check_recombine, check_mix_recombine, check_align])
def test_outputs_and_gradients_match_reference(triton_runner, check, shape, ndim):
    triton_runner(check, shape, ndim)


def check_random_shapes(device):
    for _ in range(10):
        *shape, style_count = (int(torch.randint(2, upper_bound, ())) for upper_bound in (10, 4, 20, 20, 12))
        check_align(device, shape, 2, style_count)


def test_random_shapes_match_reference(triton_runner):
    triton_runner(check_random_shapes)


@pytest.mark.parametrize("amplitude_shape", [(1, 3, 6, 6), (5, 1, 6, 6), (1, 1, 6, 6)])
def test_broadcast_amplitudes_match_reference(triton_runner, amplitude_shape):
    triton_runner(check_recombine, (5, 3, 6, 10), 2, amplitude_shape)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_matches_reference(triton_runner, dtype):
    triton_runner(check_recombine, (2, 3, 6, 10), 2, None, dtype)


@pytest.mark.parametrize(
    ("style_count", "mixing"), [(1, "softmax"), (8, "softmax"), (19, "softmax"), (5, "cosine")]
)
def test_any_style_count_matches_reference(triton_runner, style_count, mixing):
    triton_runner(check_align, (3, 2, 6, 10), 2, style_count, mixing)


def check_gate(device, memory_format=torch.channels_last):
    x, bank = torch.randn(4, 2, 20, 30).contiguous(memory_format=memory_format), torch.rand(3, 2, 20, 16)
    similarity = reference.align(x, bank).similarity
    threshold = float(similarity.sort().values[1:3].mean())
    compare_with_reference(device, "align", (x, bank), threshold=threshold)
    output = ops.align(x.to(device), bank.to(device), threshold=threshold).output.cpu()
    assert torch.equal((output == x).flatten(1).all(1), similarity >= threshold)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_gate_returns_images_above_threshold_unchanged(triton_runner, memory_format):
    triton_runner(check_gate, memory_format)


def check_constant_inputs(device):
    x, bank = torch.rand(3, 2, 7, 10), torch.rand(3, 2, 7, 6)
    x[0], x[1], bank[0] = 0, 0.7, 0
    expected = reference.align(x.double(), bank.double())
    x, bank = (tensor.to(device).requires_grad_() for tensor in (x, bank))
    actual = ops.align(x, bank)
    sum(output.square().sum() for output in actual).backward()
    assert all(tensor.isfinite().all() for tensor in (*actual, x.grad, bank.grad))
    assert not actual.output[0].any()
    assert_close_to_reference(actual.weights, expected.weights, 1e-4)
    assert_close_to_reference(actual.similarity, expected.similarity, 1e-4)


def test_constant_images_and_zero_styles_give_finite_results(triton_runner):
    triton_runner(check_constant_inputs)


def check_hermitian(device, shape=(2, 2, 6, 8)):
    x = torch.randn(shape, device=device, requires_grad=True)
    bank = torch.rand(get_spectrum_shape(shape), device=device)
    with mock.patch("torch.fft.irfftn", wraps=torch.fft.irfftn) as irfftn:
        output = ops.recombine(x, bank, eps=EPS) + ops.align(x, bank, eps=EPS).output
        output.backward(torch.randn_like(x))
    assert irfftn.call_count == 4
    for call in irfftn.call_args_list:
        spectrum = call.args[0].cpu().cdouble()
        hermitian = torch.fft.rfft2(torch.fft.irfft2(spectrum, s=shape[2:]))
        assert_close_to_reference(torch.view_as_real(spectrum), torch.view_as_real(hermitian), 1e-4)


@pytest.mark.parametrize("shape", [(2, 2, 6, 8), (2, 2, 5, 7)])
def test_inverse_fft_receives_hermitian_input(triton_runner, shape):
    """A CPU's inverse FFT accepts non-Hermitian input, but cuFFT's result is undefined."""
    triton_runner(check_hermitian, shape)


def check_self_test(device):
    from promea.ops.spectral import triton_backend

    backends.run_self_test(triton_backend.load_triton_backend(torch.device(device)), torch.device(device))


def test_kernels_pass_the_self_test(triton_runner):
    triton_runner(check_self_test)


@pytest.mark.parametrize(
    ("original", "faulty", "check"),
    [
        ("bins % period", "bins % (period - 1)", (check_recombine, (2, 3, 8, 8), 2)),
        ("pair % edge_count * (column_count - 1)", "0", (check_hermitian,)),
        ("(height - row) % height", "height - row - 1", (check_recombine, (2, 3, 8, 8), 2)),
        ("image * STYLE_COUNT + k", "image + k", (check_mix_recombine, (2, 3, 8, 8), 2)),
        ("chunk * STEP_COUNT + step", "chunk + step", (check_align, (2, 3, 22, 32), 2)),
        ("2 * column == width", "column == width // 2", (check_recombine, (2, 1, 5, 7), 2)),
        ("channel * stride_xc", "channel * stride_xp", (check_gate,)),
    ],
)
def test_injected_indexing_fault_is_detected(interpreter_runner, tmp_path, original, faulty, check):
    with pytest.raises(AssertionError, match="not close"):
        interpreter_runner(run_with_injected_fault, tmp_path, "spectral", original, faulty, *check)


@pytest.mark.gpu
@pytest.mark.parametrize("triton_runner", ["cuda"], indirect=True)
class TestOnGpu:
    @pytest.mark.parametrize(("shape", "ndim"), [((16, 3, 224, 224), 2), ((300_000, 16), 1)])
    def test_training_sizes_match_reference(self, triton_runner, shape, ndim):
        triton_runner(check_align, shape, ndim, 8, "softmax", 1e-3)

    def test_offsets_beyond_32_bits_do_not_overflow(self, triton_runner):
        def check_on_gpu(device):
            if torch.cuda.mem_get_info()[0] < 20 * 2**30:
                pytest.skip("needs 20 GiB of GPU memory")
            from promea.ops.spectral.triton_backend import TritonFrequencyKernels

            spectrum = torch.ones(2**15 + 1, 1, 1, 2**16, 2, device=device)
            amplitude = torch.rand(1, 1, 1, 2**16, device=device)
            TritonFrequencyKernels().recombine(
                spectrum, RecombineOperands(amplitude, None, 0.0), 2**17 - 1, spectrum
            )
            torch.testing.assert_close(spectrum[-1, ..., 1], amplitude[0] / 2**0.5)

        triton_runner(check_on_gpu)

    def test_cuda_graph_replay_matches_eager(self, triton_runner):
        def check_on_gpu(device):
            x, bank = torch.randn(4, 3, 30, 34, device=device), torch.rand(8, 3, 30, 18, device=device)
            ops.align(x, bank, threshold=0.76)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                replayed = ops.align(x, bank, threshold=0.76)
            x.normal_()
            graph.replay()
            torch.testing.assert_close(replayed, ops.align(x, bank, threshold=0.76))

        triton_runner(check_on_gpu)
