"""The choice of a GPU's compute type, and float16 loss scaling, both without a GPU."""

import dataclasses

import pytest
import torch

import promea
from promea.config.settings import RuntimeConfig
from promea.data.augmentation import Augmentation
from promea.engine.train_step import TrainStep
from promea.errors import PromeaError
from promea.methods.base import Method, Update
from promea.runtime.device import DeviceContext, create_device_context, select_native_dtype
from promea.serving import model as model_module
from tests.support import TINY_SETTINGS, build_method, create_step_inputs


@pytest.mark.parametrize(
    ("capability", "expected"),
    [((6, 1), torch.float32), ((7, 0), torch.float16), ((7, 5), torch.float16), ((12, 0), torch.bfloat16)],
)
def test_gpu_uses_the_type_of_its_tensor_cores(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert select_native_dtype(torch.device("cuda", 0)) == expected


def test_fp16_is_rejected_on_a_cpu():
    with pytest.raises(PromeaError, match="requires a CUDA device"):
        create_device_context(RuntimeConfig(device="cpu", precision="fp16"))


def test_loaded_weights_are_on_the_selected_device(tiny_run, monkeypatch):
    hardware = DeviceContext(torch.device("meta"), torch.float32)
    monkeypatch.setattr(model_module, "create_device_context", lambda runtime: hardware)
    assert all(tensor.is_meta for tensor in promea.load(tiny_run).state_dict().values())


def run_float16_step(shapes, gradient, max_gradient_norm=None):
    """Return the stepper and the change of the head's bias, whose gradient passes through float16."""

    class ConstantGradient(Method):
        def updates(self, phase):
            def compute_loss(batch):
                return self.network.head.bias.half().float().sum() * gradient

            return [Update(compute_loss, max_gradient_norm=max_gradient_norm)]

    settings = TINY_SETTINGS | {"recipe": "paper", "learning_rate": 1.0, "weight_decay": 0.0}
    method = build_method(shapes, settings, ConstantGradient)
    method.task = dataclasses.replace(method.task, hardware=DeviceContext(torch.device("cpu"), torch.float16))
    method.network.head.bias.data.zero_()
    stepper = TrainStep(method, Augmentation(), 1, compiled=False)
    stepper(0, *create_step_inputs(method))
    return stepper, method.network.head.bias.detach()


@pytest.mark.parametrize("max_gradient_norm", [None, 1e-6])
def test_loss_scaling_keeps_gradients_that_underflow_in_float16(shapes, max_gradient_norm):
    assert torch.tensor(1e-8).half() == 0
    _, change = run_float16_step(shapes, 1e-8, max_gradient_norm)
    torch.testing.assert_close(change, torch.full_like(change, -1e-8), atol=0, rtol=0.05)


def test_overflow_skips_the_step_and_lowers_the_scale(shapes):
    stepper, change = run_float16_step(shapes, 1e3)
    assert not change.any()
    assert stepper.grad_scaler.get_scale() == 512
