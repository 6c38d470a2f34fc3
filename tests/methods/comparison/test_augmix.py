import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy import ndimage, stats
from scipy.special import softmax

from promea.methods.comparison.augmix import mix_chains
from promea.methods.comparison.augmix_operations import (
    apply_geometric_operation,
    apply_histogram_operation,
    apply_point_operation,
)
from tests.methods.comparison.support import create_method_and_batch, normalize_rgb, render_rgb
from tests.support import TINY_SETTINGS, build_method

IMAGE_SIZE = 45


def apply_affine(image, *matrix):
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)


PILLOW_OPERATIONS = {
    apply_geometric_operation: [
        lambda image, level: image.rotate(int(30 * level), Image.Resampling.BILINEAR),
        lambda image, level: apply_affine(image, 1, 0.3 * level, 0, 0, 1, 0),
        lambda image, level: apply_affine(image, 1, 0, 0, 0.3 * level, 1, 0),
        lambda image, level: apply_affine(image, 1, 0, int(level * image.width / 3), 0, 1, 0),
        lambda image, level: apply_affine(image, 1, 0, 0, 0, 1, int(level * image.width / 3)),
    ],
    apply_histogram_operation: [
        lambda image, level: ImageOps.autocontrast(image),
        lambda image, level: ImageOps.equalize(image),
    ],
    apply_point_operation: [
        lambda image, level: ImageOps.posterize(image, 4 - int(4 * abs(level))),
        lambda image, level: ImageOps.solarize(image, 256 - int(256 * abs(level))),
    ],
}


def apply_with_pillow(family, pixels, choice, level):
    operations = PILLOW_OPERATIONS[family]
    return np.array(operations[int(choice * len(operations))](Image.fromarray(pixels), float(level)))


@pytest.fixture(scope="module")
def images():
    noise = ndimage.gaussian_filter(
        np.random.default_rng(0).normal(size=(3, IMAGE_SIZE, IMAGE_SIZE, 3)), (0, 2, 2, 0)
    )
    pixels = (140 + 250 * noise).clip(0, 255).astype(np.uint8)
    return torch.from_numpy(np.concatenate([pixels, np.full_like(pixels[:1], 77)]))


@pytest.mark.parametrize("family", PILLOW_OPERATIONS)
@pytest.mark.parametrize("level", [0.013, -0.283, 0.913])
def test_operations_match_pillow(images, family, level):
    for choice in (np.arange(len(PILLOW_OPERATIONS[family])) + 0.5) / len(PILLOW_OPERATIONS[family]):
        result = family(images, torch.full((4,), choice), torch.full((4,), level))
        expected = [apply_with_pillow(family, pixels, choice, level) for pixels in images.numpy()]
        assert np.abs(result.numpy().astype(int) - expected).max() <= 1


def test_view_is_weighted_sum_of_image_and_its_chains(shapes, images):
    random = build_method(shapes, TINY_SETTINGS | {"method": "augmix"}).draw(3)
    chains = [images[chain % 3].numpy() for chain in range(18)]
    for depth, (geometric_count, histogram_count, point_count) in enumerate(
        [(10, 4, 4), (7, 2, 3), (3, 2, 1)]
    ):
        families = (
            [apply_geometric_operation] * geometric_count
            + [apply_histogram_operation] * histogram_count
            + [apply_point_operation] * point_count
        )
        parameters = (random[f"{name}{depth}"].tolist() for name in ("rows", "choice", "level"))
        for family, row, choice, level in zip(families, *parameters, strict=False):
            arguments = torch.from_numpy(chains[row])[None], torch.tensor([choice]), torch.tensor([level])
            chains[row] = family(*arguments)[0].numpy()
    components = np.reshape(
        [*images[:3].numpy(), *images[:3].numpy(), *chains], (4, 6, IMAGE_SIZE, IMAGE_SIZE, 3)
    )
    expected = np.einsum("pv,pvhwc->vhwc", random["weights"].view(4, 6), components)
    np.testing.assert_allclose(mix_chains(images[:3], random), expected, atol=1e-3)


def test_random_parameters_follow_paper_distributions(shapes):
    random = build_method(shapes, TINY_SETTINGS | {"method": "augmix"}).draw(1000)
    clean_weight, *chains = random["weights"].flatten(1).numpy()
    np.testing.assert_allclose(clean_weight + sum(chains), 1, atol=1e-6)
    assert stats.kstest(clean_weight, "uniform").pvalue > 1e-3
    for chain in chains:
        assert stats.kstest(chain / (1 - clean_weight), "beta", (1, 2)).pvalue > 1e-3
    assert stats.kstest(random["level0"].abs(), "uniform", (0.01, 0.29)).pvalue > 1e-3
    assert random["level0"].sign().mean().abs() < 0.05
    active_rows = torch.cat([random[f"rows{depth}"][: len(random[f"choice{depth}"])] for depth in range(3)])
    assert active_rows.bincount().bincount().tolist() == [0, 2000, 2000, 2000]


@pytest.mark.parametrize(("recipe", "weight"), [("quick", 1 / 3), ("paper", 1)])
def test_loss_sums_clean_cross_entropy_and_weighted_js_divergence(shapes, recipe, weight):
    method, batch = create_method_and_batch(shapes, "augmix", 2, recipe=recipe)
    clean = (
        torch.from_numpy((255 * render_rgb(batch)).round().astype(np.uint8)).permute(0, 2, 3, 1).contiguous()
    )
    views = torch.cat([clean, mix_chains(clean, batch.random)]).permute(0, 3, 1, 2).numpy() / 255
    with torch.no_grad():
        probabilities = softmax(method.network(normalize_rgb(method, views)).numpy(), 1).reshape(3, 2, -1)
    divergence = np.mean([stats.entropy(view, probabilities.mean(0), axis=1) for view in probabilities])
    expected = -np.log(probabilities[0, range(2), batch.labels]).mean() + 12 * divergence
    assert method.loss(batch).item() == pytest.approx(weight * expected, rel=1e-3)
