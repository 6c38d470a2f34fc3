"""Read and write the files of a run directory. `promea.formats.run` has their schemas."""

import json
import pickle
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock
import msgspec
import torch

from promea.engine.run_identity import list_differences
from promea.errors import PromeaError, get_first_line, require
from promea.formats.documents import parse_document, read_document, write_document
from promea.formats.run import Checkpoint, RunIdentity, RunRecord, ValidationRecord
from promea.models.serialization import MANIFEST_FILE, WEIGHTS_FILE, load_model_config
from promea.utils.storage import remove_partial_files, write_atomically

RECORD_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
CHECKPOINT_FILE = "checkpoint.pt"
TENSORBOARD_DIRECTORY = "tensorboard"


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Prevent a second process from training in this directory."""
        if self.path.exists() and not self.path.is_dir():
            raise PromeaError(f"{str(self.path)!r} is a file, but --out expects a directory")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise PromeaError(f"another process is training in {str(self.path)!r}") from None
        with lock:
            yield

    @contextmanager
    def acquire_for_new_model(self) -> Iterator[None]:
        """Lock the directory for a model that is derived from another. It must hold no run and no model."""

        def check_is_unused() -> None:
            for name in (MANIFEST_FILE, WEIGHTS_FILE, RECORD_FILE):
                require(
                    not (self.path / name).exists(), f"{str(self.path)!r} has a {name}. Give another --out."
                )

        check_is_unused()  # first, so that no lock file is created in the parent's directory
        with self.acquire_lock():
            check_is_unused()
            yield

    @property
    def is_finished(self) -> bool:
        """Raises `PromeaError` if there is a model that fails its checksums."""
        if not (self.path / MANIFEST_FILE).exists():
            return False
        try:
            load_model_config(self.path)
        except PromeaError as error:
            raise PromeaError(
                f"{error}. Restore the model's files, or delete {MANIFEST_FILE} and run the same "
                "command to train it again."
            ) from error
        return True

    def read_record(self) -> RunRecord | None:
        """Return None if no run has started here."""
        path = self.path / RECORD_FILE
        return read_document(RunRecord, path) if path.is_file() else None

    def check_same_run(self, identity: RunIdentity) -> None:
        """Raise `PromeaError` if the directory holds another run, or files that this one would overwrite."""
        if (record := self.read_record()) is None:
            for name in (MANIFEST_FILE, WEIGHTS_FILE, CHECKPOINT_FILE, METRICS_FILE):
                if (self.path / name).exists():
                    raise PromeaError(
                        f"{str(self.path)!r} is not a run, but has a {name}. Give another --out."
                    )
            return
        # The recipe and the revision are not compared, so that a run of an earlier release resumes.
        recorded, current = (
            msgspec.to_builtins({"settings": run.settings, "data": run.data}) for run in (record, identity)
        )
        if differences := "\n  ".join(list_differences(recorded, current)):
            raise PromeaError(
                f"{str(self.path)!r} holds a different run:\n  {differences}\n"
                "Give another --out, or delete the directory to start again."
            )

    def initialize_files(self, record: RunRecord) -> None:
        """Remove the partial files of a killed process, and write `record` unless the run is resuming."""
        for name in (RECORD_FILE, METRICS_FILE, CHECKPOINT_FILE, MANIFEST_FILE, WEIGHTS_FILE):
            remove_partial_files(self.path / name)
        if not (self.path / RECORD_FILE).exists():
            write_document(record, self.path / RECORD_FILE)

    def write_metrics(self, validations: Sequence[ValidationRecord]) -> None:
        with write_atomically(self.path / METRICS_FILE) as temporary:
            temporary.write_text("".join(json.dumps(row) + "\n" for row in msgspec.to_builtins(validations)))

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        try:
            with write_atomically(self.path / CHECKPOINT_FILE) as temporary, temporary.open("wb") as file:
                torch.save(checkpoint.to_dict(torch.Tensor), file)
        except (OSError, RuntimeError) as error:
            cause = get_first_line(error.__context__ or error)
            raise PromeaError(
                f"cannot write a checkpoint in {str(self.path)!r}: {cause}. "
                "The previous one is intact: free some disk space and run the same command again."
            ) from error

    def load_checkpoint(self) -> Checkpoint | None:
        path = self.path / CHECKPOINT_FILE
        if not path.exists():
            return None
        try:
            # torch.load does not verify the archive's checksums.
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise ValueError("a checksum does not match")
            content = torch.load(path, map_location="cpu", weights_only=True)
        except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, ValueError) as error:
            raise PromeaError(
                f"{str(path)!r} is corrupt: {get_first_line(error)}. Delete it to start again."
            ) from error
        return parse_document(Checkpoint, content, path)

    def discard_checkpoint(self) -> None:
        (self.path / CHECKPOINT_FILE).unlink(missing_ok=True)
