"""Train an image classifier on one domain so that it holds up on unseen ones."""

import importlib
from typing import TYPE_CHECKING, Any

from promea.api import evaluate, load, prepare_styles, train
from promea.errors import PromeaError

if TYPE_CHECKING:
    from promea import ops
    from promea.data.loading.image_decoding import read_image
    from promea.evaluation.evaluator import Evaluation
    from promea.experiments import report, sweep
    from promea.export.exporter import export_model
    from promea.methods.base import Batch, Group, Method, Task, Update
    from promea.prompts.style_set import StyleSet
    from promea.serving.model import Model
    from promea.serving.prediction import Prediction
    from promea.transforms import Aligned, Restyle

__version__ = "0.1.0"
__all__ = [
    "Aligned",
    "Batch",
    "Evaluation",
    "Group",
    "Method",
    "Model",
    "Prediction",
    "PromeaError",
    "Restyle",
    "StyleSet",
    "Task",
    "Update",
    "evaluate",
    "export_model",
    "load",
    "ops",
    "prepare_styles",
    "read_image",
    "report",
    "sweep",
    "train",
]

# Imported at first use: they bring torch, which `promea --help` must not wait for.
_HOMES = {
    "read_image": "data.loading.image_decoding",
    "Evaluation": "evaluation.evaluator",
    **dict.fromkeys(["report", "sweep"], "experiments"),
    **dict.fromkeys(["Batch", "Group", "Method", "Task", "Update"], "methods.base"),
    "Model": "serving.model",
    "Prediction": "serving.prediction",
    "StyleSet": "prompts.style_set",
    **dict.fromkeys(["Aligned", "Restyle"], "transforms"),
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("promea.ops")
    if name == "export_model":  # `promea.export` is the package
        return importlib.import_module("promea.export.exporter").export_model
    if name in _HOMES:
        return getattr(importlib.import_module(f"promea.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'promea' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
