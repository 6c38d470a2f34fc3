"""promea demo"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from promea.cli.parsing import parse_command
from promea.cli.process_setup import prepare_process
from promea.cli.text_tables import format_table
from promea.config.settings import RuntimeConfig, TrainConfig
from promea.utils.progress import log


@dataclass(frozen=True)
class DemoCommand:
    runtime: RuntimeConfig
    out: Annotated[Path, tyro.conf.arg(metavar="DIR")] = Path("promea-demo")
    """Where the drawn images and the two runs go."""


def run(arguments: Sequence[str]) -> int:
    command = parse_command(DemoCommand, "demo", arguments)
    prepare_process()
    from promea.data.shapes_dataset import SOURCE_DOMAIN, check_shapes_directory, generate_shapes_dataset
    from promea.engine.run import run_training
    from promea.evaluation.evaluator import evaluate_run

    data = command.out / "shapes"
    check_shapes_directory(data)
    log.info("Drawing images in %s", data)
    generate_shapes_dataset(data)
    results = []
    for method in ("erm", "promea"):
        run_training(
            data,
            command.out / method,
            TrainConfig(source=SOURCE_DOMAIN, method=method, recipe="quick"),
            command.runtime,
        )
        results.append(evaluate_run(command.out / method, data, None, None, command.runtime))

    targets = results[0].targets
    rows = [
        [r.method, *(r.domains[name].accuracy for name in (SOURCE_DOMAIN, *targets)), r.target_mean]
        for r in results
    ]
    print(f"\nAccuracy in percent after training on {SOURCE_DOMAIN} alone\n")
    print("\n".join(format_table(["method", f"{SOURCE_DOMAIN} (held out)", *targets, "unseen mean"], rows)))
    return 0
