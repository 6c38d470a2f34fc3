"""The spectral operators against library FFTs, and against a copy of the same bytes."""

import functools

import pytest
import torch

from bench.baselines.operators import create_baselines
from bench.harness import create_agreement_check
from promea import ops
from promea.ops.spectral.reference import make_hermitian_

STYLE_COUNT = 8
SMOKE_SHAPES = [(2, 3, 32, 32)]
DEFAULT_SHAPES = [
    *[(16, 3, size, size) for size in (224, 160, 192, 256, 225, 227)],
    *[(32, 3, 128, 128), (1, 3, 224, 224), (256, 3, 64, 64), (4, 3, 512, 512), (16, 3, 180, 240)],
    *[(4096, 512), (1024, 768)],
]
FULL_SHAPES = [
    *[(16, 3, size, size) for size in (299, 320)],
    *[(64, 3, 224, 224), (8, 3, 384, 384), (1, 3, 64, 64), (1, 3, 512, 512)],
    *[(64, 512), (256, 768), (4096, 768), (256, 509)],
]


def pytest_generate_tests(metafunc):
    scale = metafunc.config.getoption("--scale")
    shapes = {"smoke": SMOKE_SHAPES, "default": DEFAULT_SHAPES, "full": DEFAULT_SHAPES + FULL_SHAPES}[scale]
    if scale != "smoke" and torch.cuda.is_available():
        shapes = [*shapes, (256, 3, 224, 224)]
    metafunc.parametrize("shape", shapes, ids=lambda shape: "x".join(map(str, shape)))


def get_promea_operator(operator, ndim):
    function = functools.partial(getattr(ops, operator), ndim=ndim)
    return (lambda *inputs: function(*inputs).output) if operator == "align" else function


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("operator", ["recombine", "mix_recombine", "align"])
def test_operator(run_benchmark, device, shape, operator, backward):
    """With `backward`, a call also computes the gradients that training needs: all except that of `x`."""
    ndim = 2 if len(shape) == 4 else 1
    x, grad = torch.rand(shape, device=device), torch.randn(shape, device=device)
    amplitude_count = shape[0] if operator == "recombine" else STYLE_COUNT
    operands = [torch.rand(amplitude_count, *shape[1:-1], shape[-1] // 2 + 1, device=device)]
    if ndim == 2:  # The baselines call cuFFT directly, which needs the amplitude of a real image.
        make_hermitian_(operands[0], shape[-1])
    if operator == "mix_recombine":
        operands.append(torch.rand(shape[0], STYLE_COUNT, device=device).softmax(1))
    for tensor in operands:
        tensor.requires_grad_(backward)

    def run_operator(function):
        output = function(x, *operands)
        return (output, *torch.autograd.grad(output, operands, grad)) if backward else output

    sources, target = [x, grad] if backward else [x], torch.empty_like(x)
    functions = {
        "promea": get_promea_operator(operator, ndim),
        **create_baselines(operator, shape[-ndim:], device),
    }
    implementations = {
        name: functools.partial(run_operator, function) for name, function in functions.items()
    }
    implementations["limit"] = lambda: [target.copy_(source) for source in sources]
    run_benchmark(
        operator,
        {"shape": shape, "ndim": ndim, "backward": backward},
        implementations,
        check=create_agreement_check(1e-4),
        work={"images": shape[0], "bytes": 2 * x.nbytes * len(sources)},
        seconds=0.6,
    )
