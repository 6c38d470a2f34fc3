"""CUDA graph replay on a GPU, and on the host with a recorder that enforces a graph's restrictions."""

import functools
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import promea
from promea.config.settings import RuntimeConfig
from promea.data.augmentation import Augmentation
from promea.engine import batches
from promea.engine.train_step import TrainStep
from promea.methods.registry import METHODS
from promea.models.classifier import Classifier, ModelConfig
from promea.models.network import create_network
from promea.runtime import cuda_graphs, distributed
from promea.runtime.cuda_graphs import WARM_UP_CALLS, create_graph_wrapper, run_eagerly
from promea.runtime.device import create_device_context
from promea.runtime.distributed import SINGLE_PROCESS, DistributedContext
from promea.serving import inference as inference_module
from promea.serving.inference import Inference
from tests.runtime.host_recorder import HostRecorder
from tests.support import build_method, create_step_inputs

TOTAL_STEPS = 40
# In bf16 a CPU runs custom kernels, which bypass the dispatcher and thus the tape. A GPU never uses them.
FP32 = {"precision": "fp32"}


def wrap_eagerly(function):
    return functools.partial(run_eagerly, function)


def create_wrapper(device):
    return HostRecorder().wrap_function if device == "cpu" else create_graph_wrapper(torch.device(device, 0))


def create_train_step(shapes, settings, compiled=False, distributed_context=SINGLE_PROCESS):
    method = build_method(shapes, settings)
    method.before_epoch(0)
    return TrainStep(method, Augmentation(), TOTAL_STEPS, compiled, distributed_context)


def run_steps(train_step, graph_wrapper=None):
    """Return the losses and the state after `TOTAL_STEPS` steps. `graph_wrapper` replaces the default."""
    train_step.graph_wrapper = graph_wrapper or train_step.graph_wrapper
    torch.manual_seed(1)
    with mock.patch.object(batches, "create_graph_wrapper", lambda device: train_step.graph_wrapper):
        inputs = batches.iterate_step_inputs(train_step.method, 12, range(TOTAL_STEPS), SINGLE_PROCESS)
        losses = [train_step(step, *batch) for step, batch in enumerate(inputs)]
    return torch.stack(losses), train_step.get_state()


@pytest.mark.parametrize(
    ("settings", "graph_count"),
    [
        ({"method": "erm"}, 1),
        ({"options": {"warm_up": 0.5}}, 4),
        ({"options": {"reading": "feature"}, "recipe": "paper"}, 2),
    ],
)
def test_replayed_training_equals_eager_training(shapes, clip_settings, settings, graph_count):
    settings = clip_settings | settings | FP32
    expected = run_steps(create_train_step(shapes, settings))
    train_step = create_train_step(shapes, settings)
    recorder = HostRecorder(train_step.get_state)
    torch.testing.assert_close(run_steps(train_step, recorder.wrap_function), expected, atol=0, rtol=0)
    assert recorder.capture_count == graph_count


def test_host_recorder_detects_uncapturable_code():
    with pytest.raises(AssertionError):
        HostRecorder().capture_graph(lambda: torch.ones(2).sum().item())
    with pytest.raises(AssertionError):
        HostRecorder().capture_graph(lambda: torch.tensor([1.0, 2.0]))
    factors = iter(range(1, 10))
    graphed_function = HostRecorder().wrap_function(lambda x: x * next(factors))
    assert [graphed_function(torch.ones(())).item() for _ in range(6)] == [1, 2, 3, 4, 4, 4]


def test_distributed_step_is_captured_around_an_eager_all_reduce(
    shapes, prepared_settings, any_device, monkeypatch
):
    all_reduce = mock.Mock(side_effect=lambda collective, tensor: tensor.mul_(1.5))
    monkeypatch.setattr(distributed, "_run_collective", all_reduce)
    settings = prepared_settings | FP32 | {"method": "erm", "device": any_device}
    expected, _ = run_steps(
        create_train_step(shapes, settings, distributed_context=DistributedContext(world_size=2)),
        wrap_eagerly,
    )
    train_step = create_train_step(shapes, settings, distributed_context=DistributedContext(world_size=2))
    actual, _ = run_steps(
        train_step, HostRecorder(train_step.get_state).wrap_function if any_device == "cpu" else None
    )
    assert all_reduce.call_count == 2 * TOTAL_STEPS
    assert len(train_step.step_functions[None].segments) == 3
    torch.testing.assert_close(actual[:12], expected[:12], atol=0 if any_device == "cpu" else 0.03, rtol=0)


