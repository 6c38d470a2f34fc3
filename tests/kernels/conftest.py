import functools

import pytest

from tests.kernels.harness import create_worker, run_on_backend

TRITON_TARGETS = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="session")
def interpreter_runner():
    """A function that runs a check in Triton's interpreter."""
    pytest.importorskip("triton")
    with create_worker(TRITON_INTERPRET="1") as pool:
        yield lambda *arguments: pool.submit(run_on_backend, "triton", "cpu", *arguments).result()


def create_runner(request):
    if request.param == "interpreter":
        return request.getfixturevalue("interpreter_runner")
    if request.param == "cuda":
        return functools.partial(run_on_backend, "triton", "cuda")
    return functools.partial(run_on_backend, request.param, "cpu")


@pytest.fixture(params=TRITON_TARGETS)
def triton_runner(request):
    return create_runner(request)


@pytest.fixture(params=["torch", "cpu", *TRITON_TARGETS])
def backend_runner(request):
    return create_runner(request)
