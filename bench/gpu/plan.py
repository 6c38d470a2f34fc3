"""The stages of `python -m bench.gpu`."""

import argparse
import itertools
import shlex
from pathlib import Path
from typing import NamedTuple

from bench.results import ROOT

BUILD = ROOT / "build"
PACKAGES = BUILD / "gpu-packages"
WHEELHOUSE = ROOT / "wheelhouse"
BACKBONES = ("resnet18", "clip", "dinov2")
OPERATORS = ("recombine", "mix_recombine", "align")


class Stage(NamedTuple):
    name: str
    arguments: list[str]
    """The arguments of the Python interpreter."""
    has_timeout: bool = True


def plan_stages(options: argparse.Namespace, scratch: Path, core_count: int) -> list[list[Stage]]:
    """Return groups that run in order. The stages of one group run concurrently: see `bench.timing_lock`."""
    pytest = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    common = [f"--device={options.device}", f"--scale={options.scale}", f"--results={options.results}"]
    data = [f"--data={options.data.resolve()}"] if options.data else []
    workers = [f"--numprocesses={max(1, core_count // 4)}", "--dist=load"]

    def create_stage(name: str, selection: str, *arguments: str) -> Stage:
        return Stage(name, [*pytest, f"bench/{selection}", *arguments, "--no-models", *common, *data])

    setup = [Stage("build", ["setup.py", "build_ext", "--inplace"])]
    if wheels := sorted(map(str, WHEELHOUSE.glob("*.whl"))):
        pip = ["-m", "pip", "install", "--no-index", "--no-deps", "--upgrade", f"--target={PACKAGES}"]
        setup.insert(0, Stage("packages", [*pip, *wheels]))
    # These hold the shared lock and much GPU memory until they end, so no timed stage runs beside them.
    checks = [
        Stage("tests", [*pytest, "tests", "-m", "gpu", "--continue-on-collection-errors", *workers]),
        create_stage("methods", "test_method_commands.py", *workers),
    ]
    networks = [
        create_stage("paper step", "test_training.py::test_paper_step"),
        *(
            create_stage(f"{job} {backbone}", f"test_backbone_families.py::test_{job}[{backbone}]")
            for job, backbone in itertools.product(("training", "prediction"), BACKBONES)
        ),
        create_stage("decoding", "test_data.py::test_decoding"),
        create_stage("commands", "test_commands.py", "-k", "first_prediction or predict_command"),
    ]
    shapes = ["2x3x32x32"] if options.scale == "smoke" else ["16x3x224x224", "256x3x224x224"]
    operators = [
        create_stage(f"operator {name} {shape}", "test_operators.py", "-k", f"[{shape}-{name}-")
        for name, shape in itertools.product(OPERATORS, shapes)
    ]
    groups = [*([stage] for stage in setup), operators, networks, checks]
    if options.weights:
        scoring = ["-m", "bench.gpu.scoring", *common, *data, f"--runs={scratch / 'runs'}"]
        if options.prepared_styles:
            scoring.append(f"--prepared-styles={options.prepared_styles.resolve()}")
        scoring += [f"--weights={options.weights.resolve()}", *shlex.split(options.train_options)]
        groups.append([Stage("scores", scoring, has_timeout=False)])
    return groups