def test_concurrent_calls_return_their_own_results(any_device):
    graphed_function = create_wrapper(any_device)(lambda x: x + 1)
    for _ in range(WARM_UP_CALLS + 1):
        graphed_function(torch.zeros(1000, device=any_device))
    graphed_function.segments.insert(0, lambda: time.sleep(0.001))  # lets another thread run after the copy

    def call_graphed_function(value):
        with torch.cuda.stream(torch.cuda.Stream() if any_device == "cuda" else None):
            return graphed_function(torch.full((1000,), float(value), device=any_device)).mean().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call_graphed_function, range(50))) == pytest.approx(range(1, 51))


def test_calls_work_after_a_first_call_in_inference_mode(any_device):
    graphed_function, x = create_wrapper(any_device)(lambda x: x + 1), torch.ones(2, device=any_device)
    with torch.inference_mode():
        graphed_function(x)
    assert [graphed_function(x * value).tolist() for value in range(5)] == [
        [value + 1] * 2 for value in range(5)
    ]


def test_garbage_collection_is_disabled_only_during_capture():
    enabled = []
    graphed_function = HostRecorder().wrap_function(lambda x: enabled.append(gc.isenabled()) or x + 1)
    for _ in range(WARM_UP_CALLS + 1):
        graphed_function(torch.ones(1))
    assert [*enabled, gc.isenabled()] == [True] * WARM_UP_CALLS + [False, True]


