import pytest

from promea.config.settings import TrainConfig
from promea.errors import PromeaError
from promea.methods.plus.options import PlusOptions, resolve_options
from promea.models.fine_tuning import BackboneProperties

RESNET = BackboneProperties(is_pretrained=True, is_clip=False, has_batch_norm=True)
TRANSFORMER = RESNET._replace(has_batch_norm=False)
CLIP = TRANSFORMER._replace(is_clip=True)
CUSTOM = TRANSFORMER._replace(is_pretrained=False)


@pytest.mark.parametrize(
    ("backbone", "expected"),
    [
        (RESNET, (1.5, 0.35, 2, 0, None, "selective")),
        (TRANSFORMER, (1.5, 0.35, 2, 0, 1, "selective")),
        (CLIP, (3, 0.35, 0, 0.7, 1, "off")),
        (CUSTOM, (0, 0, 0, 0, 1, "selective")),
    ],
)
def test_defaults_follow_the_backbone(backbone, expected):
    resolved = resolve_options(PlusOptions(), TrainConfig(), backbone, 0.75, 0.5)
    names = "anchor", "pull", "doodles", "frozen", "max_grad_norm", "alignment"
    assert tuple(getattr(resolved, name) for name in names) == expected


@pytest.mark.parametrize("value", [0, 0.5])
@pytest.mark.parametrize("backbone", [RESNET, CLIP, CUSTOM])
def test_explicit_values_override_the_defaults(backbone, value):
    options = PlusOptions(anchor=value, pull=value, doodles=value, frozen=value)
    resolved = resolve_options(options, TrainConfig(), backbone, 0.75, 0.5)
    assert (resolved.anchor, resolved.pull, resolved.doodles, resolved.frozen) == (value,) * 4


def test_distillation_weight_is_zero_without_restyled_views():
    options = PlusOptions(styles=0, renderings=0, anchor=3)
    assert resolve_options(options, TrainConfig(), RESNET, 0, 0).anchor == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"anchor": -1}, "anchor=-1.*>= 0"),
        ({"wobble": 0.2}, r"wobble=0\.2.*<= 0\.1"),
        ({"styles": 0.6}, "renderings must be at most 1, not 1.15"),
        ({"reading": "feature"}, "requires reading='image', not 'feature'"),
        ({"domain_context": " "}, "domain_context must contain a word"),
    ],
)
def test_invalid_option_is_reported_with_its_value(options, message):
    with pytest.raises(PromeaError, match=message):
        PlusOptions(**options)
