"""The training step and aligned inference through torch.compile's real code generator."""

import functools
import json

import pytest
import torch

import promea
from promea.config.settings import RuntimeConfig
from promea.data.augmentation import Augmentation
from promea.engine.train_step import TrainStep
from promea.runtime.compilation import Compiler
from promea.runtime.device import create_device_context
from promea.serving import inference as inference_module
from promea.serving.inference import Inference
from tests.support import build_method, create_step_inputs


def test_the_compiled_step_equals_the_eager_one(shapes, clip_settings):
    results = []
    for compiled in (False, True):
        method = build_method(shapes, clip_settings | {"precision": "fp32", "recipe": "paper"})
        train_step = TrainStep(method, Augmentation(), 9, compiled)
        results.append(
            ([train_step(step, *create_step_inputs(method)) for step in (4, 5)], train_step.get_state())
        )
        assert train_step.compiler.enabled == compiled
    (eager_losses, eager), (compiled_losses, state) = results
    torch.testing.assert_close(compiled_losses, eager_losses, atol=1e-3, rtol=1e-2)
    # In norm, because rounding switches a few ReLUs, and with them single entries of the gradients.
    for name, expected in eager.items():
        assert (state[name] - expected).double().norm() <= 1e-3 + 0.05 * expected.double().norm(), name


def test_compiled_aligned_inference_equals_the_eager_one(tiny_run, any_device, monkeypatch):
    monkeypatch.setattr(inference_module, "get_inference_batch_size", lambda device, size: 4)
    classifier, hardware = (
        promea.load(tiny_run).classifier,
        create_device_context(RuntimeConfig(device=any_device)),
    )
    pixels = torch.randint(0, 256, (4, 32, 32, 3), dtype=torch.uint8, device=any_device)
    compiled = Inference(classifier, hardware, "gate", compiled=True)
    torch.testing.assert_close(
        compiled(pixels), Inference(classifier, hardware, "gate")(pixels), atol=0.02, rtol=0
    )
    assert compiled.compiler.enabled


def test_a_compiled_run_saves_a_model_that_opens_without_compiling(
    shapes, prepared_settings, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    for mode in ("on", "off"):
        promea.train(
            shapes, tmp_path / mode, **prepared_settings | {"steps": 1}, compile=mode, precision="fp32"
        )
    monkeypatch.delattr(torch, "compile")
    assert json.loads((tmp_path / "on" / "run.json").read_text())["machine"]["compiled"]
    weights = [promea.load(tmp_path / mode).state_dict() for mode in ("on", "off")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)


def test_without_a_cpp_compiler_it_runs_eagerly_after_one_notice(caplog):
    from torch._inductor import config

    compiler = Compiler(enabled=True)
    with config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        results = [compiler(lambda x, n=n: x.sin() + n)(torch.zeros(3)) for n in (1, 2)]
    assert [result.tolist() for result in results] == [[1.0] * 3, [2.0] * 3]
    assert caplog.text.count("Running eagerly") == 1


def test_a_failing_backward_compilation_falls_back_to_eager(caplog, monkeypatch):
    from torch._dynamo.backends.common import aot_autograd

    def raise_error(graph, inputs):
        raise RuntimeError("no backward kernel")

    backend = aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=raise_error)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    x = torch.zeros(3, requires_grad=True)
    Compiler(enabled=True)(lambda x: x.sin().sum())(x).backward()
    assert x.grad.tolist() == [1.0] * 3
    assert "Running eagerly" in caplog.text


def test_a_graph_break_is_an_error():
    def break_graph(x):
        torch._dynamo.graph_break()
        return x

    with pytest.raises(torch._dynamo.exc.Unsupported):
        Compiler(enabled=True)(break_graph)(torch.zeros(3))
