"""Helpers for `nn.Module`."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def preserve_training_flags(module: nn.Module) -> Iterator[None]:
    """Restore the `training` flag of every submodule on exit."""
    flags = {submodule: submodule.training for submodule in module.modules()}
    try:
        yield
    finally:
        for submodule, training in flags.items():
            submodule.training = training
