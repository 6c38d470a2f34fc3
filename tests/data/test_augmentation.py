import pytest
import torch

from promea.data.augmentation import LUMA_WEIGHTS, Augmentation
from promea.errors import PromeaError
from promea.ops.augment import augment, encode

IDENTITY = torch.eye(3, 4)
NOTHING = {"min_area": 1, "jitter": 0, "hue": 0, "grey": 0, "flip": 0}
MANY = torch.zeros(4000, 1, 1, 3, dtype=torch.uint8)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def images():
    # Mid-range colours, so that no clamp interferes.
    return torch.randint(70, 110, (32, 9, 12, 3), dtype=torch.uint8)


def only(**settings):
    return Augmentation(**NOTHING | settings)


def augmented(augmentation, images):
    return augment(images, *augmentation.draw(images), IDENTITY)


def test_with_everything_off_nothing_changes(images):
    torch.testing.assert_close(augmented(only(), images), encode(images, IDENTITY))


def test_flip_mirrors_left_to_right(images):
    torch.testing.assert_close(augmented(only(flip=1), images), encode(images, IDENTITY).flip(3))


@pytest.mark.parametrize("min_area", [0.08, 0.8])
def test_crops_span_their_range_and_stay_inside(min_area):
    warp, _ = Augmentation(min_area=min_area).draw(MANY)
    size = warp.diagonal(dim1=1, dim2=2).abs()
    area, aspect = size.prod(1), size[:, 0] / size[:, 1]
    assert (size + warp[:, :, 2].abs()).max() <= 1 + 1e-6
    assert [area.min(), area.mean(), area.max()] == pytest.approx([min_area, (1 + min_area) / 2, 1], abs=0.01)
    assert 3 / 4 <= aspect.min() < 0.85 and 1.18 < aspect.max() <= 4 / 3
    assert warp[:, :, 2].mean().abs() < 0.01 < warp[:, :, 2].std()


def test_flip_and_grey_come_at_their_rates():
    warp, colour = Augmentation(flip=0.3, grey=0.2).draw(MANY)
    assert (warp[:, 0, 0] < 0).float().mean() == pytest.approx(0.3, abs=0.03)
    assert (colour[:, 0] == colour[:, 1]).all(1).float().mean() == pytest.approx(0.2, abs=0.03)


def test_jitter_matches_torchvision(images):
    vision = pytest.importorskip("torchvision.transforms.v2.functional")
    warp, colour = only(jitter=0.4).draw(images)
    actual = augment(images, warp, colour, IDENTITY)
    for got, image, matrix in zip(actual, encode(images, IDENTITY), colour, strict=True):
        # Grey is scaled by brightness * contrast, and the mean grey by brightness alone.
        gain, mean = matrix[0, :3].sum(), (image.mean((1, 2)) * torch.tensor(LUMA_WEIGHTS)).sum()
        brightness = gain + matrix[0, 3] / mean
        factors = [float(brightness), float(gain / brightness), float((matrix[0, 0] - matrix[1, 0]) / gain)]
        assert all(0.6 <= factor <= 1.4 for factor in factors)
        expected = vision.adjust_contrast(vision.adjust_brightness(image, factors[0]), factors[1])
        torch.testing.assert_close(got, vision.adjust_saturation(expected, factors[2]), rtol=0, atol=1e-4)


def test_hue_is_a_rotation_of_at_most_the_given_turn():
    rotation = only(hue=0.2).draw(MANY)[1][..., :3]
    torch.testing.assert_close(rotation @ rotation.mT, torch.eye(3).expand_as(rotation))
    cosine = (rotation.diagonal(dim1=1, dim2=2).sum(1) - 1) / 2
    sine = (rotation[:, 1, 0] - rotation[:, 0, 1]) * 3**0.5 / 2
    assert torch.atan2(sine, cosine).div(2 * torch.pi).aminmax() == pytest.approx((-0.2, 0.2), abs=1e-3)


def test_a_grey_image_stays_grey(images):
    result = augmented(Augmentation(), images[..., :1].expand_as(images))
    torch.testing.assert_close(result, result[:, :1].expand_as(result))


def test_a_compiled_step_draws_the_same_as_an_eager_one(images):
    results = []
    for step in augmented, torch.compile(augmented, fullgraph=True, backend="aot_eager"):
        torch.manual_seed(1)
        with torch.autocast("cpu"):
            results.append(step(Augmentation(), images))
    torch.testing.assert_close(*results)


@pytest.mark.gpu
def test_each_graph_replay_draws_afresh(images):
    images, encoding = images.cuda(), IDENTITY.cuda()
    augment(images, *Augmentation().draw(images), encoding)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        drawn = Augmentation().draw(images)
        result = augment(images, *drawn, encoding)
    graph.replay()
    first = result.clone()
    graph.replay()
    assert not torch.equal(first, result)
    assert torch.equal(result, augment(images, *drawn, encoding))


@pytest.mark.parametrize(
    ("name", "value"),
    [("min_area", 0), ("jitter", 1.1), ("hue", 0.6), ("grey", -0.1), ("flip", float("nan"))],
)
def test_a_setting_out_of_range_is_named(name, value):
    with pytest.raises(PromeaError, match=name):
        Augmentation(**{name: value})
