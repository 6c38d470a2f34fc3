import dataclasses
import json
import shutil
import socket

import pytest

import promea
from promea import experiments
from promea.cli import main
from promea.experiments.launchers import local
from promea.experiments.sweeps import execution
from promea.experiments.sweeps.results import read_result
from tests.experiments.factories import write_method_file
from tests.support import read_weights, to_cli_arguments


def test_the_commands_agree_with_train_and_evaluate(shapes, prepared_settings, launched, tmp_path, capsys):
    out = tmp_path / "sweep"
    settings = {name: value for name, value in prepared_settings.items() if name != "method"}
    assert main(["sweep", str(shapes), "--out", str(out), "--seeds", "3", *to_cli_arguments(settings)]) == 0
    capsys.readouterr()
    assert main(["report", str(out), "--json", "--no-files"]) == 0
    erm, run = json.loads(capsys.readouterr().out)["runs"]
    assert (erm["method"], run["method"], run["source"], run["seed"]) == ("erm", "promea", "photo", 3)

    promea.train(shapes, tmp_path / "alone", seed=3, **prepared_settings)
    assert read_weights(out / run["folder"]) == read_weights(tmp_path / "alone")
    assert len(run["target_mean_by_alignment"]) == 4 and run["views"] == 72
    for mode in ("off", "blend"):
        expected = promea.evaluate(tmp_path / "alone", shapes, alignment=mode).target_mean
        assert run["target_mean_by_alignment"][mode] == pytest.approx(expected, abs=1e-3)
    text = (out / run["folder"] / "result.json").read_text()
    assert not any(private in text for private in (str(tmp_path.parent), f'"{socket.gethostname()}"'))


def test_results_alone_continue_a_sweep_elsewhere(shapes, tiny, launched, tmp_path):
    (folder,) = experiments.sweep(shapes, tmp_path / "here", methods=["erm"], **tiny).finished
    (copy := tmp_path / "there" / "renamed").mkdir(parents=True)
    result = read_result(folder)
    # As if from a release that did not know this setting.
    older = {name: value for name, value in result.settings.items() if name != "balanced"}
    dataclasses.replace(result, settings=older).write_file(copy)
    data = shutil.copytree(shapes, tmp_path / "data")

    def status(**changes):
        return experiments.sweep(data, tmp_path / "there", methods=["erm"], dry_run=True, **tiny | changes)

    assert status().finished == [copy]
    for changes in ({"balanced": True}, {"steps": 3}, {"recipe": "quick"}, {"target_images": 5}):
        assert not status(**changes).finished
    next((data / "sketch" / "star").iterdir()).unlink()
    assert not status().finished


def test_other_target_images_reuse_the_model(shapes, tiny, launched, tmp_path):
    (whole,) = experiments.sweep(shapes, tmp_path, methods=["erm"], **tiny).finished
    (part,) = experiments.sweep(shapes, tmp_path, methods=["erm"], target_images=7, **tiny).finished
    assert [read_result(each).modes["off"]["sketch"]["images"] for each in (whole, part)] == [36, 7]
    assert "already finished" in (part / "log.txt").read_text()


def test_curves_change_nothing_and_can_be_added_later(shapes, tiny, launched, tmp_path):
    settings = tiny | {"methods": ["erm"], "steps": 25}
    (early,) = experiments.sweep(shapes, tmp_path / "a", curves=True, **settings).finished
    (late,) = experiments.sweep(shapes, tmp_path / "b", **settings).finished
    before = read_result(late)
    assert read_weights(early) == read_weights(late) and before.target_curve is None

    assert experiments.sweep(shapes, tmp_path / "b", curves=True, **settings).finished == [late]
    curve = read_result(early).target_curve
    assert read_result(late) == dataclasses.replace(before, target_curve=curve)
    assert len(curve["points"]) == 2 and "photo" not in curve["points"][0]["accuracy"]
    experiments.sweep(shapes, tmp_path / "b", curves=True, **settings)
    assert len(launched) == 3


