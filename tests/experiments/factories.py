"""Factories for results with specified scores, and for custom method files."""

import msgspec

from promea.experiments.sweeps.results import RunResult
from promea.formats.sweep import (
    CurvePoint,
    DatasetRecord,
    DomainRecord,
    ScoresRecord,
    TargetCurve,
    TrainingRecord,
    ValidationPoint,
)
from promea.utils.storage import hash_json

DOMAIN_SIZES = {"art": 50, "photo": 60, "sketch": 70}
DEFAULT_SETTINGS = {"image_size": 128, "learning_rate": 0.004, "recipe.warm_up": 1 / 3}
PROMEA_OPTIONS = {
    "options.alpha": 0.3,
    "options.beta": 0.5,
    "options.diversity": 0.01,
    "options.warm_up": None,
}

METHOD_TEMPLATE = """
import os, pathlib, signal, time
from promea.methods import erm

class Custom(erm.Erm):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        {statement}
"""


def write_method_file(path, statement="pass"):
    """Write a subclass of ERM whose constructor executes `statement`."""
    path.write_text(METHOD_TEMPLATE.format(statement=statement))
    return str(path)


def write_result(
    out,
    method,
    source,
    seed,
    accuracy,
    *,
    changes=None,
    settings=None,
    recipe="quick",
    target_images=None,
    domains=DOMAIN_SIZES,
    classes=("cat", "dog"),
    version="a",
    source_accuracy=95.0,
    modes=None,
    curve=None,
    error=None,
    revision=1,
    precision="fp32",
    excluded_duplicates=0,
    grid=(),
):
    """Write a result in which every target domain and class scores `accuracy`, plus the mode's offset.

    `modes` maps each alignment mode to its offset. `excluded_duplicates=None` stands for scores that include
    duplicates, as those of format 1 do.
    """
    sources = source.split("+")
    is_trained = method != "zero-shot-clip"
    defaults = DEFAULT_SETTINGS | (PROMEA_OPTIONS if method == "promea" else {})
    domain_records = {name: DomainRecord(count, name + version) for name, count in domains.items()}
    result = RunResult(
        method=method,
        source=source,
        seed=seed,
        recipe=recipe if is_trained else "",
        changes=changes or {},
        settings=defaults | (changes or {}) | (settings or {}) if is_trained else {},
        data=DatasetRecord("toys", list(classes), domain_records),
        target_images=target_images,
        revision=revision,
        precision=precision,
        error=error,
        sources=sources if len(sources) > 1 else [],
        grid=list(grid),
    )
    (directory := out / hash_json([result.to_dict(), excluded_duplicates])[:10]).mkdir(parents=True)

    def create_scores(domain, offset):
        value = source_accuracy if domain in sources else accuracy + offset
        return ScoresRecord(9, excluded_duplicates, value, value, dict.fromkeys(classes, value), None)

    modes = modes or {"off": 0}
    steps = range(1, len(curve or [0]) + 1)
    points = [CurvePoint(step, 99 * step, {"target": value}) for step, value in enumerate(curve or [], 1)]
    training = TrainingRecord(
        views=9600,
        steps=steps[-1],
        seconds=60.0 + seed,
        cpu_seconds=None,
        hardware="CPU (1 threads), float32",
        processor="Test CPU",
        threads=1,
        compiled=False,
        styles=[],
        selected_step=steps[-1],
        validation=[ValidationPoint(step, 99 * step, 0.5, source_accuracy) for step in steps],
    )
    if error is None:
        result = msgspec.structs.replace(
            result,
            training=training if is_trained else None,
            default_mode=next(iter(modes)),
            modes={mode: {name: create_scores(name, modes[mode]) for name in domains} for mode in modes},
            target_curve=TargetCurve(256, points) if curve else None,
        )
    result.write_file(directory)
    return directory
