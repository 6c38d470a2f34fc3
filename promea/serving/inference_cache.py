"""Cache the optimized copies of a classifier between calls, until the classifier changes."""

import copy
import os
import threading
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from promea.config.settings import Alignment
from promea.models.classifier import Classifier
from promea.runtime.device import DeviceContext
from promea.serving.inference import ScoringInference

_lock = threading.RLock()


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)


class InferenceCache:
    """One `Inference` per device context, alignment mode and compile flag. Thread-safe.

    torch's version counters miss edits through `.data` or NumPy. So while other code may hold a reference to
    the classifier (`is_shared`), every call compares all of its bytes with a snapshot.
    """

    def __init__(self) -> None:
        self.is_shared = True
        self._entries: dict[tuple[DeviceContext, Alignment, bool], ScoringInference] = {}
        self._snapshot: _StateSnapshot | None = None

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        """A copy starts empty, because packed weights and CUDA graphs cannot be copied or pickled."""
        return type(self), ()

    def clear(self) -> None:
        with _lock:
            self._entries, self._snapshot = {}, None

    def get_inference(
        self, classifier: Classifier, hardware: DeviceContext, mode: Alignment, compiled: bool
    ) -> ScoringInference:
        key = hardware, mode, compiled
        if self._is_current(classifier) and (inference := self._entries.get(key)):
            return inference
        with _lock:
            if not self._is_current(classifier):
                self._entries = {}  # first, so that no thread sees the new snapshot with the old entries
                self._snapshot = _StateSnapshot(classifier)
            if key not in self._entries:
                if classifier.network.encoding.dtype != torch.float32:
                    classifier = copy.deepcopy(classifier).float()  # `hardware` determines the precision
                self._entries[key] = ScoringInference(classifier, *key)
            return self._entries[key]

    def _is_current(self, classifier: Classifier) -> bool:
        snapshot = self._snapshot
        return not self.is_shared or (snapshot is not None and snapshot.matches(classifier))


class _StateSnapshot:
    def __init__(self, classifier: Classifier) -> None:
        # The references to the objects prevent their IDs from being reused.
        self._objects, self._layout, storages = _collect_state(classifier)
        self._contents = [bytearray(x.numpy().data) if x.is_cpu else x.clone() for x in storages]

    def matches(self, classifier: Classifier) -> bool:
        _, layout, storages = _collect_state(classifier)
        # A bytearray compares by memcmp, which is ten times as fast as torch.equal on a CPU.
        return layout == self._layout and all(
            torch.equal(content, storage) if isinstance(content, Tensor) else content == storage.numpy().data
            for content, storage in zip(self._contents, storages, strict=True)
        )


def _collect_state(classifier: Classifier) -> tuple[list[object], object, Iterator[Tensor]]:
    """Return all modules, attribute values and container items; their layout; and their storages as uint8."""
    objects: list[object] = []
    for module in classifier.modules():
        objects.append(module)
        for value in (value for name, value in vars(module).items() if name != "training"):
            if isinstance(value, dict):
                objects += value.values()
            else:
                objects += value if isinstance(value, list | tuple) else (value,)
    tensors = [value for value in objects if isinstance(value, Tensor)]
    views = [(x.device, x.dtype, x.shape, x.stride(), x.storage_offset()) for x in tensors]
    storages = (torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()) for x in tensors)
    return objects, (list(map(id, objects)), views), storages
