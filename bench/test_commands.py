"""End-to-end commands. Each call starts a new process, so start-up time and peak memory are measured."""

import csv
import json
import tempfile
from pathlib import Path

import pytest
import torch

import promea
from bench.baselines import eager
from bench.processes import format_flags, run_python


@pytest.fixture
def benchmark_commands(run_benchmark, workload):
    def run_case(case, parameters, commands, notes=None, **options):
        peak_gb = dict.fromkeys(commands, 0.0)

        def run_command(name):
            result = commands[name]()
            peak_gb[name] = max(peak_gb[name], result.peak_gb)
            return result.stdout

        implementations = {name: lambda name=name: run_command(name) for name in commands}
        notes = workload.notes | {"peak_gb": peak_gb} | (notes or {})
        run_benchmark(
            case, parameters, implementations, notes=notes, **{"processes": True, "seconds": 0} | options
        )

    return run_case


@pytest.fixture
def run_baseline_script(workload, tmp_path):
    network = workload.create_baseline_network(
        promea.load(workload.run_directory, device="cpu").classifier.network
    )
    torch.save(network.cpu().state_dict(), tmp_path / "weights.pt")
    common = format_flags(
        weights=tmp_path / "weights.pt", device=workload.device, image_size=workload.image_size
    )
    return lambda *arguments: run_python("-m", "bench.baselines.eager", *arguments, *common)


def run_train_command(workload, cache=None, **overrides):
    with tempfile.TemporaryDirectory(dir=workload.scratch) as output_directory:
        return run_python(
            "-m",
            "promea",
            "train",
            workload.data,
            *format_flags(**workload.create_settings(out=output_directory, **overrides)),
            cache=cache,
        )


def run_inference_command(workload, command, *arguments):
    options = format_flags(alignment="gate", device=workload.device)
    return run_python("-m", "promea", command, workload.run_directory, *arguments, *options)


def get_round_count(image_count):
    return 2 if image_count < 5000 else 1


def test_help(benchmark_commands):
    commands = {
        "promea": lambda: run_python("-m", "promea", "--help"),
        "limit": lambda: run_python("-c", "pass"),
    }
    benchmark_commands("promea --help", {}, commands, rounds=9)


def test_first_prediction(benchmark_commands, workload):
    script = (
        "import sys, promea; _, run, device, image = sys.argv; "
        "print(promea.load(run, device=device).predict(image)[0].label)"
    )
    arguments = (workload.run_directory, workload.device, workload.paths[0])
    commands = {
        "promea": lambda: run_python("-c", script, *arguments),
        "import torch": lambda: run_python("-c", "import torch"),
    }

    def check(outputs):
        assert outputs["promea"].strip() in workload.files.classes

    benchmark_commands("first prediction", {"size": workload.image_size}, commands, check=check, rounds=3)


def test_predict_command(benchmark_commands, workload, run_baseline_script):
    commands = {
        "promea": lambda: run_inference_command(workload, "predict", *workload.domain_directories),
        "stock fp32": lambda: run_baseline_script("predict", *workload.domain_directories),
    }

    def check(outputs):
        for output in outputs.values():
            labeled = [row["path"] for row in csv.DictReader(output.splitlines()) if row["label"]]
            assert sorted(labeled) == sorted(workload.paths)

    image_count = len(workload.paths)
    parameters = {"size": workload.image_size, "data": workload.data_name, "images": image_count}
    benchmark_commands(
        "promea predict",
        parameters,
        commands,
        check=check,
        work={"images": image_count},
        rounds=get_round_count(image_count),
    )


def test_evaluate_command(benchmark_commands, workload, run_baseline_script):
    """The baseline scores only the target domains; promea also scores the source's held-out images."""
    targets = [
        directory for directory in workload.domain_directories if directory != workload.source_directory
    ]
    commands = {
        "promea": lambda: run_inference_command(workload, "evaluate", workload.data, "--json"),
        "stock fp32": lambda: run_baseline_script("evaluate", *targets),
    }
    work = {}

    def check(outputs):
        actual, expected = (json.loads(output)["domains"] for output in outputs.values())
        assert all(actual[name]["images"] == scores["images"] for name, scores in expected.items())
        work["images"] = sum(scores["images"] for scores in expected.values())

    parameters = {"size": workload.image_size, "data": workload.data_name}
    benchmark_commands(
        "promea evaluate",
        parameters,
        commands,
        check=check,
        work=work,
        rounds=get_round_count(len(workload.paths)),
    )


def test_second_run(benchmark_commands, workload):
    """One step with --compile on: from an empty cache, and then with the populated cache."""
    caches, rebuilt = [], {}

    def train_one_step():
        return run_train_command(workload, caches[-1], recipe="paper", steps=1, set="warm_up=0", compile="on")

    def list_cache_files():
        patterns = {"compiled files": ("*.so", "*.cubin"), "calibrations": ("calibration/*",)}
        return {
            file_type: {(path, path.stat().st_ino) for pattern in globs for path in caches[-1].rglob(pattern)}
            for file_type, globs in patterns.items()
        }

    def run_with_empty_cache():
        caches.append(Path(tempfile.mkdtemp(dir=workload.scratch)))
        return train_one_step()

    def run_with_populated_cache():
        initial_files, result = list_cache_files(), train_one_step()
        rebuilt.update(
            {
                file_type: [len(files - initial_files[file_type]), len(files)]
                for file_type, files in list_cache_files().items()
            }
        )
        return result

    commands = {"empty cache": run_with_empty_cache, "promea": run_with_populated_cache}
    parameters = {"size": workload.image_size, "prompts": "learned"}
    benchmark_commands("second run", parameters, commands, notes={"remade": rebuilt}, rounds=1)


def test_train_command(benchmark_commands, workload, run_baseline_script, device, scale, tmp_path):
    """ProMEA against ERM at equal views. Only the cold call decodes images and estimates the Jacobian."""
    steps = scale.select_value(2, 15, 100) * (40 if device.type == "cuda" else 1)
    commands = {
        "promea": lambda: run_train_command(
            workload, tmp_path / "cache", steps=steps, batch_size=eager.TRAINING_BATCH_SIZE
        ),
        "stock ERM": lambda: run_baseline_script(
            "train", workload.source_directory, *format_flags(steps=steps, out=tmp_path / "out.pt")
        ),
    }
    parameters = {"size": workload.image_size, "data": workload.data_name, "steps": steps}
    work = {"views": steps * eager.TRAINING_BATCH_SIZE}
    benchmark_commands("promea train", parameters, commands, work=work, processes=False, warmup=0, rounds=1)
