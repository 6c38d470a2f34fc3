"""Integration with torch, argument validation and backend selection of the spectral operators."""

import subprocess
import sys

import pytest
import torch

from promea import _C, ops
from promea.errors import PromeaError
from promea.ops.spectral import backends, native_backends
from tests.ops.spectral.reference_check import (
    OPERATORS,
    check_operator,
    compute_outputs_and_grads,
    make_inputs,
    make_random_tensor,
)

parametrize_operator = pytest.mark.parametrize("name", OPERATORS)
parametrize_device = pytest.mark.parametrize(
    "device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@parametrize_operator
def test_operator_passes_opcheck(device, name):
    x, amplitude, *weights = (
        tensor.to(device).requires_grad_() for tensor in make_inputs(name, (2, 2, 6, 8))
    )
    if name == "align":
        torch.library.opcheck(torch.ops.promea.align, (x, amplitude, 1e-4, 0.07, 0.7, True, True))
    else:
        torch.library.opcheck(torch.ops.promea.recombine, (x, amplitude, *(weights or [None]), 1e-4, True))


@parametrize_device
@parametrize_operator
@pytest.mark.parametrize("ndim", [1, 2])
def test_compiles_with_fullgraph_and_dynamic_shapes(device_type, name, ndim):
    torch.compiler.reset()
    compiled = torch.compile(getattr(ops, name), fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in [(2, 3, 10, 12), (4, 3, 9, 15)]:
        inputs = [tensor.to(device_type) for tensor in make_inputs(name, shape, ndim)]
        expected = compute_outputs_and_grads(getattr(ops, name), inputs, ndim=ndim)
        torch.testing.assert_close(compute_outputs_and_grads(compiled, inputs, ndim=ndim), expected)


@parametrize_operator
def test_autocast_keeps_single_precision(device, name):
    with torch.autocast(device, dtype=torch.bfloat16):
        check_operator(name, make_inputs(name, (2, 3, 10, 12)), device)


@pytest.mark.gpu
@parametrize_operator
@pytest.mark.parametrize("size", [64, 224, 227])
def test_cuda_graph_replay_matches_eager(name, size):
    inputs = [tensor.cuda() for tensor in make_inputs(name, (4, 3, size, size))]

    def run_step():
        amplitude = inputs[1].detach().requires_grad_()
        output = getattr(ops, name)(inputs[0], amplitude, *inputs[2:])
        output = output[0] if name == "align" else output
        return output.detach(), *torch.autograd.grad(output, amplitude, inputs[0])

    run_step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run_step()
    inputs[0].copy_(make_random_tensor(4, 3, size, size, seed=5))
    graph.replay()
    torch.testing.assert_close(captured, run_step())


@parametrize_operator
def test_float64_passes_gradcheck(name):
    inputs = [tensor.double().requires_grad_() for tensor in make_inputs(name, (2, 1, 3, 4))]
    assert torch.autograd.gradcheck(getattr(ops, name), inputs)


@parametrize_operator
def test_empty_batch_gives_empty_output_and_zero_gradient(name):
    x, *operands = make_inputs(name, (1, 3, 6, 8))
    operands[1:] = [weights[:0] for weights in operands[1:]]
    outputs = getattr(ops, name)(x[:0], operands[0].requires_grad_(), *operands[1:])
    output = outputs[0] if name == "align" else outputs
    assert output.shape == (0, 3, 6, 8)
    output.sum().backward()
    assert not operands[0].grad.any()


X, BANK, WEIGHTS = make_inputs("mix_recombine", (2, 3, 6, 8))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.recombine(X, X), ValueError, r"must broadcast to half spectrum \(2, 3, 6, 5\)"),
        (lambda: ops.recombine(X, BANK), ValueError, "must broadcast"),
        (lambda: ops.recombine(X.byte(), BANK[0]), TypeError, "uint8"),
        (lambda: ops.recombine(X, BANK[0].cfloat()), TypeError, "complex64"),
        (lambda: ops.recombine(X, BANK[0].to("meta")), ValueError, "is on meta"),
        (lambda: ops.recombine(X, BANK[0], ndim=3), ValueError, "ndim"),
        (lambda: ops.recombine(X, BANK[0], eps=-1), ValueError, "eps"),
        (lambda: ops.recombine(X[0, 0, 0], BANK[0]), ValueError, "2 non-empty axes"),
        (lambda: ops.recombine(X[..., :0], BANK[0]), ValueError, "2 non-empty axes"),
        (lambda: ops.mix_recombine(X, BANK, WEIGHTS.T), ValueError, r"weights must have shape \(2, 3\)"),
        (lambda: ops.mix_recombine(X[:, :1], BANK, WEIGHTS), ValueError, "must broadcast"),
        (lambda: ops.align(X, BANK[:0]), ValueError, "at least one"),
        (lambda: ops.align(X[0, 0], BANK[:, 0]), ValueError, "batch axis"),
        (lambda: ops.align(X, BANK, mixing="mean"), ValueError, "mixing"),
        (lambda: ops.align(X, BANK, temperature=0), ValueError, "temperature"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()


@parametrize_device
@parametrize_operator
@pytest.mark.parametrize("size", [64, 227])
def test_profile_contains_the_operator_and_no_aten_fft(device_type, name, size):
    if device_type == "cuda" and (size == 227 or _C.CUDA_UNAVAILABLE_REASON):
        pytest.skip("the triton backend runs this case")
    inputs = [tensor.to(device_type) for tensor in make_inputs(name, (2, 3, size, size))]
    backends.get_backend_statuses(device_type)
    with torch.profiler.profile() as profile:
        compute_outputs_and_grads(getattr(ops, name), inputs)
    event_names = {event.key for event in profile.key_averages()}
    operator = "promea::align" if name == "align" else "promea::recombine"
    assert {operator, f"{operator}_backward"} <= event_names
    assert not {"aten::_fft_r2c", "aten::_fft_c2r", "aten::_fft_c2c"} & event_names


def fail_to_launch(self, params):
    raise RuntimeError("no kernel image")


def launch_with_wrong_eps(self, params, launch_kernel=native_backends.CpuBackend.launch_kernel):
    params.eps *= 3
    launch_kernel(self, params)


@pytest.mark.parametrize(
    ("launch_kernel", "reason"), [(fail_to_launch, "no kernel image"), (launch_with_wrong_eps, "differs")]
)
def test_backend_that_fails_its_self_test_is_not_used(
    set_environment, monkeypatch, caplog, launch_kernel, reason
):
    monkeypatch.setattr(native_backends.CpuBackend, "launch_kernel", launch_kernel)
    set_environment()
    check_operator("align", make_inputs("align", (2, 3, 10, 12)))
    statuses = dict(backends.get_backend_statuses("cpu"))
    assert statuses["cpu"].startswith("not used")
    assert reason in statuses["cpu"]
    assert reason in caplog.text
    assert statuses["torch"].startswith("in use")


def test_self_test_preserves_the_global_rng_state(set_environment):
    set_environment()
    rng_state = torch.get_rng_state()
    backends.get_backend_statuses("cpu")
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_unknown_isa_and_backend_names_are_reported(set_environment):
    set_environment(PROMEA_ISA="mmx")
    assert "PROMEA_ISA is 'mmx'" in dict(backends.get_backend_statuses("cpu"))["cpu"]
    set_environment(PROMEA_BACKEND="fftw")
    with pytest.raises(PromeaError, match="fftw"):
        ops.recombine(X, BANK[0])


def run_in_subprocess(setup_code, expression):
    program = f"""
import sys, torch
{setup_code}
from promea import ops
bank = torch.rand(2, 8, 5, requires_grad=True)
ops.align(torch.rand(2, 3, 8, 8), bank).output.sum().backward()
print({expression})
"""
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout


def test_first_call_imports_no_compiler():
    assert run_in_subprocess("", "{'torch._dynamo', 'sympy', 'triton'} & set(sys.modules)") == "set()\n"


def test_falls_back_to_torch_without_the_extension():
    output = run_in_subprocess(
        "sys.modules['promea._C'] = None", "ops.spectral.backends.get_backend_statuses('cpu')"
    )
    assert "promea._C is not installed" in output
    assert "('torch', 'in use" in output


@pytest.mark.gpu
@parametrize_operator
@pytest.mark.parametrize("backend", ["cuda", "triton", "torch"])
@pytest.mark.parametrize("shape", [(48, 3, 224, 224), (32, 3, 128, 128), (4, 3, 227, 227), (4096, 512)])
def test_gpu_backends_equal_the_cpu_reference_at_training_sizes(name, backend, shape, set_environment):
    set_environment(PROMEA_BACKEND=backend)
    ndim = 2 if len(shape) == 4 else 1
    check_operator(name, make_inputs(name, shape, ndim, style_count=8), "cuda", tolerance=1e-4, ndim=ndim)