def test_a_failed_run_stops_no_other_and_is_tried_again(shapes, tiny, launched, tmp_path, capsys):
    needed = tmp_path / "needed"
    mine = write_method_file(tmp_path / "mine.py", f"open({str(needed)!r}).close()")
    command = [
        "sweep",
        str(shapes),
        "--out",
        str(tmp_path / "out"),
        "--methods",
        mine,
        "erm",
        *to_cli_arguments(tiny),
    ]
    assert main(command) == 1
    assert "Traceback" not in capsys.readouterr().err
    found = experiments.report(tmp_path / "out").to_dict()
    assert [run["method"] for run in found["runs"]] == ["erm"]
    assert found["failed"][0]["error"] == "[Errno 2] No such file or directory: 'needed'"

    needed.touch()
    assert main(command) == 0
    assert [job.run.identity.method for job in launched] == ["mine.py", "erm", "mine.py"]
    assert not experiments.report(tmp_path / "out").to_dict()["failed"]


def test_a_run_that_another_process_holds_is_left_to_it(shapes, tiny, launched, tmp_path):
    experiments.sweep(shapes, tmp_path, methods=["erm"], **tiny)
    (job,) = launched
    (job.directory / "result.json").unlink()
    with job.try_lock():
        status = experiments.sweep(shapes, tmp_path, methods=["erm"], **tiny)
    assert (status.pending, status.finished, status.failed) == ([job.directory], [], {})


def test_a_file_that_changes_during_the_sweep_fails_its_runs(writable_shapes, tiny, tmp_path, monkeypatch):
    def run_jobs(jobs, launch):
        next((writable_shapes / "sketch" / "star").iterdir()).unlink()
        yield jobs[0], execution.execute_job(jobs[0])

    monkeypatch.setattr(local, "run_jobs", run_jobs)
    (message,) = experiments.sweep(writable_shapes, tmp_path / "out", methods=["erm"], **tiny).failed.values()
    assert "changed after the sweep began" in message


def test_a_bad_target_image_must_be_accepted(writable_shapes, tiny, launched, tmp_path):
    (writable_shapes / "sketch" / "star" / "bad.png").write_bytes(b"not an image")
    (folder,) = experiments.sweep(writable_shapes, tmp_path / "out", methods=["erm"], **tiny).failed
    assert "DATA/sketch/star/bad.png" in read_result(folder).error
    again = experiments.sweep(writable_shapes, tmp_path / "out", methods=["erm"], skip_bad_files=True, **tiny)
    assert again.finished == [folder]


def test_table_settings_reach_training_and_scoring(shapes, tiny, tiny_clip, launched, tmp_path):
    paths = [
        path.relative_to(shapes)
        for path in sorted(shapes.glob("*/*/*"))
        if path.parts[-3] in ("photo", "sketch")
    ]
    lines = ["asset,outline,domain", *(f"{path},{path.parts[1]},{path.parts[0]}" for path in paths)]
    (tmp_path / "table.csv").write_text("\n".join(lines))
    settings = tiny | {"path_column": "asset", "label_column": "outline", "image_root": shapes}
    settings |= {"methods": ["erm", "zero-shot-clip"], "clip": tiny_clip, "curves": True}
    status = experiments.sweep(tmp_path / "table.csv", tmp_path / "out", **settings)
    assert not status.failed
    assert [read_result(path).get_target_scores()["sketch"]["images"] for path in status.finished] == [36, 36]
    assert str(shapes) not in (status.finished[0] / "result.json").read_text()


def test_zero_shot_runs_once_for_a_source(shapes, tiny, tiny_clip, launched, tmp_path):
    settings = {"methods": ["zero-shot-clip"], "seeds": [1, 2], "grid": {"steps": [1, 2]}, "curves": True}
    (folder,) = experiments.sweep(shapes, tmp_path, clip=tiny_clip, **tiny | settings).finished
    assert read_result(folder).get_target_scores().keys() == {"cartoon", "painting", "sketch"}
    assert experiments.report(tmp_path).to_dict()["summary"][0]["notes"] == ["no training"]
