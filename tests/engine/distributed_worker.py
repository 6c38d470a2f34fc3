"""The program of each rank in `test_distributed.py`. One launch runs all cases, since starting is slow."""

import hashlib
import json
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from torch.nn import functional

import promea
from promea.cli import main
from promea.engine.train_step import TrainStep
from promea.errors import Interrupted, PromeaError
from promea.methods.base import Method
from tests.support import TINY_SETTINGS, to_cli_arguments

# Nothing here depends on how a batch is sharded, so every world size must give the same weights.
SHARD_INVARIANT = TINY_SETTINGS | {
    "method": __file__,
    "batch_size": 13,
    "precision": "fp32",
    "learning_rate": 0.05,
    "augmentation": {"min_area": 1, "jitter": 0, "hue": 0, "grey": 0, "flip": 0},
}


class ShardInvariant(Method):
    def loss(self, batch):
        return functional.cross_entropy(self.network.eval()(self.inputs(batch)), batch.labels)


def hash_tensors(tensors):
    return hashlib.sha256(
        b"".join(item.detach().contiguous().numpy().tobytes() for item in tensors)
    ).hexdigest()


def record_training(data, output_directory, settings, step_2_action=None):
    """Return the outcome and a record of each step. Only rank 1 calls `step_2_action`."""
    steps, run_step = [], TrainStep.__call__

    def run_recorded_step(train_step, step, pixels, labels, *inputs):
        if step_2_action and step == 2 and os.environ["RANK"] == "1":
            step_2_action(train_step)
        rng_hash = hash_tensors([torch.get_rng_state()])
        loss = run_step(train_step, step, pixels, labels, *inputs)
        parameters = [parameter for item in train_step.optimizers.values() for parameter in item.parameters]
        steps.append({"images": len(labels), "random": rng_hash, "weights": hash_tensors(parameters)})
        return loss

    with patch.object(TrainStep, "__call__", run_recorded_step):
        try:
            promea.train(data, output_directory, **settings)
        except (PromeaError, Interrupted) as error:
            return {"end": str(error), "steps": steps}
    return {"end": "finished", "steps": steps}


def raise_sigterm(train_step):
    signal.raise_signal(signal.SIGTERM)


def inject_nan(train_step):
    train_step.method.network.head.bias.data.fill_(torch.nan)


def run_all_cases(data, directory, clip_settings, methods):
    rank, erm, report = int(os.environ["RANK"]), TINY_SETTINGS | {"method": "erm"}, {}
    report["unknown source"] = record_training(data, directory / "error", erm | {"source": "moon"})
    report["data missing in one"] = record_training(
        directory / "nowhere" if rank else data, directory / "error", erm
    )
    report["seeds differ"] = record_training(data, directory / "error", erm | {"seed": rank})
    report["small batch"] = record_training(data, directory / "error", erm | {"batch_size": 6})
    report["diverges in one"] = record_training(data, directory / "diverges", erm, inject_nan)
    report["status"] = main(
        ["train", data, "--out", str(directory / "error"), *to_cli_arguments(erm | {"source": "sun"})]
    )

    report["shard invariant"] = record_training(data, directory / "shard invariant", SHARD_INVARIANT)
    record_training(data, directory / "for one process", SHARD_INVARIANT, raise_sigterm)
    report["from one process"] = record_training(data, directory / "from one process", SHARD_INVARIANT)
    for method in methods:
        settings = clip_settings | {"method": method, "steps": 5, "batch_size": 24}
        report[method] = [
            record_training(data, directory / method / "uninterrupted", settings),
            record_training(data, directory / method / "stopped", settings, raise_sigterm),
            record_training(data, directory / method / "stopped", settings),
        ]
    (directory / f"{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    run_all_cases(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]), sys.argv[4:])
