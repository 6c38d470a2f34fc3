"""Count the operators that a training step dispatches. On a GPU, each is about one kernel launch."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from promea.data.augmentation import Augmentation
from promea.engine.batches import iterate_step_inputs
from promea.engine.train_step import TrainStep
from promea.methods.base import Method
from promea.runtime.distributed import SINGLE_PROCESS


class OperatorCounter(TorchDispatchMode):
    """Excludes view operators, which launch no kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.count += not operator.is_view and operator.namespace != "profiler"
        return operator(*arguments, **keywords or {})


def count_operators_per_step(method: Method[Any], steps: range) -> float:
    """Return the mean over `steps` on a CPU, with batch loading and precomputation."""
    train_step = TrainStep(method, Augmentation(), steps.stop, compiled=False)
    batch_size = method.task.recipe.get_images_per_step(method.views_per_image())
    with OperatorCounter() as counter:
        step_inputs = iterate_step_inputs(method, batch_size, steps, SINGLE_PROCESS)
        for step, inputs in zip(steps, step_inputs, strict=True):
            train_step(step, *inputs)
    return counter.count / len(steps)
