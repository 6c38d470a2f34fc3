"""`promea` and the paper recipes conform to the paper's Algorithm 1 and section 4.3."""

import json
import signal
from dataclasses import replace

import open_clip
import pytest
import torch
from torch.nn import functional

import promea
from promea.config.recipes import RECIPES
from promea.config.settings import TrainConfig, parse_with_runtime
from promea.data.augmentation import Augmentation
from promea.engine import run
from promea.engine.train_step import TrainStep
from promea.errors import Interrupted
from promea.methods.base import Update
from promea.models.classifier import Classifier
from promea.prompts.clip import Clip
from tests.engine.test_resume import patch_before_step
from tests.support import build_method, create_step_inputs, read_weights


def test_diversity_loss_moves_the_styles_away_from_a_fixed_source_prompt(shapes, clip_settings):
    options = {"diversity": 1.0, "prompt_rate": 3e-4}
    method = build_method(
        shapes, clip_settings | {"recipe": "paper", "precision": "fp32", "options": options}
    )
    context, tokenize = method.styles.context, open_clip.get_tokenizer("ViT-B-32")
    clip = Clip(clip_settings["clip"], "", method.task.hardware)
    source = clip.model.encode_text(tokenize("an image styled as a photo"))[0]

    def compute_divergences():
        styles = functional.log_softmax(context(torch.tensor([0])).styles.detach() / 2, dim=1)
        return (styles.exp() * (styles - functional.log_softmax(source / 2, dim=0))).sum(1)

    before = compute_divergences()
    method.updates = lambda phase: [
        Update(lambda batch: method.compute_loss_terms(batch, phase)["diversity"], ("prompts",))
    ]
    train_step = TrainStep(method, Augmentation(), 8, compiled=False)
    for step in range(8):
        train_step(step, *create_step_inputs(method))
    assert (compute_divergences() > 1.03 * before).all()
    torch.testing.assert_close(context(torch.tensor([0])).source, source, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("recipe", "expected"), [("paper", "gate"), ("paper-officehome", "gate"), ("standard", "blend")]
)
def test_default_alignment_follows_the_recipe(shapes, prepared_settings, recipe, expected):
    assert build_method(shapes, prepared_settings | {"recipe": recipe}).alignment == expected


@pytest.mark.parametrize(("recipe", "last_factor"), [("paper", 1.0), ("paper-officehome", 0.1)])
def test_learning_rate_drops_only_on_officehome(recipe, last_factor):
    factors = [RECIPES[recipe](1000).get_learning_rate_factor(step, 100) for step in (0, 79, 80, 99)]
    assert factors == [1, 1, last_factor, last_factor]


def test_warm_up_is_validated_without_alignment_and_never_selected(
    shapes, prepared_settings, tmp_path, monkeypatch
):
    validated_modes, callback_modes, forward = [], [], Classifier.forward
    monkeypatch.setattr(
        Classifier, "forward", lambda self, x, mode: validated_modes.append(mode) or forward(self, x, mode)
    )
    overrides = {"recipe": "paper", "steps": 50, "options": {"warm_up": 0.9}}
    run.run_training(
        shapes,
        tmp_path,
        *parse_with_runtime(prepared_settings | overrides, TrainConfig),
        validation_callback=lambda _, __, classifier: callback_modes.append(classifier.config.alignment),
    )
    assert validated_modes == callback_modes == ["off", "off", "gate"]
    epochs = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [epoch["selected"] for epoch in epochs] == [False, False, True]
    assert promea.load(tmp_path).classifier.config.alignment == "gate"


def test_format_1_checkpoint_with_a_learned_source_context_resumes(shapes, clip_settings, tmp_path):
    settings = clip_settings | {"steps": 30, "recipe": "paper"}
    promea.train(shapes, tmp_path / "expected", **settings)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch_before_step(patch, 25, lambda train_step: signal.raise_signal(signal.SIGTERM))
        promea.train(shapes, tmp_path / "actual", **settings)

    path = tmp_path / "actual" / "checkpoint.pt"
    checkpoint = torch.load(path) | {"format": 1}
    checkpoint |= checkpoint.pop("rank_states")[0]
    tensors, selected = checkpoint["tensors"], checkpoint["progress"]["selected_state"]
    for state, key in [
        (tensors, "method.styles.context.specific"),
        (tensors, "momentum.prompts.1"),
        (selected, "styles.context.specific"),
    ]:
        state[key] = torch.cat([state[key], torch.randn_like(state[key][:1])])
    del checkpoint["grad_scaler"]
    torch.save(checkpoint, path)
    promea.train(shapes, tmp_path / "actual", **settings)
    assert read_weights(tmp_path / "actual") == read_weights(tmp_path / "expected")


def test_resumed_run_keeps_its_recorded_schedule(shapes, prepared_settings, tmp_path):
    settings, create_recipe = prepared_settings | {"recipe": "paper"}, RECIPES["paper"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(RECIPES, "paper", lambda count: replace(create_recipe(count), schedule="step"))
        promea.train(shapes, tmp_path / "expected", **settings)
        patch_before_step(patch, 2, lambda train_step: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(Interrupted):
            promea.train(shapes, tmp_path / "actual", **settings)
    promea.train(shapes, tmp_path / "actual", **settings)
    assert read_weights(tmp_path / "actual") == read_weights(tmp_path / "expected")
