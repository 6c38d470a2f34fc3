"""`winograd_conv2d` against oneDNN on a CPU, and each method's step against the bare backbone."""

import pytest
import torch
from torch.nn import functional

from bench.baselines import upper_bound
from bench.harness import create_agreement_check
from bench.workload import repeat_call
from promea.config.settings import RuntimeConfig
from promea.methods.registry import METHODS
from promea.ops.backbone.training_mode import BackboneKernelMode
from promea.runtime.allocator import retain_heap_memory
from promea.runtime.device import create_device_context

# ResNet-18's first and last stages at 224 px, in training and in inference, and two unrelated shapes.
SHAPES = [
    (32, 64, 56, 56),
    (32, 512, 7, 7),
    (8, 64, 56, 56),
    (8, 512, 7, 7),
    (5, 96, 37, 21),
    (1, 160, 30, 30),
]


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
def test_winograd_conv2d(run_benchmark, device, scale, shape, backward):
    hardware = create_device_context(RuntimeConfig(device=str(device)))
    if hardware.kernel_dtype is None or (scale.name == "smoke" and shape != SHAPES[-1]):
        pytest.skip("winograd_conv2d is not used on this device")
    layout = {"memory_format": torch.channels_last}
    x, gradient = (torch.randn(shape).to(hardware.dtype, **layout) for _ in range(2))
    weight = torch.randn(shape[1], shape[1], 3, 3).to(**layout)
    cast_weight = weight.to(hardware.dtype)

    def run_conv2d(weight):
        inputs = [tensor.requires_grad_(backward) for tensor in (x, weight)]
        with hardware.autocast():
            y = functional.conv2d(x, weight, None, 1, 1, 1, 1)
        return (y, *torch.autograd.grad(y, inputs, gradient)) if backward else y

    def run_winograd():
        with BackboneKernelMode(hardware.kernel_dtype):
            return run_conv2d(weight)

    with retain_heap_memory():
        implementations = {"promea": run_winograd, "oneDNN": lambda: run_conv2d(cast_weight)}
        run_benchmark(
            "convolution",
            {"shape": shape, "backward": backward},
            implementations,
            check=create_agreement_check(0.01),
            seconds=0.5,
        )


@pytest.mark.parametrize("method", METHODS)
def test_method_step(run_benchmark, workload, device, scale, method):
    """Steps from the middle of a `quick` run, against the same number of views through the bare backbone."""
    image_size = scale.select_value(64, 128, 128)
    train_step = workload.create_training_step(method=method, recipe="quick", image_size=image_size)
    # ADA's other views belong to its ascent, which has finished by then.
    views = (
        train_step.batch_size
        if method == "ada"
        else round(train_step.batch_size * train_step.method.views_per_image())
    )
    network = workload.create_method(method="erm", image_size=image_size)[0].network
    steps = {
        "promea": train_step,
        "bare backbone": upper_bound.create_promea_training_step(
            network, views, image_size, workload.hardware
        ),
    }
    # Five steps include each periodic update once.
    step_count = 100 if device.type == "cuda" else scale.select_value(1, 5, 20)
    with retain_heap_memory():
        run_benchmark(
            "method step",
            {"method": method, "size": image_size},
            {name: repeat_call(step, step_count) for name, step in steps.items()},
            work={"views": views * step_count},
            rounds=2,
            warmup=0,
            notes=workload.notes,
        )
