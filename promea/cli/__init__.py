"""The `promea` command: argument parsing and printing only."""

import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence

from promea import __version__
from promea.errors import Interrupted, PromeaError, format_names
from promea.utils.partial_files import preserve_interrupts
from promea.utils.progress import log

# Each command's `module:function` in this package, and its description. Only the requested module is
# imported: tyro's subcommands would import all of them, which triples the CPU time of `promea --help`.
COMMANDS = {
    "demo": ("demo:main", "Generate a small dataset, then train and compare ERM and ProMEA on it"),
    "train": ("train:main", "Train on one domain or several, or resume a run"),
    "evaluate": ("evaluate:main", "Score a run on every domain of a dataset"),
    "predict": ("predict:main", "Classify files and directories"),
    "assess": ("adaptation:run_assess", "Estimate a run's accuracy on new images, without labels"),
    "adapt": ("adaptation:run_adapt", "Correct a model for new images, with a few labels or none"),
    "calibrate": ("adaptation:run_calibrate", "Add calibration to a model of an earlier release"),
    "preview": ("preview:main", "Render one image in every learned style, and its aligned view"),
    "export": ("export:main", "Write a run's model as ONNX or torch.export, and verify it"),
    "sweep": ("sweep:main", "Train and score methods x sources x seeds x settings"),
    "report": ("report:main", "Turn a sweep into tables and figures"),
    "data download": ("data:run_download", "Download PACS or OfficeHome"),
    "data check": ("data:run_check", "Show a dataset's domains, classes, splits, duplicates and bad files"),
    "styles": ("styles:main", "Prepare styles for training on a machine without CLIP"),
    "doctor": ("doctor:main", "Show which backends are in use, and why"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments in ([], ["-h"], ["--help"], ["data"], ["data", "-h"], ["data", "--help"]):
        print(_format_overview())
        return 0
    if arguments == ["--version"]:
        print(f"promea {__version__}")
        return 0

    handler = logging.StreamHandler(sys.stderr)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with preserve_interrupts():  # an interrupted import raises ImportError
            return _run_command(arguments)
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Flushing stdout at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (PromeaError, OSError) as error:
        log.error("promea: %s", error)
        return 1
    except KeyboardInterrupt as error:
        log.error("promea: %s", str(error) or "interrupted")
        return 128 + (error.signal_number if isinstance(error, Interrupted) else signal.SIGINT)
    finally:
        log.removeHandler(handler)
        log.propagate = True


def _run_command(arguments: list[str]) -> int:
    for command, (entry_point, _) in COMMANDS.items():
        words = command.split()
        if arguments[: len(words)] == words:
            module_name, function_name = entry_point.split(":")
            function = getattr(importlib.import_module(f"promea.cli.{module_name}"), function_name)
            return function(arguments[len(words) :]) or 0
    raise PromeaError(f"unknown command {' '.join(arguments[:2])!r}; commands: {format_names(COMMANDS)}")


def _format_overview() -> str:
    commands = "\n".join(f"  {name:<15}{description}" for name, (_, description) in COMMANDS.items())
    return (
        "usage: promea COMMAND [options]\n\n"
        "Train an image classifier on one domain so that it generalizes to unseen domains.\n\n"
        f"{commands}\n\n"
        "`promea COMMAND --help` lists a command's options."
    )
