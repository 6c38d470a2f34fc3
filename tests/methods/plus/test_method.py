import copy
import json

import pytest
import safetensors.torch
import timm
import torch
from torch.nn import functional

import promea
from promea.data.augmentation import Augmentation
from promea.engine.train_step import TrainStep
from promea.errors import PromeaError
from promea.methods.base import Batch
from promea.ops.augment import encode
from promea.prompts.clip import Clip
from promea.prompts.text_embeddings import embed_names_in_styles
from promea.runtime.pretrained import download_hub_file
from tests.methods import test_contract as contract
from tests.runtime import test_cuda_graphs as replay
from tests.support import (
    TINY_SETTINGS,
    build_method,
    create_step_inputs,
    get_first_batch,
    precompute_one_step,
    read_weights,
)

PLUS = {"method": "promea-plus"}
NO_RESTYLING = {"styles": 0, "renderings": 0}
ONLY_INVERTED = dict.fromkeys(["styles", "strokes", "outlines", "flat", "inked", "filled", "convolved"], 0)
# Exactly 0 would also make the stylizations preserve colors.
NEGLIGIBLE_JITTER = dict.fromkeys(["jitter", "hue", "grey"], 1e-6)


def write_weights_file(directory, name):
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model(name).state_dict(), directory / "weights.safetensors")
    return {"backbone": name, "weights": str(directory / "weights.safetensors")}


@pytest.fixture(scope="module")
def full_settings(clip_settings, tmp_path_factory):
    """Settings that enable every feature. Weights from a file count as pretrained."""
    pretrained = write_weights_file(tmp_path_factory.mktemp("weights"), "test_resnet")
    return clip_settings | PLUS | pretrained | {"options": {"frozen": 0.2}}


def override_options(settings, **options):
    return settings | {"options": settings.get("options", {}) | options}


def create_batch(method):
    pixels, labels, _, indices, precomputed = create_step_inputs(method)
    random = precomputed | method.recall(pixels, indices)
    return Batch(pixels, labels, *Augmentation().draw(pixels), random, torch.zeros_like(labels))


def test_step_with_all_features_compiles_without_a_graph_break(shapes, full_settings, monkeypatch):
    contract.test_compiled_step_has_no_graph_break_and_matches_eager(shapes, full_settings, monkeypatch)


def test_run_with_all_features_resumes_bit_identically(shapes, full_settings, tmp_path, monkeypatch):
    contract.test_resumed_run_and_saved_model_match_uninterrupted_run(
        shapes, full_settings, tmp_path, monkeypatch
    )
    assert promea.load(tmp_path / "uninterrupted").classifier.config.alignment == "selective"


def test_weights_equal_erm_with_all_features_disabled(shapes, full_settings, tmp_path):
    promea.train(
        shapes, tmp_path / "plus", **full_settings | {"options": NO_RESTYLING | {"head": "random", "pull": 0}}
    )
    promea.train(shapes, tmp_path / "erm", **full_settings | {"method": "erm", "options": {}})
    assert read_weights(tmp_path / "plus") == read_weights(tmp_path / "erm")


def test_resolved_options_are_recorded_and_reproduce_the_run(shapes, full_settings, tmp_path):
    promea.train(shapes, tmp_path / "default", **full_settings)
    options = json.loads((tmp_path / "default" / "run.json").read_text())["resolved_options"]
    learning_rate = options.pop("learning_rate")
    assert options == {"anchor": options["anchor"], "pull": 0.35, "doodles": 2, "frozen": 0.2, "head": "text"}
    assert 0 < options["anchor"] <= 6
    promea.train(
        shapes,
        tmp_path / "explicit",
        **override_options(full_settings, **options),
        learning_rate=learning_rate,
    )
    assert read_weights(tmp_path / "explicit") == read_weights(tmp_path / "default")


def test_loss_equals_cross_entropy_plus_distillation(shapes, full_settings):
    method = build_method(shapes, override_options(full_settings, anchor=2) | {"precision": "fp32"}).eval()
    network, batch = method.network, create_batch(method)
    teacher_features = network.extract_features(encode(batch.pixels, network.encoding))[3:]
    features = network.extract_features(torch.cat([method.inputs(batch)[:3], batch.random["restyled"]]))
    logits = network.head(features)
    total = functional.cross_entropy(logits[:3], batch.labels[:3], reduction="sum")
    total += functional.cross_entropy(logits[3:], batch.labels[3:], reduction="sum", label_smoothing=0.1)
    distillation_loss = (features[3:] - teacher_features).square().sum() / teacher_features.square().sum()
    assert distillation_loss > 0.01
    torch.testing.assert_close(method.loss(batch), total / 12 + 2 * distillation_loss, atol=1e-3, rtol=1e-3)


