"""A stand-in for `CudaRecorder` that has a CUDA graph's restrictions, and runs on the host."""

import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from promea.runtime.cuda_graphs import GraphedFunction

aten = torch.ops.aten
SYNCHRONIZING_OPERATORS = {
    aten._local_scalar_dense,
    aten.item,
    aten.is_nonzero,
    aten.nonzero,
    aten.masked_select,
    aten.equal,
}
HOST_COPY_OPERATORS = {aten.lift_fresh, aten.lift_fresh_copy}


class OperatorTape(TorchDispatchMode):
    """Replays operators on the tensors that it recorded, and no Python: what a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert operator.overloadpacket not in SYNCHRONIZING_OPERATORS | HOST_COPY_OPERATORS, operator
        result = operator(*arguments, **keywords or {})
        if operator.namespace != "profiler":
            self.calls.append((operator, arguments, keywords or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for operator, arguments, keywords, recorded in self.calls:
                for old, new in zip(
                    tree_leaves(recorded), tree_leaves(operator(*arguments, **keywords)), strict=True
                ):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


class HostRecorder:
    """`get_state` returns the tensors that the recorded functions change."""

    def __init__(self, get_state=dict):
        self.get_state = get_state
        self.capture_count = 0
        self.lock = threading.RLock()

    def acquire(self):
        return self.lock

    def wrap_function(self, function, autotune=True):
        return GraphedFunction(function, self, autotune)

    def warm_up(self, function):
        return function()

    def capture_graph(self, function):
        # A real capture runs nothing, so undo what recording did.
        before = {name: tensor.clone() for name, tensor in self.get_state().items()}
        with torch.random.fork_rng(devices=[]), OperatorTape() as tape:
            output = function()
        for name, tensor in self.get_state().items():
            tensor.copy_(before[name])
        self.capture_count += 1
        return tape.replay, output
