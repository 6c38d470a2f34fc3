"""A run's metrics as TensorBoard events."""

import importlib.util
import time
from pathlib import Path

from promea.errors import require
from promea.formats.run import ValidationRecord

TAGS = {
    "loss": "training/loss",
    "validation_accuracy": "validation/accuracy",
    "validation_class_mean": "validation/class_mean",
}
EVENT_FILE_SUFFIX = ".promea"


def require_tensorboard() -> None:
    require(
        importlib.util.find_spec("tensorboard") is not None,
        '--tensorboard needs the extra of that name: in the checkout, pip install ".[tensorboard]"',
    )


class TensorBoardLogger:
    """Deletes earlier events, so that a resumed run shows exactly the validations of its checkpoint."""

    def __init__(self, log_directory: Path, elapsed_seconds: float) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for event_file in log_directory.glob(f"events.out.tfevents.*{EVENT_FILE_SUFFIX}"):
            event_file.unlink()
        # The purge tells a viewer that is already open to forget the deleted events.
        self.writer = SummaryWriter(str(log_directory), purge_step=0, filename_suffix=EVENT_FILE_SUFFIX)
        self.start_time = time.time() - elapsed_seconds
        self.logged_count = 0

    def log_metrics(self, validations: list[ValidationRecord]) -> None:
        """Write the entries of `validations` that are not logged yet."""
        for validation in validations[self.logged_count :]:
            for name, tag in TAGS.items():
                value = getattr(validation, name)
                self.writer.add_scalar(tag, value, validation.step, self.start_time + validation.seconds)
        self.logged_count = len(validations)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()
