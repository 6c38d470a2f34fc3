"""The CUDA backend with its kernel launch replaced by `cuda_emulator.cpp`."""

import ctypes
import os
import subprocess
from pathlib import Path

from promea import _C
from promea.ops.spectral.fused_backend import FusedBackend

CSRC = Path(__file__).parents[3] / "csrc"
# The maximum shared memory per block, by compute capability.
MAX_SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
# Indexed by the `Order` and `Status` enums of the emulator.
THREAD_ORDERS = ["ascending", "descending", "shuffled"]
LAUNCH_ERRORS = [None, "deadlock", "divergent barriers", "write outside shared memory", "invalid launch"]


def build_emulator(csrc, output_directory):
    emulator_source, library_path = (
        Path(__file__).with_name("cuda_emulator.cpp"),
        output_directory / "emulator.so",
    )
    sources = [emulator_source, csrc / "core/plan.cpp", csrc / "cuda/geometry.cpp"]
    flags = ["-std=c++20", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", f"-I{csrc}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources, "-o", library_path], check=True)
    library = ctypes.CDLL(str(library_path))
    library.get_block_resources.restype = ctypes.c_bool
    return library


class EmulatedBackend(FusedBackend):
    def __init__(self, library, order="shuffled", resident_block_count=7, capability=90):
        self.library, self.order = library, THREAD_ORDERS.index(order)
        self.resident_block_count, self.max_shared_bytes = resident_block_count, MAX_SHARED_BYTES[capability]

    def get_block_resources(self, shape, style_count):
        """Return a block's bytes of shared memory and thread count, or None if `shape` is not supported."""
        params = _C.KernelParams(_C.ALIGN, _C.FLOAT32, shape, (0, 0, 0, 0), 0, 0)
        params.style_count = style_count
        shared_bytes, thread_count = ctypes.c_int(), ctypes.c_int()
        is_supported = self.library.get_block_resources(
            ctypes.c_void_p(params.address),
            self.max_shared_bytes,
            *map(ctypes.byref, (shared_bytes, thread_count)),
        )
        return (shared_bytes.value, thread_count.value) if is_supported else None

    def supports_input(self, x, style_count):
        return self.get_block_resources(x.shape, style_count) is not None

    def launch_kernel(self, params):
        status = self.library.emulate_launch(
            ctypes.c_void_p(params.address), self.max_shared_bytes, self.resident_block_count, self.order
        )
        assert LAUNCH_ERRORS[status] is None, LAUNCH_ERRORS[status]
