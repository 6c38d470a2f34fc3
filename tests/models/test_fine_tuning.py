import signal

import pytest
import timm
import torch
from safetensors.torch import save_file

import promea
from promea.config.settings import TrainConfig, parse_config
from promea.data.augmentation import Augmentation
from promea.data.source_domain import find_source
from promea.engine.resolved_config import resolve_config
from promea.engine.run_directory import RunDirectory
from promea.engine.train_step import TrainStep
from promea.errors import Interrupted, PromeaError
from promea.models.fine_tuning import list_blocks
from tests.support import TINY_SETTINGS, build_method, create_step_inputs, read_weights


@pytest.fixture
def transformer_settings(prepared_settings, tmp_path):
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "vit.safetensors")
    return prepared_settings | {"backbone": "test_vit", "weights": tmp_path / "vit.safetensors"}


@pytest.mark.parametrize("name", ["erm", "promea", "promea-plus", "fact"])
def test_pretrained_transformer_under_sgd_gets_half_the_rate_and_a_clipped_gradient(
    shapes, transformer_settings, name
):
    method = build_method(
        shapes, transformer_settings | {"method": name, "weight_decay": 0, "optimizer": "sgd"}
    )
    method.network.head.weight.data.normal_(std=10)  # makes the gradient norm exceed 1
    train_step = TrainStep(method, Augmentation(), 10, False)
    train_step(5, *create_step_inputs(method))
    optimizer = train_step.optimizers["network"]
    assert optimizer.peak_learning_rate == 0.002
    # After one step, the momentum is the gradient.
    assert torch.nn.utils.get_total_norm(optimizer.state_tensors) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "rate", "revision"),
    [
        ({}, 1e-4, 2),
        ({"optimizer": "sgd"}, 0.002, 2),
        ({"learning_rate": 0.01}, 0.01, 2),
        ({"weights": "random"}, 0.004, 1),
        ({"weights": "random", "backbone": "test_resnet"}, 0.004, 1),
    ],
)
def test_rate_and_revision_follow_the_backbone(shapes, transformer_settings, changes, rate, revision):
    values = transformer_settings | {"method": "erm"} | changes
    assert build_method(shapes, values).get_resolved_options() == {"learning_rate": rate}
    settings = parse_config(TrainConfig, {key: values[key] for key in values if key != "device"}, "setting")
    assert resolve_config(settings, find_source(shapes, settings)).identity.revision == revision


def test_explicit_recipe_rate_is_another_run_than_the_lowered_default(shapes, transformer_settings):
    values = {key: transformer_settings[key] for key in ("source", "backbone", "weights", "image_size")}
    configs = [parse_config(TrainConfig, values | {"learning_rate": x}, "setting") for x in (None, 0.004)]
    default, explicit = (resolve_config(config, find_source(shapes, config)).identity for config in configs)
    assert default.settings == explicit.settings and default.compute_hash() != explicit.compute_hash()


def test_adamw_step_equals_torch_with_layer_wise_rates(shapes, transformer_settings):
    method = build_method(shapes, transformer_settings | {"method": "erm", "precision": "fp32"})
    assert (method.task.recipe.optimizer, method.task.recipe.head_init) == ("adamw", "probe")
    train_step = TrainStep(method, Augmentation(), 10, False)
    optimizer, network = train_step.optimizers["network"], method.network
    rates = {network.head.weight: 3e-4, network.backbone.norm.bias: 1e-4}
    rates[network.backbone.blocks[-2].mlp.fc1.weight] = 0.8e-4
    rates[network.backbone.pos_embed] = 1e-4 * 0.8 ** len(network.backbone.blocks)
    copies = {parameter: parameter.detach().clone() for parameter in rates}
    groups = [{"params": [copies[x]], "lr": rates[x], "weight_decay": 0.05 * (x.ndim > 1)} for x in rates]
    reference = torch.optim.AdamW(groups)
    optimizer.set_rate_factor(1.0)
    for _ in range(3):
        for parameter, copy in copies.items():
            parameter.grad = copy.grad = torch.randn_like(parameter)
        optimizer.optimizer.step()
        reference.step()
    torch.testing.assert_close([x.detach() for x in copies], list(copies.values()), atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["resnet18", "vit_base_patch32_clip_224", "convnext_atto", "test_efficientnet"]
)
def test_blocks_list_every_parameter_in_order(name):
    with torch.device("meta"):
        backbone = timm.create_model(name, num_classes=0)
    blocks = list_blocks(backbone)
    order = {parameter: index for index, parameter in enumerate(backbone.parameters())}
    assert len(blocks) > 3
    assert [index for block in blocks for index in sorted(map(order.get, block))] == list(range(len(order)))


@pytest.mark.parametrize(("method", "freeze"), [("erm", 1), ("erm", 0.5), ("promea", 1), ("mixstyle", 0.5)])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_frozen_blocks_are_unchanged_and_absent_from_checkpoints(
    shapes, prepared_settings, tmp_path, monkeypatch, method, freeze, optimizer
):
    settings = prepared_settings | {"method": method, "freeze": freeze, "optimizer": optimizer}
    initial = build_method(shapes, settings).network.backbone.state_dict()
    actual = promea.train(shapes, tmp_path / "whole", **settings).classifier.network.backbone.state_dict()
    changed = {key for key in initial if not torch.equal(initial[key], actual[key])}
    assert not changed & {"conv1.0.weight", "bn1.running_mean"}
    assert bool(changed) == (freeze < 1)

    run_step = TrainStep.__call__
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(TrainStep, "__call__", lambda *x: signal.raise_signal(signal.SIGTERM) or run_step(*x))
        promea.train(shapes, tmp_path / "resumed", **settings)
    keys = RunDirectory(tmp_path / "resumed").load_checkpoint().rank_states[0].tensors
    assert "method.network.head.weight" in keys and "method.network.backbone.conv1.0.weight" not in keys
    promea.train(shapes, tmp_path / "resumed", **settings)
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "whole")


def test_freezing_a_whole_parameter_group_raises(shapes, tmp_path):
    with pytest.raises(PromeaError, match=r"freeze=1\.0 leaves one of this method's parameter groups empty"):
        promea.train(shapes, tmp_path, **TINY_SETTINGS, method="sagnet", freeze=1)