def test_teacher_features_come_from_the_initial_weights_and_are_cached(shapes, full_settings):
    method = build_method(shapes, full_settings | {"precision": "fp32"})
    initial = copy.deepcopy(method.network).eval()
    pixels, _, _, indices, _ = create_step_inputs(method, 24)
    train_step = TrainStep(method, Augmentation(), 3, False)
    for step in range(3):
        train_step(step, *create_step_inputs(method, 12))
    expected = initial.extract_features(encode(pixels, initial.encoding)).detach()
    torch.testing.assert_close(method.teacher.get_features(pixels[6:18], indices[6:18]), expected[6:18])
    method.teacher.backbone = None
    torch.testing.assert_close(method.teacher.get_features(pixels[:18:2], indices[:18:2]), expected[:18:2])


def test_distillation_weight_and_debiased_styles_follow_the_source_statistics(shapes, full_settings):
    painting, cartoon, sketch = (
        build_method(shapes, full_settings | {"source": source, "image_size": 96})
        for source in ("painting", "cartoon", "sketch")
    )
    assert max(cartoon.resolved.anchor, sketch.resolved.anchor) < 0.2 * painting.resolved.anchor
    assert [len(method.debiaser.content_free_images) for method in (painting, cartoon, sketch)] == [2, 1, 2]


def test_replayed_step_with_all_features_equals_eager_step(shapes, full_settings):
    replay.test_replayed_training_equals_eager_training(shapes, full_settings, {}, graph_count=2)


def test_predictor_interpolates_a_copy_of_the_weights(shapes, full_settings):
    method = build_method(shapes, override_options(full_settings, pull=0.25, doodles=0))
    initial = copy.deepcopy(method.network.state_dict())
    train_step = TrainStep(method, Augmentation(), 3, False)
    for step in range(3):
        train_step(step, *create_step_inputs(method))
    interpolated, trained = method.predictor()[0].state_dict(), method.network.state_dict()
    assert torch.equal(trained["backbone.conv1.0.weight"], initial["backbone.conv1.0.weight"]), (
        "a frozen weight changed"
    )
    for name in ("head.weight", "backbone.layer4.0.conv1.weight", "backbone.bn1.running_mean"):
        assert not torch.equal(trained[name], initial[name])
        torch.testing.assert_close(interpolated[name], trained[name].lerp(initial[name], 0.25))


def test_debiasing_changes_only_the_predictor_head_and_reduces_logit_variance(shapes, full_settings):
    method = build_method(shapes, full_settings | {"precision": "fp32"})
    trained, debiased = copy.deepcopy(method.network).eval(), method.predictor()[0].eval()
    assert torch.equal(method.network.head.weight, trained.head.weight)
    changed_names = [
        name for name, tensor in debiased.state_dict().items() if not tensor.equal(trained.state_dict()[name])
    ]
    assert changed_names == ["head.weight"]
    image_sets = [encode(pixels, trained.encoding) for pixels in method.debiaser.content_free_images]
    before, after = (
        sum(network(images).mean(0).var() for images in image_sets) for network in (trained, debiased)
    )
    assert after < 0.8 * before


def test_random_weights_are_no_interpolation_or_distillation_target(
    shapes, prepared_settings, full_settings, tmp_path
):
    method = build_method(shapes, prepared_settings | PLUS)
    assert method.resolved.pull == 0 and method.teacher is None and method.debiaser is None
    assert (
        "head.weight"
        not in build_method(shapes, override_options(full_settings, head="random")).initial_state
    )
    with pytest.raises(PromeaError, match=r"pull=0\.3 requires pretrained weights"):
        promea.train(shapes, tmp_path, **override_options(prepared_settings | PLUS, pull=0.3))


@pytest.mark.parametrize("value", [0, 128, 255])
def test_blank_images_give_finite_gradients(shapes, full_settings, value):
    method = build_method(shapes, full_settings)
    pixels, labels, _, indices, _ = create_step_inputs(method, 30)
    random = precompute_one_step(method, pixels.fill_(value)) | method.recall(pixels, indices)
    batch = Batch(pixels, labels, *Augmentation().draw(pixels), random, torch.zeros_like(labels))
    with method.task.hardware.autocast():
        method.loss(batch).backward()
    assert all(param.grad.isfinite().all() for param in method.parameters() if param.requires_grad)


@pytest.mark.parametrize("batch_size", [2, 4, 7, 32, 33])
@pytest.mark.parametrize(
    "fractions", [{}, {"styles": 0}, {"renderings": 0}, {"styles": 0.3, "renderings": 0.7}]
)
def test_view_types_partition_the_batch(shapes, prepared_settings, batch_size, fractions):
    restyler = build_method(shapes, override_options(prepared_settings | PLUS, **fractions)).restyler
    assert [row for rows in restyler.assign_rows(batch_size).values() for row in rows] == list(
        range(batch_size)
    )


def restyle_image(image, shapes, settings, **augmentation):
    method = build_method(shapes, settings | PLUS | {"augmentation": augmentation, "precision": "fp32"})
    return method.restyler(image.repeat(1, 64, 1, 1, 1), torch.eye(3, 4))[0]


