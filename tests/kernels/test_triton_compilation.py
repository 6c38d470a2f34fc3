"""Compile each launch without a GPU, because the interpreter accepts code that the compiler rejects."""

import functools
import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from promea.ops import triton_launch
from promea.ops.spectral.interface import AlignContext, AlignOptions, NeedsInputGrad, RecombineOperands
from promea.ops.spectral.reference import Aligned
from tests.kernels.harness import create_worker

triton = pytest.importorskip("triton")

KERNEL_NAMES = {
    *("recombine", "amplitude_grad", "spectrum_grad", "cosine_sums", "cosine_weights", "gate"),
    *("augment", "encode", "recolour", "recolour_backward"),
}


class CompiledLaunch(NamedTuple):
    name: str
    grid: tuple
    thread_count: int
    shared_bytes: int
    register_count: int
    spilled_bytes: int
    ptx: str


def run_spectral_operators(backend, shape, style_count, softmax):
    batch_size, channels, height, width = shape
    x = torch.empty(shape, device="meta")
    bank, weights = (
        x.new_empty(style_count, channels, height, width // 2 + 1),
        x.new_empty(batch_size, style_count),
    )
    for amplitude, mixing_weights in (x.new_empty(batch_size, *bank.shape[1:]), None), (bank, weights):
        operands = RecombineOperands(amplitude, mixing_weights, eps=1e-4)
        _, spectrum = backend.recombine(x, operands, True)
        backend.recombine_backward(x, spectrum, operands, NeedsInputGrad(True, True))
    options = AlignOptions(eps=1e-4, temperature=0.07, threshold=0.5, softmax=softmax)
    _, spectrum, alignment = backend.align(x, bank, options, True)
    context = AlignContext(spectrum, bank, alignment, options)
    backend.align_backward(Aligned(x, weights, weights[:, 0]), context, NeedsInputGrad(True, True))


def run_pixel_operators(backend, shape, dtype):
    batch_size, _, height, width = shape
    x = torch.empty(batch_size, 3, height, width, device="meta")
    images, matrix = x.new_empty(batch_size, height, width, 3, dtype=torch.uint8), x.new_empty(3, 4)
    memory_format = torch.contiguous_format if dtype == torch.float32 else torch.channels_last
    out = torch.empty_like(x, dtype=dtype, memory_format=memory_format)
    backend.augment(images, x.new_empty(batch_size, 2, 3), x.new_empty(batch_size, 3, 4), matrix, out)
    backend.encode(images, matrix, out)
    backend.recolour(x, matrix, matrix, out)
    backend.recolour_backward(out, x, matrix, matrix, x)


def inspect_launch(compiled, grid):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    register_count, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    thread_count, shared_bytes = 32 * compiled.metadata.num_warps, compiled.metadata.shared
    return CompiledLaunch(
        compiled.name.removesuffix("_kernel"),
        grid,
        thread_count,
        shared_bytes,
        register_count,
        stack_bytes,
        compiled.asm["ptx"],
    )


def compile_launches(capability, shape, style_count, softmax, dtype):
    """Call every operator on meta tensors, and compile each launch with Triton's JIT."""
    from promea.ops.augment import triton_backend as augment_backend
    from promea.ops.spectral import triton_backend as spectral_backend

    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    fake_driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(fake_driver)
    launches = {}

    def compile_only(kernel, grid, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=grid, **triton_launch.COMPILE_OPTIONS, **constants)
        if compiled.hash not in launches:
            launches[compiled.hash] = inspect_launch(compiled, grid)

    with (
        mock.patch.object(spectral_backend, "launch_kernel", compile_only),
        mock.patch.object(augment_backend, "launch_kernel", compile_only),
    ):
        spectral = spectral_backend.TritonBackend(spectral_backend.TritonFrequencyKernels())
        run_spectral_operators(spectral, shape, style_count, softmax)
        run_pixel_operators(augment_backend.TritonAugmentBackend(), shape, dtype)
    return list(launches.values())


# Compute capability, shape, style count, softmax, output dtype. The JIT specializes on integers that are 1,
# multiples of 16 or wider than 32 bits, and generates different code for each.
CASES = {
    "224 px": (90, (16, 3, 224, 224), 8, True, torch.bfloat16),
    "224 px, consumer GPU": (86, (16, 3, 224, 224), 8, True, torch.bfloat16),
    "224 px, T4": (75, (16, 3, 224, 224), 8, True, torch.float16),
    "odd sizes": (90, (3, 3, 13, 7), 19, False, torch.float16),
    "every size 1": (90, (1, 1, 1, 1), 1, True, torch.float32),
    "one column": (90, (2, 1, 5, 1), 2, True, torch.bfloat16),
    "1-D, huge batch": (90, (5_000_000, 1, 1, 512), 300, True, torch.float32),
}


@pytest.fixture(scope="module")
def get_launches(tmp_path_factory):
    with create_worker(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path_factory.mktemp("triton"))) as pool:
        yield functools.cache(lambda case: pool.submit(compile_launches, *CASES[case]).result())


@pytest.mark.parametrize("case", CASES)
def test_every_kernel_compiles_within_the_launch_limits(get_launches, case):
    is_1d = CASES[case][1][2] == 1
    assert {launch.name for launch in get_launches(case)} == KERNEL_NAMES | (
        set() if is_1d else {"make_hermitian"}
    )
    for launch in get_launches(case):
        assert launch.grid[0] < 2**31 and all(size < 2**16 for size in launch.grid[1:]), launch.name
        assert launch.shared_bytes <= 48 * 1024, launch.name
        assert launch.register_count * launch.thread_count <= 64 * 1024, launch.name
        assert launch.spilled_bytes == 0, launch.name
        assert "tf32" not in launch.ptx, launch.name


def test_224_px_kernels_use_vector_stores_and_allow_four_resident_programs(get_launches):
    for launch in get_launches("224 px"):
        assert 4 * launch.register_count * launch.thread_count <= 64 * 1024, launch.name
        if not launch.name.startswith(("cosine", "make_hermitian")):
            stores = re.findall(r"st\.global\S*", launch.ptx)
            assert stores and all(re.search(r"\.v[24]\.", store) for store in stores), launch.name


def test_launches_request_fused_multiply_adds():
    kernel = mock.MagicMock()
    triton_launch.launch_kernel(kernel, (1,), torch.zeros(1))
    assert kernel[(1,)].call_args.kwargs["enable_fp_fusion"] is True
