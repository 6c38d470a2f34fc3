"""Each method's step on the meta device, where a host tensor or a read of a value fails as on a GPU."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import safetensors.torch
import timm
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from promea.data.augmentation import Augmentation
from promea.engine.train_step import TrainStep
from promea.methods.erm import Erm
from promea.methods.registry import METHODS
from promea.runtime.cuda_graphs import run_eagerly
from promea.runtime.device import DeviceContext
from tests.runtime.host_recorder import HOST_COPY_OPERATORS, SYNCHRONIZING_OPERATORS
from tests.support import TINY_SETTINGS, build_method

META = torch.device("meta")
TOTAL_STEPS, BATCH_SIZE = 10, 32


class RejectHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert operator.overloadpacket not in SYNCHRONIZING_OPERATORS | HOST_COPY_OPERATORS, operator
        if operator is torch.ops.aten._sample_dirichlet.default:  # it has no meta kernel
            result = torch.empty_like(arguments[0])
        else:
            result = operator(*arguments, **keywords or {})
        for tensor in tree_leaves([arguments, keywords, result]):
            # Kernels take a 0-dimensional host tensor by value, but a host random number would be frozen.
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                is_random = torch.Tag.nondeterministic_seeded in operator.tags
                assert tensor.ndim == 0 and not is_random, f"{operator} uses a host tensor"
        return result


def run_checked(function, *inputs):
    with RejectHostTensors():
        return run_eagerly(function, *inputs)


def copy_to_meta(method):
    """Also moves the tensors of the text encoder and the distillation teacher, which `Module.to` misses."""

    def copy_tensor(tensor, memo):
        moved = tensor.detach().to(META)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved

    task = method.task
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "__deepcopy__", copy_tensor)
        patch.setattr(torch.nn.Parameter, "__deepcopy__", copy_tensor)
        memo = {id(task.hardware): DeviceContext(META, torch.float32), id(task.source): task.source}
        return copy.deepcopy(method, memo)


def run_every_phase(method, monkeypatch):
    method = copy_to_meta(method)
    method.before_step = lambda step, steps: None  # it may use the host
    monkeypatch.setattr(torch, "autocast", lambda *arguments, **keywords: contextlib.nullcontext())
    monkeypatch.setattr(torch.optim, "SGD", mock.MagicMock())  # it needs a real device
    train_step = TrainStep(method, Augmentation(), TOTAL_STEPS, compiled=False)
    train_step.graph_wrapper = lambda function: functools.partial(run_checked, function)
    pixels = torch.empty(2, BATCH_SIZE, 32, 32, 3, dtype=torch.uint8, device=META)
    labels = torch.empty(BATCH_SIZE, dtype=torch.int64, device=META)
    precompute = method.get_precompute_function(BATCH_SIZE)
    precomputed = run_checked(precompute, pixels) if precompute else {}
    inputs = (
        pixels[0],
        labels,
        labels,
        torch.arange(BATCH_SIZE).numpy(),
        {k: v[0] for k, v in precomputed.items()},
    )
    for step in {method.phase(step, TOTAL_STEPS): step for step in range(TOTAL_STEPS)}.values():
        loss = train_step(step, *inputs)
        assert loss.is_meta and loss.ndim == 0


@pytest.fixture(scope="module")
def pretrained_weights(tmp_path_factory):
    """With a weights file, promea-plus uses feature distillation."""
    path = tmp_path_factory.mktemp("weights") / "weights.safetensors"
    safetensors.torch.save_file(timm.create_model(TINY_SETTINGS["backbone"]).state_dict(), path)
    return str(path)


@pytest.mark.parametrize("recipe", ["quick", "paper"])
@pytest.mark.parametrize("name", METHODS)
def test_step_uses_no_host_tensor(shapes, clip_settings, pretrained_weights, name, recipe, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # packed weights cannot move
    settings = {"method": name, "recipe": recipe, "precision": "fp32", "weights": pretrained_weights}
    run_every_phase(build_method(shapes, clip_settings | settings), monkeypatch)


@pytest.mark.parametrize(
    "injected_fault",
    [
        lambda loss: loss * torch.tensor([1.0, 2.0]).to(loss.device).sum(),
        lambda loss: loss * torch.rand(()),
        lambda loss: loss * loss.item(),
    ],
    ids=["host copy", "host random number", "synchronization"],
)
def test_injected_faults_are_detected(shapes, injected_fault, monkeypatch):
    compute_loss = Erm.loss
    monkeypatch.setattr(Erm, "loss", lambda self, batch: injected_fault(compute_loss(self, batch)))
    with pytest.raises(AssertionError, match="aten"):
        run_every_phase(build_method(shapes, TINY_SETTINGS | {"method": "erm"}), monkeypatch)
