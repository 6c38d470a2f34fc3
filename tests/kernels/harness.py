"""Runs a check of the public operators on one backend, in this process or in a worker."""

import importlib
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch

from promea.ops import augment
from promea.ops.augment.backends import REFERENCE_BACKEND, CpuAugmentBackend
from promea.ops.spectral import registration


def create_worker(**environment):
    """Create a process for checks that need TRITON_INTERPRET, which Triton reads only at import."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=_initialize_worker, initargs=(environment,))


def _initialize_worker(environment):
    os.environ.update(environment)
    torch.set_num_threads(1)


def run_on_backend(backend_name, device, check, *arguments):
    """Call `check(device, *arguments)` with a fixed seed and no fallback that could hide a faulty kernel."""
    with ExitStack() as stack:
        if backend_name == "triton":
            from promea.ops.augment.triton_backend import TritonAugmentBackend
            from promea.ops.spectral.triton_backend import load_triton_backend

            augment_backend = TritonAugmentBackend()
            spectral_backend = load_triton_backend(torch.device(device))
            stack.enter_context(
                mock.patch.object(registration, "select_backend", lambda *_: spectral_backend)
            )
        else:
            augment_backend = CpuAugmentBackend() if backend_name == "cpu" else REFERENCE_BACKEND
        stack.enter_context(mock.patch.object(augment, "select_backend", lambda *_: augment_backend))
        torch.manual_seed(0)
        return check(device, *arguments)


def run_with_injected_fault(device, directory, module_name, original, faulty, check, *arguments):
    """Run `check` on a copy of kernels/`module_name`.py in which `faulty` replaces `original`."""
    triton_backend = importlib.import_module(f"promea.ops.{module_name}.triton_backend")
    source = Path(triton_backend.kernels.__file__).read_text()
    if original not in source:
        raise LookupError(f"kernels/{module_name}.py does not contain {original!r}")
    path = directory / f"{module_name}.py"
    path.write_text(source.replace(original, faulty))
    spec = importlib.util.spec_from_file_location(f"faulty_{module_name}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    with mock.patch.object(triton_backend, "kernels", module):
        check(device, *arguments)


def assert_close_to_reference(actual, expected, tolerance):
    """Compare with the float64 tensor `expected`. `tolerance` is relative to its largest magnitude."""
    max_error = tolerance * float(expected.detach().abs().max())
    torch.testing.assert_close(actual.detach().cpu().double(), expected.detach(), rtol=0, atol=max_error)