@pytest.mark.parametrize("autotune", [False, True])
def test_cudnn_autotunes_only_inside_functions_that_request_it(autotune, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    flags = []
    graphed_function = HostRecorder().wrap_function(
        lambda x: flags.append(torch.backends.cudnn.benchmark) or x + 1, autotune
    )
    for _ in range(WARM_UP_CALLS + 1):
        graphed_function(torch.ones(1))
        assert not torch.backends.cudnn.benchmark
    assert flags == [autotune] * (WARM_UP_CALLS + 1)


def test_graphs_are_freed_with_their_owner_by_reference_counting(
    shapes, prepared_settings, tiny_run, monkeypatch
):
    monkeypatch.setattr(inference_module, "create_graph_wrapper", lambda device: HostRecorder().wrap_function)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    train_step = create_train_step(shapes, prepared_settings | FP32)
    train_step.graph_wrapper = HostRecorder().wrap_function
    train_step(0, *create_step_inputs(train_step.method))
    inference = Inference(promea.load(tiny_run).classifier, train_step.method.task.hardware, compiled=True)
    graphed_functions = [
        *train_step.step_functions.values(),
        *inference.classifier.network.backbone.functions.values(),
    ]
    references = list(map(weakref.ref, graphed_functions))
    gc.disable()
    try:
        del train_step, inference, graphed_functions
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_transformer_is_served_with_fixed_shapes(any_device, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    config = ModelConfig(("a", "b"), "test_vit", 32, "erm", "photo", "off")
    classifier = Classifier(config, create_network("test_vit", 2, 32, "random"), None).to(any_device).eval()
    inference = Inference(
        classifier, create_device_context(RuntimeConfig(device=any_device, **FP32)), None, True
    )
    pixels = torch.randint(0, 256, (3, 32, 32, 3), dtype=torch.uint8, device=any_device)
    torch.testing.assert_close(inference(pixels), classifier(pixels), atol=3e-3, rtol=0)


def test_recorders_of_one_gpu_share_a_stream(monkeypatch):
    for name in ("Stream", "Event", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, lambda *device: object())
    monkeypatch.setattr(cuda_graphs, "_get_graph_stream", functools.cache(cuda_graphs.GraphStream))
    first, second, other = (cuda_graphs.CudaRecorder(torch.device("cuda", index)) for index in (0, 0, 1))
    assert first.stream is second.stream is not other.stream


@pytest.mark.parametrize("alignment", ["off", "always", "gate", "blend"])
def test_replayed_inference_equals_eager_inference(tiny_run, alignment, any_device, monkeypatch):
    monkeypatch.setattr(inference_module, "create_graph_wrapper", lambda device: create_wrapper(any_device))
    classifier = promea.load(tiny_run, device=any_device).classifier
    inference = Inference(
        classifier, create_device_context(RuntimeConfig(device=any_device, **FP32)), alignment
    )
    network = inference.classifier.network
    if any_device == "cpu":
        network.backbone = inference_module.FixedShapeBackbone(
            classifier.network.backbone, torch.device("cuda"), 6, inference.compiler
        )
    for batch_size in [3, 4, 3, 4, 3, 1, 5]:
        pixels = torch.randint(0, 256, (batch_size, 32, 32, 3), dtype=torch.uint8, device=any_device)
        torch.testing.assert_close(inference(pixels), classifier(pixels, alignment), atol=3e-3, rtol=0)
    assert [size for size, function in network.backbone.functions.items() if function.segments] == [4]


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["quick", "paper"])
@pytest.mark.parametrize("name", METHODS)
def test_gpu_training_replays_and_equals_eager_training(shapes, clip_settings, name, recipe):
    settings = (
        clip_settings | FP32 | {"device": "cuda", "method": name, "recipe": recipe, "steps": TOTAL_STEPS}
    )
    settings |= {"options": {"ascent_steps": 2}} if name == "ada" else {}
    train_step = create_train_step(shapes, settings)
    actual, _ = run_steps(train_step)
    assert any(function.segments for function in train_step.step_functions.values())
    assert actual.isfinite().all()
    expected, _ = run_steps(create_train_step(shapes, settings), wrap_eagerly)
    # Convolutions use TF32 and nondeterministic reductions on a GPU, and training amplifies the difference.
    torch.testing.assert_close(actual[:10], expected[:10], atol=0.03, rtol=0.03)


@pytest.mark.gpu
@pytest.mark.parametrize(("compiled", "precision"), [(True, "fp32"), (False, "fp16")])
def test_gpu_step_never_synchronizes_and_equals_the_float32_step(
    shapes, prepared_settings, compiled, precision
):
    settings = prepared_settings | {"device": "cuda", "options": {"warm_up": 0}}
    train_step = create_train_step(shapes, settings | {"precision": precision}, compiled)
    actual, _ = run_steps(train_step)
    assert train_step.compiler.enabled == compiled
    inputs = create_step_inputs(train_step.method)
    torch.cuda.set_sync_debug_mode("error")
    try:
        train_step(TOTAL_STEPS - 1, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected, _ = run_steps(create_train_step(shapes, settings | FP32), wrap_eagerly)
    torch.testing.assert_close(actual[:10], expected[:10], atol=0.03, rtol=0)


@pytest.mark.gpu
def test_model_trained_on_a_gpu_serves_on_both_devices(shapes, prepared_settings, tmp_path):
    model = promea.train(shapes, tmp_path, **prepared_settings | {"device": "cuda", "steps": TOTAL_STEPS})
    cpu_model = promea.load(tmp_path, device="cpu")
    actual, expected = (
        [row.confidence for row in loaded.predict(shapes / "cartoon")] for loaded in (model, cpu_model)
    )
    assert actual == pytest.approx(expected, abs=0.03)
    pixels = torch.randint(0, 256, (2, 32, 32, 3), dtype=torch.uint8)
    for device in ("cuda", "cpu"):
        torch.testing.assert_close(model(pixels.to(device)), cpu_model(pixels).to(device), atol=0.01, rtol=0)


@pytest.mark.gpu
def test_reserved_memory_does_not_grow_between_runs(shapes, prepared_settings, tmp_path):
    reserved = []
    for index in range(3):
        promea.train(shapes, tmp_path / str(index), **prepared_settings | {"device": "cuda", "steps": 100})
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[2] <= reserved[1] + 2**23
