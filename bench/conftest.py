"""Options and fixtures of the benchmark suite. A benchmark is a test that calls `run_benchmark` once:

    def test_recombine(run_benchmark, device, scale):
        run_benchmark("recombine", {"shape": (16, 3, 224, 224), "ndim": 2, "backward": False},
                      {"promea": ..., "torch.fft": ..., "torch.fft compiled": ..., "limit": ...},
                      check=create_agreement_check(1e-4), work={"images": 16, "bytes": ...}, seconds=0.5)

The report selects an operator case's targets by those three parameters. The names of cases and
implementations are keys in the stored result files. There, "limit" names the upper bound, and "stock" the
eager baseline.
"""

import copy
import gc
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest
import torch

from bench import results
from bench.harness import SCALES, Check, Implementations, Scale, time_interleaved
from bench.machine import AVX2_ONLY, describe_machine, describe_run, get_result_path

Recorder = Callable[[str, dict[str, results.Record]], None]


def pytest_addoption(parser: pytest.Parser) -> None:
    add_option = parser.getgroup("promea benchmarks").addoption
    add_option("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add_option("--data", type=Path, help="a directory of domains, such as PACS (default: generated images)")
    add_option("--scale", choices=SCALES, default="default", help="smoke only checks that the cases run")
    add_option("--image-size", type=int, help="the image size of the shared models (default: 224)")
    add_option("--no-models", action="store_true", help="use random weights, and download nothing")
    add_option("--isa", choices=["avx2"], help="restrict promea and the baselines to this instruction set")
    add_option("--runtime-python", help="a Python with openvino, nncf, onnxruntime and pillow")
    add_option(
        "--results", type=Path, help="the file to merge into (default: this machine's, in bench/results)"
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--isa"):
        # Each library reads its variable at its first computation, which has not run yet.
        os.environ.update(AVX2_ONLY)
        # torch.compile would load cached code for another vector width, and compute incorrect sums.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(results.ROOT / "build" / "compiled-avx2")
        if (capability := torch.backends.cpu.get_cpu_capability()) != "AVX2":
            raise pytest.UsageError(
                f"--isa avx2 needs an x86 processor with AVX2, but torch uses {capability}"
            )


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> torch.device:
    name = pytestconfig.getoption("--device")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    resolved_device = torch.empty(0, device=name).device
    if resolved_device.type == "cuda":
        torch.cuda.set_device(resolved_device)
    return resolved_device


@pytest.fixture(scope="session")
def scale(pytestconfig: pytest.Config) -> Scale:
    return Scale(pytestconfig.getoption("--scale"))


@pytest.fixture(scope="session")
def record_results(pytestconfig: pytest.Config, device: torch.device, scale: Scale) -> Recorder:
    """A function that writes entries immediately, so that an interrupted run keeps its measurements."""
    machine = describe_machine(device)
    run = describe_run("pytest", pytestconfig.invocation_params.args) | {"scale": scale.name}
    path = pytestconfig.getoption("--results") or (
        None if scale.name == "smoke" else get_result_path(machine)
    )

    def merge_entries(section: str, entries: dict[str, results.Record]) -> None:
        if path:
            results.merge_results(path, machine, run, section, entries)

    return merge_entries


@pytest.fixture(scope="session")
def workload(pytestconfig: pytest.Config, device: torch.device, scale: Scale) -> Iterator[Any]:
    from bench.workload import Workload  # It imports timm and torchvision, which the operators do not need.

    use_pretrained = not pytestconfig.getoption("--no-models")
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROMEA_CACHE", f"{scratch}/cache")
        data, image_size = pytestconfig.getoption("--data"), pytestconfig.getoption("--image-size")
        yield Workload(data, image_size, use_pretrained, device, scale, Path(scratch))


@pytest.fixture
def run_benchmark(
    benchmark: Any, device: torch.device, scale: Scale, record_results: Recorder
) -> Iterator[Callable]:
    def run_case(
        case: str,
        parameters: results.Record,
        implementations: Implementations,
        *,
        check: Check | None = None,
        work: Mapping[str, float] | None = None,
        seconds: float = 1.0,
        rounds: int = 5,
        warmup: int = 1,
        processes: bool = False,
        notes: results.Record | None = None,
    ) -> None:
        """Time "promea", its baselines and the upper bound "limit". See `time_interleaved`.

        `work` is the work per call, such as {"images": 16}. `seconds` (the total of all implementations)
        and `rounds` apply at the default scale. `notes` is read after the last call.
        """
        timings = time_interleaved(
            implementations,
            device,
            seconds=seconds * scale.select_value(0, 1, 4),
            rounds=scale.select_value(1, rounds, 2 * rounds + 1),
            warmup=warmup,
            check=check,
            processes=processes,
        )
        key = results.format_case_key(case, parameters)
        entry = results.create_case_entry(case, parameters, dict(work or {}), bool(check), timings)
        record_results("cases", {key: entry | ({"notes": notes} if notes else {})})

        # pytest-benchmark times one callable per test, so each implementation gets a copy of the fixture.
        benchmark._mode = "interleaved"
        for name, timing in timings.items():
            row = copy.copy(benchmark)
            row.name, row.fullname, row.group = name, f"{benchmark.fullname}::{name}", key
            row.extra_info = {"cold": timing.cold, **(work or {})}
            statistics = row._make_stats(iterations=1)
            for sample in timing.samples:
                statistics.update(sample)

    torch.manual_seed(0)
    yield run_case
    # Dynamo compiles a function for eight shapes at most, and then runs it eagerly.
    torch.compiler.reset()
    gc.collect()  # terminates the DataLoaders' workers