def test_restyled_views_keep_their_step_and_row(shapes, prepared_settings):
    method = build_method(
        shapes,
        override_options(prepared_settings | PLUS, **ONLY_INVERTED) | {"augmentation": NEGLIGIBLE_JITTER},
    )
    levels = 5 * torch.arange(36, dtype=torch.uint8).view(3, 12)
    views = method.restyler(levels[..., None, None, None].expand(3, 12, 32, 32, 3), torch.eye(3, 4))
    torch.testing.assert_close(views.float().mean((2, 3, 4)), 1 - levels[:, 5:] / 255, atol=0.005, rtol=0)


def test_views_preserve_color_and_orientation_if_their_augmentation_is_disabled(shapes, prepared_settings):
    image = torch.randint(60, 90, (32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    image[:, :16, 0] += 120
    image[:, 16:, 2] += 120

    def is_red_left_of_blue(views):
        return (views[..., :6].mean((2, 3)).argmax(1) == 0) & (views[..., -6:].mean((2, 3)).argmax(1) == 2)

    assert is_red_left_of_blue(restyle_image(image, shapes, prepared_settings, hue=0, grey=0, flip=0)).all()
    assert not is_red_left_of_blue(restyle_image(image, shapes, prepared_settings, flip=0)).all()


def test_alignment_is_off_with_preserved_colors_or_without_styles(shapes, prepared_settings):
    assert build_method(shapes, prepared_settings | PLUS | {"augmentation": {"hue": 0}}).alignment == "off"
    assert build_method(shapes, override_options(prepared_settings | PLUS, styles=0)).alignment == "off"


def test_views_preserve_geometry_if_cropping_is_disabled(shapes, prepared_settings):
    image = torch.randint(256, (32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    views = restyle_image(
        image,
        shapes,
        override_options(prepared_settings, **ONLY_INVERTED),
        min_area=1,
        flip=1e-6,
        **NEGLIGIBLE_JITTER,
    )
    torch.testing.assert_close(views[-1], 1 - image.permute(2, 0, 1) / 255, atol=1e-3, rtol=0)


def test_numbered_classes_train_without_text(writable_shapes, full_settings, tmp_path, caplog):
    for index, directory in enumerate(sorted((writable_shapes / "photo").iterdir())):
        directory.rename(directory.with_name(str(index)))
    model = promea.train(writable_shapes, tmp_path / "run", **full_settings)
    assert model.classes == tuple("012345")
    assert "initialized without text" in caplog.text


def test_prepared_styles_need_no_clip(shapes, prepared_settings, full_settings, tmp_path, monkeypatch):
    monkeypatch.delattr(Clip, "model")
    model = promea.train(shapes, tmp_path, **prepared_settings | PLUS | {"weights": full_settings["weights"]})
    assert model.classifier.aligner.config.style_names == ("one", "two", "three")


def test_custom_backbone_defaults_to_no_distillation_or_interpolation(shapes, clip_settings, tmp_path):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 2), torch.nn.ReLU())
    settings = {
        name: value for name, value in clip_settings.items() if name not in ("backbone", "weights")
    } | PLUS
    promea.train(shapes, tmp_path / "default", backbone=module, **settings)
    promea.train(shapes, tmp_path / "none", backbone=module, **override_options(settings, anchor=0, pull=0))
    assert read_weights(tmp_path / "default") == read_weights(tmp_path / "none")


@pytest.mark.parametrize("name", ["promea", "promea-plus"])
def test_random_prompts_give_a_seeded_style_bank(shapes, clip_settings, name):
    def build_bank(seed=0, **options):
        method = build_method(shapes, clip_settings | {"method": name, "seed": seed, "options": options})
        return method.predictor()[1].bank

    random = build_bank(prompts="random")
    assert torch.equal(random, build_bank(prompts="random"))
    assert not torch.allclose(random, build_bank(seed=1, prompts="random"))
    assert not torch.allclose(random, build_bank())


@pytest.mark.models
def test_clip_backbone_is_initialized_as_the_zero_shot_classifier(shapes):
    weights = download_hub_file(
        "timm/vit_base_patch32_clip_224.openai", "open_clip_model.safetensors", "--weights"
    )
    clip_backbone = {"backbone": "vit_base_patch32_clip_224.openai", "weights": weights, "image_size": 224}
    settings = (
        TINY_SETTINGS
        | PLUS
        | clip_backbone
        | {"styles": ("sketch",), "options": NO_RESTYLING, "precision": "fp32"}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("promea.models.linear_heads.SAMPLE_SIZE", 12)
        patch.setattr(
            "promea.methods.plus.head_initialization.compute_initial_head",
            lambda *args: (args[2], torch.zeros(6)),
        )
        method = build_method(shapes, settings).eval()
    assert method.task.recipe.backbone == "vit_base_patch32_clip_quickgelu_224.openai"

    clip, (pixels, _) = Clip("ViT-B-32-quickgelu", "openai", method.task.hardware), get_first_batch(method, 3)
    classes = embed_names_in_styles(clip, method.task.source.classes, "a photo of a", ["sketch"])
    expected = clip.embed_images(pixels.permute(0, 3, 1, 2) / 255) @ (classes - classes.mean(0)).T
    with torch.no_grad():
        logits = method.network(encode(pixels, method.network.encoding))
    assert functional.cosine_similarity(logits, expected).min() > 0.999
