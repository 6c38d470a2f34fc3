import signal

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torch.nn import functional

import promea
from promea.config.settings import RuntimeConfig, TrainConfig
from promea.data.source_domain import find_source
from promea.engine.resolved_config import apply_overrides, resolve_config
from promea.engine.train_step import TrainStep
from promea.errors import Interrupted
from promea.formats.run import Overrides
from promea.methods.plus import linear_probe
from promea.methods.plus.method import PromeaPlus
from promea.runtime.device import create_device_context
from tests.support import read_weights


def draw_image(cue, label, rng):
    size = {"aspect": ((32, 64), (64, 32))[label], "texture": (64, 64)}.get(cue, (32, 32))
    clouds = Image.fromarray(rng.integers(90, 170, (4, 4), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    pixels = np.array(clouds.convert("RGB"), float)
    if cue == "texture":
        y, x = np.mgrid[:64, :64]
        angle, phase = rng.uniform(0, 2 * np.pi, 2)
        pixels += rng.normal(0, 5, pixels.shape)
        pixels += 8 * np.sin((x * np.cos(angle) + y * np.sin(angle)) * (1.8, 1.3)[label] + phase)[..., None]
    image = Image.fromarray(pixels.astype(np.uint8))
    canvas, (x, y) = ImageDraw.Draw(image), rng.integers(14, 19, 2).tolist()
    if cue == "side":
        offset = 10 * (2 * label - 1)
        canvas.polygon([(x + offset, y), (x - offset, y - 9), (x - offset, y + 9)], fill="black")
    elif cue == "color":  # red and green of equal luminance
        canvas.circle((x, y), 10, ((200, 60, 60), (45, 139, 60))[label])
    elif cue == "shape":
        canvas.regular_polygon((x, y, 12), (3, 12)[label], fill="black")
    return image


def write_dataset(directory, cue):
    rng = np.random.default_rng(0)
    for label in range(2):
        (directory / f"class {label}").mkdir(parents=True)
        for index in range(40):
            draw_image(cue, label, rng).save(directory / f"class {label}" / f"{index}.png")
    return directory


def run_check(data, image_size=32, **changes):
    settings = TrainConfig(image_size=image_size, **changes)
    files = find_source(data, settings)
    config = resolve_config(settings, files)
    hardware = create_device_context(RuntimeConfig(device="cpu"))
    overrides = PromeaPlus.plan_run(files, settings, config.options, config.recipe, hardware)
    return overrides, apply_overrides(config, overrides)


@pytest.mark.models
@pytest.mark.parametrize(
    ("cue", "disabled", "resize"),
    [
        ("side", {"flip"}, "stretch"),
        ("color", {"grey"}, "stretch"),
        ("aspect", set(), "pad"),
        ("shape", set(), "stretch"),
    ],
)
def test_only_the_erasing_transform_is_disabled(tmp_path, cue, disabled, resize):
    overrides, config = run_check(write_dataset(tmp_path, cue), options={"styles": 0, "renderings": 0})
    assert (set(overrides.augmentation), config.recipe.resize) == (disabled, resize)
    for name in disabled:
        assert getattr(config.augmentation, name) == 0
        assert f"--augmentation {name}=0" in "".join(overrides.notes)


@pytest.mark.models
def test_styles_and_regularizers_are_disabled_for_a_texture_class(tmp_path):
    overrides, config = run_check(write_dataset(tmp_path, "texture"), 64, options={"renderings": 0})
    assert overrides.probe_accuracies["styles"] < 75 < overrides.probe_accuracies["unaugmented"]
    assert overrides.options == {"styles": 0, "anchor": 0, "pull": 0, "doodles": 0}
    assert config.options.styles == 0


@pytest.mark.models
def test_changed_setting_is_not_overridden(tmp_path):
    options = {"styles": 0, "renderings": 0}
    overrides, config = run_check(
        write_dataset(tmp_path, "side"), augmentation={"flip": 0.4}, options=options
    )
    assert (overrides.augmentation, config.augmentation.flip) == ({}, 0.4)


@pytest.mark.parametrize("changes", [{"weights": "random"}, {"options": {"check_augmentation": False}}])
def test_skipped_check_overrides_nothing(tmp_path, changes):
    overrides, config = run_check(write_dataset(tmp_path, "side"), **changes)
    assert (overrides.augmentation, overrides.options, overrides.probe_accuracies) == ({}, {}, {})
    assert config.recipe.resize == "stretch"


def test_overrides_equal_explicit_settings_and_survive_a_resume(
    shapes, prepared_settings, tmp_path, monkeypatch
):
    settings = prepared_settings | {"method": "promea-plus"}
    explicit = {"resize": "pad", "augmentation": {"hue": 0.0}, "options": {"inked": 0.0}}
    promea.train(shapes, tmp_path / "explicit", **settings, **explicit)
    run_step = TrainStep.__call__
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(
            PromeaPlus, "plan_run", lambda *_: Overrides({"resize": "pad"}, {"hue": 0.0}, {"inked": 0.0})
        )
        patch.setattr(
            TrainStep, "__call__", lambda *inputs: signal.raise_signal(signal.SIGTERM) or run_step(*inputs)
        )
        promea.train(shapes, tmp_path / "checked", **settings)
    assert promea.train(shapes, tmp_path / "checked", **settings).classifier.config.resize == "pad"
    assert read_weights(tmp_path / "checked") == read_weights(tmp_path / "explicit")


@pytest.mark.models
def test_image_size_doubles_if_the_resize_erases_the_classes(tmp_path):
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:256, :256]
    for label in range(2):
        (tmp_path / f"class {label}").mkdir()
        for index in range(30):
            wave = label * (-1) ** (x, y)[index % 2]
            pixels = 128 + wave + 2 * rng.normal(size=wave.shape)
            Image.fromarray(pixels.round().astype(np.uint8)).save(
                tmp_path / f"class {label}" / f"{index}.png"
            )
    overrides, config = run_check(tmp_path, None, recipe="quick", options={"styles": 0, "renderings": 0})
    assert config.recipe.image_size == 256
    assert "--image-size 256" in overrides.notes[0]


def test_leave_one_out_predictions_equal_refitting(monkeypatch):
    monkeypatch.setattr(linear_probe, "RIDGE_PENALTIES", (0.5,))
    torch.manual_seed(0)
    views, labels = torch.randn(2, 12, 5).double(), torch.arange(12) % 3
    standardized, targets = (views - views[0].mean(0)) / views[0].std(0), functional.one_hot(labels).double()
    kernels = standardized @ standardized[0].T / 5 + linear_probe.INTERCEPT_VARIANCE
    expected = [
        kernels[:, index, rows]
        @ torch.linalg.solve(kernels[0][rows][:, rows] + 0.5 * torch.eye(11), targets[rows])
        for index, rows in enumerate(~torch.eye(12, dtype=torch.bool))
    ]
    actual = linear_probe.predict_leave_one_out(views[0], labels, views[1])
    torch.testing.assert_close(torch.stack(actual), torch.stack(expected, 1), atol=1e-4, rtol=0)
