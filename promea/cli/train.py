"""promea train"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from promea.cli.parsing import DataArgument, parse_command
from promea.cli.process_setup import prepare_process
from promea.cli.training_options import TrainingCommand
from promea.config.settings import TrainConfig, parse_with_runtime
from promea.utils.progress import log


@dataclass(frozen=True)
class TrainCommand(TrainingCommand):
    data: DataArgument
    out: Annotated[Path, tyro.conf.arg(metavar="RUN")]
    """The run directory. The same command with the same directory resumes the run."""


def main(arguments: Sequence[str]) -> None:
    command = parse_command(TrainCommand, "train", arguments)
    values = command.merge_options(arguments)
    config, runtime = parse_with_runtime(values, TrainConfig)

    prepare_process()
    from promea.engine.run import run_training

    run_training(
        command.data,
        command.out,
        config,
        runtime,
        selects_backbone=True,
        keep_recorded_method="method" not in values,
    )
    log.info("The model is in %s", command.out)
