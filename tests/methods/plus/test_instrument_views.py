import pytest
import torch

from promea.config.settings import TrainConfig
from promea.data.augmentation import Augmentation
from promea.methods.plus.instrument_views import NO_EFFECTS, InstrumentEffects, imitate_instrument
from promea.methods.plus.options import PlusOptions, resolve_effects
from promea.methods.plus.restyler import render_views
from tests.support import build_method


def apply_effect(images, name):
    torch.manual_seed(0)
    return imitate_instrument(images, NO_EFFECTS._replace(**{name: 1.0}))


@pytest.fixture
def images(any_device):
    return (0.3 + 0.3 * torch.rand(16, 3, 33, 33, generator=torch.Generator().manual_seed(1))).to(any_device)


def test_no_effect_keeps_the_images(images):
    torch.testing.assert_close(imitate_instrument(images, NO_EFFECTS), images)


@pytest.mark.parametrize("name", InstrumentEffects._fields)
def test_each_effect_changes_the_images_within_their_range(images, name):
    views = apply_effect(images, name)
    assert (views - images).abs().max() > 0.02
    assert views.shape == images.shape and 0 <= views.min() <= views.max() <= 1


@pytest.mark.parametrize("name", InstrumentEffects._fields)
def test_only_stain_changes_the_color_of_gray(images, name):
    views = apply_effect(images[:, :1].repeat(1, 3, 1, 1), name)
    assert (views.std(1).max() > 1e-3) == (name == "stain")


def test_blur_keeps_the_mean_and_specks_only_darken(images):
    blurred = apply_effect(images, "blur")
    torch.testing.assert_close(blurred.mean((2, 3)), images.mean((2, 3)), atol=1e-4, rtol=0)
    assert blurred.std() < images.std()
    assert (apply_effect(images, "specks") <= images + 1e-6).all()


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_uniform_images_stay_finite(value):
    assert imitate_instrument(torch.full((8, 3, 16, 16), value), InstrumentEffects()).isfinite().all()


@pytest.mark.parametrize(
    ("augmentation", "disabled"),
    [({}, []), ({"flip": 0}, ["turns"]), ({"min_area": 1}, ["turns", "zoom"]), ({"hue": 0}, ["stain"])],
)
def test_disabled_base_augmentation_disables_its_effects(augmentation, disabled):
    effects = resolve_effects(PlusOptions(), Augmentation(**augmentation))
    assert [name for name, strength in effects._asdict().items() if not strength] == disabled


def test_live_views_have_instrument_rows(shapes, prepared_settings):
    options = {"instruments": 0.25, "styles": 0.25, "renderings": 0}
    method = build_method(shapes, prepared_settings | {"method": "promea-plus", "options": options})
    assert method.restyler.assign_rows(8) == {
        "clean": range(4),
        "amplitude": range(4, 6),
        "instrument": range(6, 8),
    }
    pixels = method.task.source.store.pixels[:4]
    identity = PlusOptions(**NO_EFFECTS._asdict())
    views = render_views(
        pixels, "instruments", identity, TrainConfig(augmentation={"min_area": 1, "flip": 0})
    )
    torch.testing.assert_close(views, pixels.permute(0, 3, 1, 2) / 255, atol=0.005, rtol=0)
