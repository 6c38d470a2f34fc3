"""Execute one job in this process: train its model, score it, and write its result."""

import json
import logging
import shutil
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace

from promea.data.loading.pixel_limits import raise_pillow_limit
from promea.engine.metrics import Scores
from promea.engine.run import run_training
from promea.engine.run_directory import CHECKPOINT_FILE, METRICS_FILE, RECORD_FILE
from promea.errors import PromeaError, format_unreadable_report, get_first_line, require
from promea.evaluation.evaluator import TargetScorer, evaluate_modes
from promea.evaluation.zero_shot import evaluate_zero_shot
from promea.experiments.sweeps.jobs import Job, JobResult
from promea.experiments.sweeps.precision import read_training_precision, record_cluster_precision
from promea.experiments.sweeps.results import LOG_FILE, RESULT_FILE, STATE_DIRECTORY, RunResult, read_result
from promea.formats.documents import read_document
from promea.formats.run import RunRecord, ValidationRecord
from promea.formats.sweep import CurvePoint, ScoresRecord, TargetCurve, TrainingRecord, ValidationPoint
from promea.models.classifier import Classifier
from promea.models.serialization import MANIFEST_FILE, WEIGHTS_FILE, load_aligner
from promea.runtime.environment import get_library_versions
from promea.utils.progress import log
from promea.utils.storage import write_atomically, write_json

CURVE_FILE = "target_curve.json"
CURVE_IMAGES_PER_DOMAIN = 256


def execute_job(job: Job) -> JobResult:
    """The entry point of every worker. A failure is recorded and returned; only an interrupt is raised."""
    raise_pillow_limit()
    if not (job.directory.parent / STATE_DIRECTORY).is_dir():
        return JobResult(job, job.unshared_directory_error)
    if job.run.description.precision is None:
        try:
            record_cluster_precision(job.precision_path, job.runtime)
        except PromeaError as error:
            return JobResult.from_crash(job, str(error))
        job = job.with_cluster_precision()
    with job.try_lock() as is_acquired:
        if not is_acquired or job.is_done(result := read_result(job.directory)):
            return JobResult(job, is_locked=not is_acquired)
        with _redirect_output(job.directory / LOG_FILE):
            try:
                _complete_run(job, result)
            except Exception as error:
                traceback.print_exc()
                is_expected = isinstance(error, PromeaError | OSError)
                message = str(error) if is_expected else f"{type(error).__name__}: {get_first_line(error)}"
                job.record_failure(message)
                return JobResult(job, message, crashed=not is_expected)
            finally:
                if "torch._dynamo" in sys.modules:  # Dynamo would keep every run's graphs and their tensors
                    torch.compiler.reset()
    return JobResult(job)


def _complete_run(job: Job, result: RunResult | None) -> None:
    job.run.check_unchanged()
    actual, expected = read_training_precision(job.directory), job.run.description.precision
    message = f"another sweep has trained this run in {actual}, not in {expected}: start the sweep again"
    require(actual in (None, expected), message)
    if result is None or not job.has_valid_scores(result):
        stale = result if result and result.error is None else None
        result = _train_and_score(job, stale) if job.run.identity else _score_zero_shot(job)
        if stale:
            _copy_file(job.directory / RESULT_FILE, job.directory / "result.superseded.json")
        result = replace(result, versions=get_library_versions())
        result.write_file(job.directory)
    if not job.is_done(result):
        # The run was trained without a curve. Its model and scores are kept, and a repeat records the curve.
        _train_model(job, repeat_directory := job.directory / "repeat")
        replace(result, target_curve=_read_target_curve(repeat_directory)).write_file(job.directory)
        shutil.rmtree(repeat_directory)


def _train_and_score(job: Job, stale: RunResult | None) -> RunResult:
    """Train only if there is no saved model. `stale` is a result whose scores may include duplicates."""
    run, settings, directory = job.run, job.run.settings, job.directory
    _copy_equivalent_model(job)
    if (directory / MANIFEST_FILE).exists():
        log.info("%s is already finished, so its model is only scored", directory)
        training = stale.training if stale else _summarize_training(directory, cpu_seconds=None)
    else:
        stale, training = None, _summarize_training(directory, _train_model(job, directory))
    count = run.description.target_images
    evaluations = evaluate_modes(
        directory, run.data, None, settings.class_map, job.runtime, images_per_domain=count, table=settings
    )
    default_mode, evaluation = next(iter(evaluations.items()))
    if evaluation.unreadable:
        report = format_unreadable_report(evaluation.unreadable)
        advice = "Repair or remove them, or score without them with --skip-bad-files."
        require(settings.skip_bad_files, f"{report}\n{advice}")
        log.warning(report)
    require(bool(evaluation.targets), "no target domain has a readable image")
    modes = {mode: _serialize_scores(evaluations[mode].domains) for mode in evaluations}
    result = replace(run.description, training=training, default_mode=default_mode, modes=modes)
    if stale and not result.count_excluded_duplicates():  # then the stale curve counted no duplicate either
        return replace(result, target_curve=stale.target_curve)
    return replace(result, target_curve=_read_target_curve(directory))


