"""Train from each domain in turn, and record the time and the accuracy in every alignment mode.

Options that are not listed here go to `promea train`.
"""

import argparse
import sys
import time
from pathlib import Path

import torch

from bench import results
from bench.machine import describe_machine, describe_run
from promea.cli import main as run_command
from promea.config.settings import RuntimeConfig
from promea.data.layouts.detection import read_data
from promea.engine.run_directory import RunDirectory
from promea.evaluation.evaluator import evaluate_modes


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.gpu.scoring", description=__doc__, allow_abbrev=False)
    for name in ("--data", "--runs", "--results"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--scale", default="default")
    parser.add_argument("--method", default="promea")
    parser.add_argument("--recipe", default="paper")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--sources", nargs="+", help="default: every domain")
    parser.add_argument("--prepared-styles", type=Path, help="a directory with DOMAIN.safetensors")
    options, train_options = parser.parse_known_args()
    machine = describe_machine(options.device)
    run = describe_run("python -m bench.gpu.scoring", sys.argv[1:]) | {"scale": options.scale}
    if options.scale == "smoke":
        train_options += ["--steps=4", "--image-size=32"]

    for source in options.sources or read_data(options.data, None).domain_names:
        parameters = {name: getattr(options, name) for name in ("method", "recipe", "seed")} | {
            "source": source
        }
        directory = options.runs / "-".join(parameters.values())
        arguments = [f"--{name}={value}" for name, value in parameters.items()]
        if options.prepared_styles:
            arguments.append(f"--prepared-styles={options.prepared_styles / source}.safetensors")
        arguments += [f"--out={directory}", f"--device={options.device}", *train_options]
        start_time = time.monotonic()
        if status := run_command(["train", str(options.data), *arguments]):
            sys.exit(status)
        seconds = time.monotonic() - start_time
        evaluations = evaluate_modes(
            directory, options.data, None, None, RuntimeConfig(device=str(options.device))
        )
        record = RunDirectory(directory).read_record()
        assert record is not None
        parameters = {"data": options.data.name, **parameters}
        entry = {
            "parameters": parameters,
            "prepared_styles": bool(options.prepared_styles),
            "steps": record.plan.steps,
            "compiled": record.machine.compiled,
            "training_seconds": seconds,
            "target_mean": {mode: result.target_mean for mode, result in evaluations.items()},
            "accuracy": {
                mode: {domain: scores.accuracy for domain, scores in result.domains.items()}
                for mode, result in evaluations.items()
            },
        }
        print(parameters, f"{seconds:.1f} s", entry["target_mean"])
        results.merge_results(
            options.results, machine, run, "scores", {results.format_case_key("run", parameters): entry}
        )


if __name__ == "__main__":
    main()
