import pytest
import torch

from promea import _C
from promea.ops.spectral import backends, registration
from tests.ops.spectral import cuda_emulation
from tests.ops.spectral.reference_check import BACKENDS


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    return cuda_emulation.build_emulator(cuda_emulation.CSRC, tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def set_environment(monkeypatch):
    """A function that sets environment variables and resets backend selection."""

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        backends.reset_backends()

    yield set_variables
    backends.reset_backends()


@pytest.fixture
def use_backend(monkeypatch):
    """A function that makes every operator run on the given backend object."""
    return lambda backend: monkeypatch.setattr(registration, "select_backend", lambda x, style_count: backend)


@pytest.fixture
def poisoned_allocations():
    """Fills uninitialized tensors with NaN, so that a test fails if a kernel does not write an output."""
    # `torch.use_deterministic_algorithms` would import the compiler.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture(params=[*BACKENDS, "emulated-cuda"])
def device(request, set_environment, use_backend, poisoned_allocations):
    """Forces each backend in turn, and returns its device."""
    name, _, instruction_set = request.param.partition(":")
    if name == "emulated-cuda":
        use_backend(cuda_emulation.EmulatedBackend(request.getfixturevalue("emulator")))
        return "cpu"
    if name == "cuda" and _C.CUDA_UNAVAILABLE_REASON:
        pytest.skip(_C.CUDA_UNAVAILABLE_REASON)
    device = "cuda" if name in ("cuda", "triton") else "cpu"
    set_environment(PROMEA_BACKEND=name, PROMEA_ISA=instruction_set)
    assert dict(backends.get_backend_statuses(device))[name].startswith("in use")
    return device