def _score_zero_shot(job: Job) -> RunResult:
    run, count = job.run, job.run.description.target_images
    scores = evaluate_zero_shot(run.data, run.settings, job.runtime, images_per_domain=count)
    return replace(run.description, modes={"off": _serialize_scores(scores)})


def _copy_equivalent_model(job: Job) -> None:
    source = next((path for path in job.equivalent_runs if (path / MANIFEST_FILE).exists()), None)
    if source and not (job.directory / MANIFEST_FILE).exists():
        for name in (RECORD_FILE, METRICS_FILE, CURVE_FILE, WEIGHTS_FILE, MANIFEST_FILE):
            if (source / name).exists():
                _copy_file(source / name, job.directory / name)


def _copy_file(source: Path, destination: Path) -> None:
    with write_atomically(destination) as temporary:
        shutil.copyfile(source, temporary)


def _train_model(job: Job, directory: Path) -> float | None:
    """Return the CPU time of training and its setup, or None if the run was resumed."""
    data, settings, points = job.run.data, job.run.settings, _read_curve_points(directory)
    scorer, scoring_seconds = None, 0.0

    def record_curve_point(step: int, views: int, classifier: Classifier) -> None:
        nonlocal scorer, scoring_seconds
        scoring_start = time.process_time()
        scorer = scorer or TargetScorer(
            data, settings.class_map, job.runtime, images_per_domain=CURVE_IMAGES_PER_DOMAIN, table=settings
        )
        points[step] = CurvePoint(step, views, _round_values(scorer(classifier)))
        write_json(directory / CURVE_FILE, msgspec.to_builtins(list(points.values())))
        scoring_seconds += time.process_time() - scoring_start

    is_resumed = any((directory / name).exists() for name in (CHECKPOINT_FILE, MANIFEST_FILE))
    callback, start_time = record_curve_point if job.curves else None, time.process_time()
    run_training(data, directory, settings, job.runtime, validation_callback=callback)
    return None if is_resumed else round(time.process_time() - start_time - scoring_seconds, 1)


def _read_curve_points(directory: Path) -> dict[int, CurvePoint]:
    content = json.loads(path.read_bytes()) if (path := directory / CURVE_FILE).exists() else []
    return {point.step: point for point in msgspec.convert(content, list[CurvePoint])}


def _read_target_curve(directory: Path) -> TargetCurve | None:
    """Return None unless every validation has a point."""
    points, steps = _read_curve_points(directory), [row.step for row in _read_validations(directory)]
    is_complete = points.keys() >= set(steps)
    return TargetCurve(CURVE_IMAGES_PER_DOMAIN, [points[step] for step in steps]) if is_complete else None


def _read_validations(directory: Path) -> list[ValidationRecord]:
    lines = (directory / METRICS_FILE).read_text().splitlines()
    return [msgspec.convert(json.loads(line), ValidationRecord) for line in lines]


def _summarize_training(directory: Path, cpu_seconds: float | None) -> TrainingRecord:
    record, validations = read_document(RunRecord, directory / RECORD_FILE), _read_validations(directory)
    views_per_step, points = record.plan.images_per_step * record.plan.views_per_image, []
    for row in validations:
        loss, accuracy = round(row.loss, 4), round(row.validation_accuracy, 3)
        points.append(ValidationPoint(row.step, round(row.step * views_per_step), loss, accuracy))
    return TrainingRecord(
        views=round(record.plan.steps * views_per_step),
        steps=record.plan.steps,
        seconds=validations[-1].seconds,
        cpu_seconds=cpu_seconds,
        hardware=record.machine.hardware,
        processor=torch.cpu.get_capabilities().get("cpu_name"),
        threads=torch.get_num_threads(),
        compiled=record.machine.compiled,
        styles=list(aligner.config.style_names) if (aligner := load_aligner(directory)) else [],
        selected_step=next(row.step for row in validations if row.selected),
        validation=points,
    )


def _serialize_scores(domains: Mapping[str, Scores]) -> dict[str, ScoresRecord]:
    return {
        name: ScoresRecord(
            images=scores.images,
            excluded_duplicates=getattr(scores, "excluded_duplicates", 0),  # zero-shot CLIP has no source
            accuracy=round(scores.accuracy, 3),
            class_mean=round(scores.class_mean, 3),
            classes=_round_values(scores.classes),
            gate_aligned=getattr(scores, "gate_aligned", None),
        )
        for name, scores in domains.items()
    }


def _round_values(accuracies: Mapping[str, float]) -> dict[str, float]:
    return {name: round(accuracy, 3) for name, accuracy in accuracies.items()}


@contextmanager
def _redirect_output(path: Path) -> Iterator[None]:
    with path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace") as file:
        handler, level = logging.StreamHandler(file), log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        try:
            with redirect_stdout(file), redirect_stderr(file):
                yield
        finally:
            log.removeHandler(handler)
            log.setLevel(level)
