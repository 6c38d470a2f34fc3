"""Sweeps over methods, sources, seeds and settings, and their reports.

`sweeps` plans and executes runs. `launchers` decides where they execute, and `reports` reads their results;
both import only `sweeps`. `runner` connects the planned runs to a launcher.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from promea.config.settings import Alignment, TrainConfig, parse_config, parse_with_runtime
from promea.errors import require
from promea.experiments.launchers import check_launcher
from promea.experiments.sweeps.config import AXIS_FLAGS, LaunchConfig, SweepConfig

if TYPE_CHECKING:
    from promea.experiments.reports.report import Report
    from promea.experiments.runner import SweepStatus


def sweep(data: str | Path, out: str | Path, **settings: Any) -> "SweepStatus":
    """Train and score every requested run that `out` does not contain yet.

    Args:
        data: a dataset with at least two domains.
        out: the sweep's directory. Finished runs are skipped, and stopped or failed ones are resumed.
        **settings: the options of `promea sweep`, with underscores for hyphens.

    Returns:
        The run directories: `finished` is a list, and `failed` maps each to its error message.

    Raises:
        PromeaError: if a setting or the dataset is invalid. A failed run raises nothing.
    """
    for name in AXIS_FLAGS.keys() & settings.keys():
        require(f"{name}s" not in settings, f"give {name}={settings[name]!r} or {name}s, not both")
        if name != "source":  # several sources are trained on together, as in `train`
            settings[f"{name}s"] = [settings.pop(name)]
    config, launch = _pop_config(SweepConfig, settings), _pop_config(LaunchConfig, settings)
    train_config, runtime = parse_with_runtime(settings, TrainConfig)
    variants, out = config.select_variants(), Path(out)
    require(out.is_dir() or not out.exists(), f"--out must be a directory, but {str(out)!r} is a file")
    check_launcher(launch.launcher)
    from promea.experiments.runner import run_sweep  # imports torch, so the checks above come first

    return run_sweep(Path(data), out, config, variants, launch, train_config, runtime)


def report(
    folder: str | Path,
    out: str | Path | None = None,
    *,
    alignment: Alignment | None = None,
    baseline: str | None = None,
    oracle: bool = False,
    names: Mapping[str, str] | None = None,
) -> "Report":
    """Read the results of a sweep.

    Args:
        folder: the `out` of a sweep, or the directory of one of its runs.
        out: if given, the directory into which the HTML, Markdown, LaTeX and CSV files are written.
        alignment: the mode whose stored scores are reported. A model without it keeps its default mode.
        baseline: the method that gains are measured against. By default "erm".
        oracle: select grid points on the targets instead of on source validation. Tables then say so.
        names: display names for the LaTeX tables and the figures, by method, row, domain or dataset.

    Returns:
        The report. Its `to_dict()` returns what `promea report --json` prints.

    Raises:
        PromeaError: if `folder` has no result or a corrupt one, if no run has the mode `alignment`, or if
            writing would replace a file that was edited or that no report wrote.
    """
    from promea.experiments.reports.report import read_report

    sweep_report = read_report(Path(folder), alignment, baseline, oracle, names or {})
    if out is not None:
        sweep_report.write_files(Path(out))
    return sweep_report


def _pop_config(config_type: Any, values: dict[str, Any]) -> Any:
    fields = {name: values.pop(name) for name in config_type.__dataclass_fields__ if name in values}
    return parse_config(config_type, fields, "setting")
