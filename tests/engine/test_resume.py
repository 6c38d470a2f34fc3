"""Stopping and resuming a run."""

import json
import os
import random
import shutil
import signal
import sys
import time

import pytest
import torch
from PIL import Image

import promea
from promea.cli import main
from promea.config.settings import DEFAULT_METHOD
from promea.engine import checkpoints
from promea.engine.run_directory import RunDirectory
from promea.engine.train_step import TrainStep
from promea.errors import Interrupted, PromeaError
from tests.support import TINY_SETTINGS, read_weights, start_python, to_cli_arguments

# Saves after every step, so that most kills land inside a write. One process imports, and its forks train.
FORKING_TRAINER = """
import os, sys, timm, open_clip, torch
from promea.cli import main
from promea.engine import checkpoints, run
checkpoints.CHECKPOINT_SECONDS, checkpoints.MAX_SAVE_TIME_FRACTION = 0, float("inf")
for out in sys.stdin:
    if not (child := os.fork()):
        print(os.getpid(), flush=True)
        os._exit(main([*sys.argv[1:], "--out", out.strip()]))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture
def checkpoint_every_step(monkeypatch):
    monkeypatch.setattr(checkpoints, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "MAX_SAVE_TIME_FRACTION", float("inf"))


def patch_before_step(monkeypatch, step_index, action):
    run_step = TrainStep.__call__

    def run_patched_step(self, step, *batch):
        if step == step_index:
            action(self)
        return run_step(self, step, *batch)

    monkeypatch.setattr(TrainStep, "__call__", run_patched_step)


def read_metrics(run):
    return [json.loads(line) | {"seconds": 0} for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_resume_after_sigkill_gives_identical_weights(shapes, clip_settings, tmp_path):
    arguments = [
        "train",
        shapes,
        *to_cli_arguments(clip_settings | {"steps": 70, "recipe": "paper", "batch_size": 4}),
    ]
    environment = os.environ | {"PROMEA_CACHE": str(tmp_path / "cache"), "OMP_NUM_THREADS": "1"}
    trainer = start_python(FORKING_TRAINER, *arguments, stdin=-1, env=environment)
    killed, uninterrupted = tmp_path / "killed", tmp_path / "uninterrupted"

    def start_child(output_directory):
        print(output_directory, file=trainer.stdin, flush=True)
        return int(trainer.stdout.readline())

    def get_checkpoint_mtime():
        checkpoint = killed / "checkpoint.pt"
        return checkpoint.stat().st_mtime_ns if checkpoint.exists() else None

    delay_generator = random.Random(0)
    with trainer:
        for attempt in range(7):
            previous, child, deadline = get_checkpoint_mtime(), start_child(killed), time.monotonic() + 60
            # The first kills fall in start-up, while caches are being written; the others in training.
            while attempt >= 2 and get_checkpoint_mtime() == previous and time.monotonic() < deadline:
                time.sleep(0.005)
            time.sleep(delay_generator.uniform(0, 0.6 if attempt < 2 else 0.12))
            os.kill(child, signal.SIGKILL)
            assert int(trainer.stdout.readline()) == -signal.SIGKILL
        for output_directory in (killed, uninterrupted):
            start_child(output_directory)
            assert int(trainer.stdout.readline()) == 0
        assert trainer.communicate()[1].count("Resuming after step") >= 5
    assert read_weights(killed) == read_weights(uninterrupted)
    assert read_metrics(killed) == read_metrics(uninterrupted)
    assert sorted(os.listdir(killed)) == sorted(os.listdir(uninterrupted))  # noqa: PTH208


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint(shapes, prepared_settings, tmp_path, monkeypatch, signal_number):
    handler = signal.getsignal(signal_number)
    patch_before_step(monkeypatch, 2, lambda train_step: signal.raise_signal(signal_number))
    with pytest.raises(Interrupted, match="after step 3 of 6"):
        promea.train(shapes, tmp_path / "stopped", **prepared_settings)
    assert signal.getsignal(signal_number) == handler
    promea.train(shapes, tmp_path / "stopped", **prepared_settings)
    monkeypatch.undo()
    promea.train(shapes, tmp_path / "uninterrupted", **prepared_settings)
    assert read_weights(tmp_path / "stopped") == read_weights(tmp_path / "uninterrupted")


def test_target_domains_never_affect_the_model(shapes, writable_shapes, clip_settings, tmp_path, monkeypatch):
    promea.train(shapes, tmp_path / "with", **clip_settings)
    for target in ("cartoon", "painting", "sketch"):
        shutil.rmtree(writable_shapes / target)
    monkeypatch.setenv("PROMEA_CACHE", str(tmp_path / "empty cache"))
    promea.train(writable_shapes, tmp_path / "without", **clip_settings)
    assert read_weights(tmp_path / "with") == read_weights(tmp_path / "without")


def test_streaming_gives_the_same_weights(shapes, prepared_settings, tmp_path, caplog):
    promea.train(shapes, tmp_path / "held", **prepared_settings)
    with caplog.at_level("INFO", "promea"):
        promea.train(shapes, tmp_path / "streamed", **prepared_settings, memory_gb=0.001)
    assert "stream" in caplog.text
    assert read_weights(tmp_path / "held") == read_weights(tmp_path / "streamed")


def test_finished_run_is_unchanged_and_a_different_run_is_rejected(
    writable_shapes, prepared_settings, tmp_path
):
    run = tmp_path / "run"
    promea.train(writable_shapes, run, **prepared_settings)
    mtime = (run / "model.safetensors").stat().st_mtime_ns
    moved = writable_shapes.rename(tmp_path / "moved")
    promea.train(moved, run, **prepared_settings, memory_gb=8)
    with pytest.raises(PromeaError, match="seed: was 0, is now 1"):
        promea.train(moved, run, **prepared_settings, seed=1)
    with pytest.raises(PromeaError, match=r"alpha: was 0\.3, is now 0\.1"):
        promea.train(moved, run, **prepared_settings, options={"alpha": 0.1})
    Image.new("RGB", (8, 8)).save(moved / "photo" / "star" / "0.png")
    with pytest.raises(PromeaError, match="images, labels or split have changed"):
        promea.train(moved, run, **prepared_settings)
    assert (run / "model.safetensors").stat().st_mtime_ns == mtime


def test_directory_with_a_foreign_model_is_not_overwritten(shapes, prepared_settings, tmp_path):
    (tmp_path / "model.safetensors").write_text("foreign")
    with pytest.raises(PromeaError, match="is not a run"):
        promea.train(shapes, tmp_path, **prepared_settings)
    assert (tmp_path / "model.safetensors").read_text() == "foreign"


def test_locked_run_directory_is_rejected(shapes, prepared_settings, tmp_path):
    with RunDirectory(tmp_path).acquire_lock(), pytest.raises(PromeaError, match="another process"):
        promea.train(shapes, tmp_path, **prepared_settings)


@pytest.mark.usefixtures("checkpoint_every_step")
def test_a_full_disk_leaves_the_last_checkpoint(shapes, prepared_settings, tmp_path, monkeypatch):
    def write_partially(content, file):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    patch_before_step(monkeypatch, 3, lambda train_step: monkeypatch.setattr(torch, "save", write_partially))
    with pytest.raises(PromeaError, match="No space left"):
        promea.train(shapes, tmp_path, **prepared_settings)
    assert RunDirectory(tmp_path).load_checkpoint().progress.step == 3
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.usefixtures("checkpoint_every_step")
def test_a_nan_loss_stops_at_its_step_and_keeps_the_last_good_checkpoint(
    shapes, prepared_settings, tmp_path, monkeypatch
):
    patch_before_step(
        monkeypatch, 3, lambda train_step: train_step.method.network.head.bias.data.fill_(torch.nan)
    )
    with pytest.raises(PromeaError, match="nan at step 4"):
        promea.train(shapes, tmp_path, **prepared_settings)
    checkpoint = RunDirectory(tmp_path).load_checkpoint()
    assert checkpoint.progress.step == 3
    assert all(tensor.isfinite().all() for tensor in checkpoint.rank_states[0].tensors.values())
    assert not (tmp_path / "model.safetensors").exists()


def test_corrupt_checkpoint_raises(shapes, prepared_settings, tmp_path, monkeypatch):
    patch_before_step(monkeypatch, 1, lambda train_step: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        promea.train(shapes, tmp_path, **prepared_settings)
    content = bytearray((tmp_path / "checkpoint.pt").read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "checkpoint.pt").write_bytes(content)
    with pytest.raises(PromeaError, match=r"checkpoint\.pt' is corrupt"):
        promea.train(shapes, tmp_path, **prepared_settings)


def test_a_run_keeps_its_method_unless_another_is_given(shapes, tmp_path, monkeypatch):
    patch_before_step(monkeypatch, 1, lambda train_step: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        promea.train(shapes, tmp_path, **TINY_SETTINGS, method="erm")
    assert main(["train", str(shapes), "--out", str(tmp_path), *to_cli_arguments(TINY_SETTINGS)]) == 0
    assert promea.train(shapes, tmp_path, **TINY_SETTINGS).classifier.config.method == "erm"
    with pytest.raises(PromeaError, match="method: was 'erm'"):
        promea.train(shapes, tmp_path, **TINY_SETTINGS, method=DEFAULT_METHOD)


def test_option_of_another_method_does_not_select_that_method(shapes, tmp_path):
    with pytest.raises(PromeaError, match=r"'promea-plus' has no option 'alpha'.*--method promea"):
        promea.train(shapes, tmp_path, **TINY_SETTINGS, options={"alpha": 0.5})


def test_option_that_only_the_record_or_only_the_command_has_is_rejected(
    shapes, tiny_run, prepared_settings, tmp_path
):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["settings"]["options"]["old_alpha"] = record["settings"]["options"].pop("alpha")
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(
        PromeaError, match=r"old_alpha: was 0\.3, is now UNSET\s+alpha: was UNSET, is now 0\.3"
    ):
        promea.train(shapes, run, **prepared_settings | {"steps": 40, "learning_rate": 0.05})


def test_method_file_is_identified_by_hash_and_never_executed_implicitly(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    method_file, settings = tmp_path / "custom.py", TINY_SETTINGS | {"steps": 1}
    method_file.write_text("from promea.methods.erm import Erm\n\nclass Custom(Erm): pass\n")
    assert promea.train(shapes, "run", **settings, method=method_file).classifier.config.method == "custom.py"
    promea.train(shapes, "run", **settings, method="custom.py")
    with pytest.raises(PromeaError, match=r"method: was 'custom\.py'"):
        promea.train(shapes, "run", **settings)
    method_file.write_text(method_file.read_text() + "# changed\n")
    with pytest.raises(PromeaError, match="method_file: was 'sha256"):
        promea.train(shapes, "run", **settings, method=method_file)


def test_tensorboard_logs_each_validation_once_across_resumes(shapes, tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = TINY_SETTINGS | {"method": "erm", "steps": 44, "batch_size": 6}
    patch_before_step(monkeypatch, 21, lambda train_step: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        promea.train(shapes, tmp_path, **settings)
    monkeypatch.setattr(checkpoints, "CHECKPOINT_SECONDS", float("inf"))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch_before_step(patch, 42, sys.exit)  # after a validation that no checkpoint holds
        promea.train(shapes, tmp_path, **settings, tensorboard=True)
    promea.train(shapes, tmp_path, **settings, tensorboard=True)
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("training/loss")
    assert [entry.step for entry in scalars] == [20, 40, 44]
    assert [entry.value for entry in scalars] == pytest.approx(
        [entry["loss"] for entry in read_metrics(tmp_path)]
    )


def test_tensorboard_without_its_extra_raises_before_training(shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(PromeaError, match=r"\.\[tensorboard\]"):
        promea.train(shapes, tmp_path / "run", **TINY_SETTINGS, tensorboard=True)
    assert not (tmp_path / "run").exists()
