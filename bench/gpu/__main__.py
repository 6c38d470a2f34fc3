"""Build, test and time promea on this machine's GPU, with no network, and write one result file.

Stages set up concurrently, and each is timed alone. One that fails or times out is recorded with the cases
that it finished. Logs are in build/gpu-logs. Weights are random, except in the stage `scores`, which trains
the `paper` recipe from each domain of --data. Its prompts learn only with --train-options="--clip-weights
FILE --language-model DIR" in the place of --prepared-styles.
"""

import argparse
import fnmatch
import itertools
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench import results, timing_lock
from bench.gpu.plan import BUILD, PACKAGES, Stage, plan_stages
from bench.gpu.stages import GRACE_SECONDS, run_stage
from bench.harness import SCALES
from bench.machine import describe_machine, describe_run, get_result_path

START_TIME = time.monotonic()
LOGS = BUILD / "gpu-logs"
GPU_GB_PER_STAGE = 7


def create_environment(scratch: Path, device: torch.device) -> dict[str, str]:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(PACKAGES), os.environ.get("PYTHONPATH")])),
        "PROMEA_CACHE": str(scratch / "cache"),
        "TMPDIR": str(scratch),  # A stage that times out cannot remove its files.
        "TORCHINDUCTOR_CACHE_DIR": str(BUILD / "compiled"),
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
    }
    if device.type == "cuda":
        # Each process would otherwise start a compile worker for every core.
        environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
        environment.setdefault("CUDAARCHS", "{}{}-real".format(*torch.cuda.get_device_capability(device)))
    return environment


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "--device", type=torch.device, default="cuda", help="cuda:N, or cpu for a dry run without a GPU"
    )
    add_argument("--scale", choices=SCALES, help="default: smoke for a dry run")
    add_argument(
        "--minutes", type=float, default=7.8, help="timeout of all stages but `scores` (default: 7.8)"
    )
    add_argument(
        "--only", nargs="+", default=["*"], metavar="PATTERN", help="run the stages with matching names"
    )
    add_argument(
        "--results", type=Path, help="the file to write (default: named after the GPU, in bench/results)"
    )
    add_argument("--data", type=Path, help="a directory of domains, for the timings and the stage `scores`")
    add_argument(
        "--weights", type=Path, help="ResNet-18's pretrained weights. With --data, adds the stage `scores`"
    )
    add_argument(
        "--prepared-styles", type=Path, help="a directory with DOMAIN.safetensors from `promea styles`"
    )
    add_argument(
        "--train-options", default="", help="further options of `promea train` for `scores`, as one string"
    )
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; use --device cpu for a dry run without one")
    if not (options.data and options.weights) and (options.weights or options.prepared_styles):
        parser.error("the stage `scores` needs both --data and --weights")
    return options


def main() -> int:
    options = parse_arguments()
    is_dry_run = options.device.type == "cpu"
    options.scale = options.scale or ("smoke" if is_dry_run else "default")
    machine = describe_machine(options.device)
    run = describe_run("python -m bench.gpu", sys.argv[1:]) | {"scale": options.scale}
    options.results = (options.results or get_result_path(machine, "rehearsal" * is_dry_run)).resolve()
    process_count = max(1, min(machine["cores"], int(machine.get("memory_gb", 0) // GPU_GB_PER_STAGE)))
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir(parents=True)

    def run_and_record(stage: Stage, lock_descriptor: int) -> str:
        timeout = 60 * options.minutes - (time.monotonic() - START_TIME) if stage.has_timeout else None
        result = {"status": "timed out", "reason": "no time was left to start it"}
        try:
            if timeout is None or timeout > 2 * GRACE_SECONDS:
                log = LOGS / f"{stage.name}.log"
                result = run_stage(stage.arguments, timeout, environment, log, lock_descriptor)
        finally:
            os.close(lock_descriptor)
        results.merge_results(options.results, machine, run, "stages", {stage.name: result})
        details = "".join(f"\n    {key}: {value}" for key, value in result.items() if key != "status")
        print(
            f"[{time.monotonic() - START_TIME:3.0f} s] {stage.name}: {result['status']}{details}", flush=True
        )
        return result["status"]

    statuses: list[str] = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(process_count) as pool:
        environment = create_environment(Path(scratch), options.device)
        for group in plan_stages(options, Path(scratch), machine["cores"]):
            selected = [
                stage
                for stage in group
                if any(fnmatch.fnmatch(stage.name, pattern) for pattern in options.only)
            ]
            for stages in itertools.batched(selected, process_count):
                locks = [timing_lock.open_shared_lock(Path(scratch, "lock")) for _ in stages]
                statuses += pool.map(run_and_record, stages, locks)
    if not statuses:
        sys.exit(f"no stage matches --only {' '.join(options.only)}")
    print(f"Results: {options.results}\nLogs: {LOGS}")
    return int(any(status in ("failed", "timed out") for status in statuses))


if __name__ == "__main__":
    sys.exit(main())
