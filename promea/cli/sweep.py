"""promea sweep"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro

from promea import experiments
from promea.cli.parsing import DataArgument, NameValuePairs, parse_command, parse_list_pairs, parse_pairs
from promea.cli.process_setup import prepare_process
from promea.cli.training_options import HiddenMapping, TrainingCommand
from promea.errors import PromeaError, format_names
from promea.experiments.sweeps.config import LaunchConfig, SweepConfig
from promea.utils.progress import log

GridOption = Annotated[
    tyro.conf.UseAppendAction[list[list[str]]], tyro.conf.arg(metavar="[METHOD:]NAME=V1,V2 ...")
]


@dataclass(frozen=True, kw_only=True)
class SweepOptions(SweepConfig):
    """Which runs to train, and how to score them."""

    grid: HiddenMapping = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class LaunchOptions(LaunchConfig):
    """Where the runs execute."""

    resources: HiddenMapping = field(default_factory=dict)


@dataclass(frozen=True)
class SweepCommand(TrainingCommand):
    data: DataArgument
    out: Annotated[Path, tyro.conf.arg(metavar="DIR")]
    """The sweep's directory. Finished runs in it are not repeated."""
    design: SweepOptions
    launch: LaunchOptions
    grid: GridOption = field(default_factory=list)
    """Try each of these values of a setting or of a method's option, in every combination. With
    METHOD:, for that method alone. The report selects among them on source validation."""
    resources: NameValuePairs = ()
    """Each run's resources on Slurm, such as partition=gpu time=60, or on Ray, such as num_gpus=0.5."""


def main(arguments: Sequence[str]) -> int:
    command = parse_command(SweepCommand, "sweep", arguments)
    grid: dict[str, Any] = {}
    for key, grid_values in parse_list_pairs([pair for pairs in command.grid for pair in pairs]).items():
        method, _, name = key.rpartition(":")
        (grid.setdefault(method, {}) if method else grid)[name] = grid_values
    resources = parse_pairs(command.resources)
    values = command.merge_options(arguments, command.design, command.launch, grid=grid, resources=resources)
    prepare_process()
    try:
        status = experiments.sweep(command.data, command.out, **values)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("stopped; the same command resumes the sweep") from None
    if status.finished:
        alignment = ["--alignment", values["alignment"]] if values.get("alignment") else []
        log.info("For the tables: %s", shlex.join(["promea", "report", str(command.out), *alignment]))
    if status.failed:
        names = format_names((directory.name for directory in status.failed), 5)
        advice = "A run that started has a log in its directory, and the same command retries them."
        raise PromeaError(f"{len(status.failed)} of the runs failed: {names}. {advice}")
    return 0
