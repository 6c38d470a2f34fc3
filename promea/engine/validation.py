"""Score a method's current model on the source's validation split, as it would be served."""

import copy
from typing import Any

import torch

from promea.engine.metrics import Scores, compute_scores
from promea.methods.base import Method, Task
from promea.models.classifier import Classifier, ModelConfig
from promea.runtime.distributed import DistributedContext
from promea.runtime.modules import preserve_training_flags
from promea.serving.inference import Inference, get_inference_batch_size
from promea.utils.progress import create_progress_bar

GATE_IMAGE_COUNT = 512


def validate_method(
    method: Method[Any], model_config: ModelConfig, distributed: DistributedContext
) -> Scores:
    """Every rank must call this. Each predicts one shard of the split."""
    source, hardware = method.task.source, method.task.hardware
    indices = source.split.validation
    shard = indices[distributed.get_shard(len(indices))]
    predictions = [torch.empty(0, dtype=torch.int64, device=hardware.device)]
    with distributed.propagate_errors(), preserve_training_flags(method):
        classifier = Classifier(model_config, *method.predictor()).to(hardware.device).eval()
        if model_config.alignment == "gate":
            _fit_gate(classifier, method.task)
        # A GPU runs the live network, since an optimized copy would be used only once.
        predict = Inference(classifier, hardware) if hardware.device.type == "cpu" else classifier
        with create_progress_bar("Validating", len(shard)) as bar, torch.no_grad(), hardware.autocast():
            for pixels in source.iterate_batches(
                shard, get_inference_batch_size(hardware.device, source.image_size)
            ):
                predictions.append(predict(pixels).argmax(1))
                bar.update(len(pixels))
    all_predictions = torch.cat(distributed.all_gather_values(torch.cat(predictions).cpu()))
    return compute_scores(source.labels[indices], all_predictions.numpy(), source.classes)


def copy_classifier(method: Method[Any], model_config: ModelConfig) -> Classifier:
    """Return a classifier that shares no tensor with `method`, with its gate threshold fitted."""
    classifier = copy.deepcopy(
        Classifier(model_config, *method.predictor()).to(method.task.hardware.device)
    ).eval()
    _fit_gate(classifier, method.task)
    return classifier


def _fit_gate(classifier: Classifier, task: Task) -> None:
    with task.hardware.autocast():
        classifier.calibrate_gate(
            task.source.iterate_batches(task.source.sample_indices(GATE_IMAGE_COUNT), 32)
        )
