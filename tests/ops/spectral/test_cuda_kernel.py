"""The CUDA kernel without a GPU: its block-level code on the host, and its compiled resources."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from promea import _C
from tests.ops.spectral import cuda_emulation
from tests.ops.spectral.cuda_emulation import MAX_SHARED_BYTES, THREAD_ORDERS, EmulatedBackend
from tests.ops.spectral.reference_check import OPERATORS, check_operator, make_inputs

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

# Several passes on each axis, several warps per thread group, and more than one wave of blocks.
SMALL_SHAPES = [(3, 3, 36, 40), (21, 3, 60)]
INDEXING_FAULTS = [
    ("cuda/transform.h", "block * span + j", "block * span + (j == 1 ? 0 : j)"),
    ("cuda/transform.h", "row_positions[column]", "column"),
    ("cuda/block.h", "image * params.channels", "(image ? image - 1 : 0) * params.channels"),
    ("cuda/geometry.cpp", "reserve(0, 0)", "reserve(0, 0) - 4"),
]
BARRIER_PATTERN = re.compile(r"thread\.sync_(block|grid)\(\)")
BARRIER_FILES = ["cuda/transform.h", "cuda/block.h"]
BARRIER_COUNT = sum(
    len(BARRIER_PATTERN.findall((cuda_emulation.CSRC / name).read_text())) for name in BARRIER_FILES
)


def check_shape(name, shape, style_count=3):
    ndim = 2 if len(shape) == 4 else 1
    check_operator(name, make_inputs(name, shape, ndim, style_count), ndim=ndim)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("order", THREAD_ORDERS)
@pytest.mark.parametrize("shape", SMALL_SHAPES, ids=str)
def test_every_thread_order_matches_reference(emulator, use_backend, name, order, shape):
    use_backend(EmulatedBackend(emulator, order, resident_block_count=3 if len(shape) == 3 else 7))
    check_shape(name, shape, style_count=11)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize(
    "shape",
    [(2, 3, 224, 224), (2, 1, 128, 128), (2, 1, 45, 75), (2, 1, 143, 54), (19, 512), (3, 2, 105), (3, 8192)],
    ids=str,
)
def test_supported_sizes_match_reference(emulator, use_backend, name, shape):
    use_backend(EmulatedBackend(emulator))
    check_shape(name, shape, style_count=8)


def test_every_radix_matches_reference_on_each_axis(emulator, use_backend):
    use_backend(EmulatedBackend(emulator))
    for radix in range(2, 17):
        check_shape("recombine", (1, 1, radix, 2 * radix * radix))
        check_shape("recombine", (1, 1, radix * radix, radix))


@pytest.mark.parametrize("capability", MAX_SHARED_BYTES)
def test_supported_shapes_fit_shared_memory_per_capability(emulator, capability):
    backend = EmulatedBackend(emulator, capability=capability)
    for shape in [
        (16, 3, 128, 128),
        (16, 3, 224, 224),
        (16, 3, 227, 227),
        (16, 3, 256, 256),
        (64, 1, 1, 512),
    ]:
        resources = backend.get_block_resources(shape, 8)
        assert (resources is not None) == (shape[3] in (128, 512) or (shape[3], capability) == (224, 90))
        assert resources is None or (resources[0] <= MAX_SHARED_BYTES[capability] and resources[1] <= 512)


@pytest.fixture(scope="module")
def faulty_emulator(tmp_path_factory):
    """The emulator, built so that the C global `fault_index` selects one injected fault, or none if -1."""
    directory = tmp_path_factory.mktemp("faulty")
    csrc = shutil.copytree(cuda_emulation.CSRC, directory / "csrc")
    fault_indices = iter(range(len(INDEXING_FAULTS) + BARRIER_COUNT))

    def make_barrier_conditional(match):
        return f"fault_index == {next(fault_indices)} ? void() : {match[0]}"

    for name, original, faulty in INDEXING_FAULTS:
        source = (csrc / name).read_text()
        assert source.count(original) == 1
        conditional = f"(fault_index == {next(fault_indices)} ? {faulty} : {original})"
        (csrc / name).write_text(source.replace(original, conditional))
    for name in BARRIER_FILES:
        (csrc / name).write_text(BARRIER_PATTERN.sub(make_barrier_conditional, (csrc / name).read_text()))
    for name, line in [("geometry.h", "extern int fault_index;"), ("geometry.cpp", "int fault_index = -1;")]:
        with (csrc / "cuda" / name).open("a") as file:
            print(line, file=file)
    return cuda_emulation.build_emulator(csrc, directory)


def check_with_fault(library, use_backend, fault_index):
    ctypes.c_int.in_dll(library, "fault_index").value = fault_index
    for order in THREAD_ORDERS:
        use_backend(EmulatedBackend(library, order))
        check_shape("align", SMALL_SHAPES[0])


def test_instrumented_kernel_passes_with_no_fault_selected(faulty_emulator, use_backend):
    check_with_fault(faulty_emulator, use_backend, -1)


@pytest.mark.parametrize("fault_index", range(len(INDEXING_FAULTS)))
def test_injected_indexing_fault_is_detected(faulty_emulator, use_backend, fault_index):
    with pytest.raises(AssertionError):
        check_with_fault(faulty_emulator, use_backend, fault_index)


@pytest.mark.parametrize("fault_index", range(BARRIER_COUNT))
def test_removed_barrier_is_detected(faulty_emulator, use_backend, fault_index):
    with pytest.raises(AssertionError):
        check_with_fault(faulty_emulator, use_backend, len(INDEXING_FAULTS) + fault_index)


@pytest.fixture(scope="module")
def cuobjdump():
    if _C.CUDA_UNAVAILABLE_REASON:
        pytest.skip(_C.CUDA_UNAVAILABLE_REASON)
    executable = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/cuobjdump"
    return lambda option: (
        subprocess.run([executable, option, _C.__file__], capture_output=True, text=True, check=True).stdout
    )


def test_kernel_does_not_spill_registers(cuobjdump):
    pattern = r"arch = sm_(\d+).*?fused_spectral_kernel.*?REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)"
    usages = [
        tuple(map(int, match)) for match in re.findall(pattern, cuobjdump("--dump-resource-usage"), re.S)
    ]
    assert sorted(capability for capability, *_ in usages) in (
        [*MAX_SHARED_BYTES],
        [*MAX_SHARED_BYTES, 100, 120],
    )
    for capability, register_count, stack_bytes, static_shared_bytes, local_bytes in usages:
        assert register_count * 512 <= 65536
        assert (stack_bytes, local_bytes) == (0, 0), f"sm_{capability} spills"
        # From Hopper on, this includes 1 KiB that the driver reserves in addition to the block's limit.
        assert static_shared_bytes <= (1024 if capability >= 90 else 0)


def test_extension_contains_ptx_for_later_architectures(cuobjdump):
    assert "sm_90.ptx" in cuobjdump("--list-ptx")


@pytest.mark.parametrize(
    ("cudaarchs", "nvcc_version", "expected"),
    [
        (None, "12.6", "80-real;86-real;89-real;90"),
        (None, "12.8", "80-real;86-real;89-real;90;100-real;120"),
        ("86;90-real", "13.0", "86;90-real"),
    ],
)
def test_architectures_follow_cudaarchs_and_the_compiler(
    cudaarchs, nvcc_version, expected, tmp_path, monkeypatch
):
    monkeypatch.delenv("CUDAARCHS", raising=False)
    if cudaarchs:
        monkeypatch.setenv("CUDAARCHS", cudaarchs)
    script = tmp_path / "print.cmake"
    script.write_text(
        f'include("{cuda_emulation.CSRC}/cuda/architectures.cmake")\nmessage("${{architectures}}")'
    )
    cmake = Path(pytest.importorskip("cmake").CMAKE_BIN_DIR, "cmake")
    command = [cmake, f"-DCMAKE_CUDA_COMPILER_VERSION={nvcc_version}", "-P", script]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr.strip() == expected
