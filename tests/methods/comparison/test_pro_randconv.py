import numpy as np
import pytest
import torch
from scipy import ndimage, stats

from promea.methods.comparison.pro_randconv import apply_per_image_blocks, apply_shared_block
from tests.runtime.host_recorder import OperatorTape
from tests.support import TINY_SETTINGS, build_method

IMAGE_SIZE = 32
SETTINGS = TINY_SETTINGS | {"method": "pro-randconv", "precision": "fp32"}


def diversify_contrast_reference(planes, random, block):
    scale, shift = (random[name][block].numpy()[:, None, None] for name in ("scale", "shift"))
    centered = planes - planes.mean((1, 2), keepdims=True)
    return np.tanh(scale * centered / np.sqrt(planes.var((1, 2), keepdims=True) + 1e-6) + shift)


def sample_at_offsets(image, offsets, mode):
    coordinates = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE] + offsets
    return np.stack([ndimage.map_coordinates(plane, coordinates, order=1, mode=mode) for plane in image])


@pytest.mark.parametrize("batch_size", [2, 7])
def test_per_image_blocks_match_scipy_for_each_repeat_count(shapes, batch_size):
    method = build_method(shapes, SETTINGS | {"options": {"offset": 4, "repeats": 5}})
    images, random = torch.randn(batch_size, 3, IMAGE_SIZE, IMAGE_SIZE), method.draw(batch_size)
    offsets = random["offsets"][0].numpy()[::-1] * IMAGE_SIZE / 224
    for row, result in enumerate(apply_per_image_blocks(images, random, 5)):
        image, kernels = images[row].double().numpy(), random["kernels"][row].numpy()
        for _ in range(random["repeats"][row]):
            warped = sample_at_offsets(image, offsets, "reflect")
            planes = np.stack([ndimage.correlate(warped, kernel, mode="constant")[1] for kernel in kernels])
            image = diversify_contrast_reference(planes, random, row)
        np.testing.assert_allclose(result, image, atol=2e-3)


def test_shared_block_matches_deformable_convolution(shapes):
    method = build_method(shapes, SETTINGS | {"recipe": "paper", "options": {"offset": 4}})
    images, random = (
        torch.randn(2, 3, IMAGE_SIZE, IMAGE_SIZE),
        method.draw(2) | {"repeats": torch.tensor([2])},
    )
    offsets, kernels = (
        random["offsets"].view(3, 3, 2, IMAGE_SIZE, IMAGE_SIZE).numpy() * IMAGE_SIZE / 224,
        random["kernels"][0],
    )
    image = images[1].double().numpy()
    for _ in range(2):
        planes = 0
        for y, x in np.ndindex(3, 3):
            tap = sample_at_offsets(
                image, offsets[y, x] + np.reshape([y - 1, x - 1], (2, 1, 1)), "grid-constant"
            )
            planes += np.tensordot(kernels[:, :, y, x].numpy(), tap, 1)
        image = diversify_contrast_reference(planes, random, 0)
    np.testing.assert_allclose(apply_shared_block(images, random, 10)[1], image, atol=1e-3)


def test_shared_block_uses_no_torchvision_operator(shapes):
    """Some versions launch `deform_conv2d` on the default stream, so that a CUDA graph omits it."""
    method = build_method(shapes, SETTINGS | {"recipe": "paper"})
    with OperatorTape() as tape:
        apply_shared_block(torch.randn(2, 3, IMAGE_SIZE, IMAGE_SIZE), method.draw(2), 2)
    assert {operator.namespace for operator, *_ in tape.calls} <= {"aten", "promea"}


def test_random_parameters_follow_paper_distributions(shapes):
    method = build_method(shapes, SETTINGS)
    samples = [method.draw(7) for _ in range(150)]
    kernels, scale, repeats = (
        torch.cat([sample[name] for sample in samples]) for name in ("kernels", "scale", "repeats")
    )
    assert stats.chisquare(repeats.bincount(minlength=11)[1:]).pvalue > 1e-3
    assert (repeats.min(), repeats.max()) == (1, 10)
    assert scale.std() == pytest.approx(0.5, rel=0.05)
    assert kernels[..., 1, 1].var() == pytest.approx(1 / 27, rel=0.05)
    window_power = np.exp(-1 / np.linspace(1e-3, 1, 1000) ** 2).mean()
    assert kernels[..., 0, 1].var() == pytest.approx(window_power / 27, rel=0.2)
    assert stats.kstest([sample["offsets"].std() for sample in samples], "uniform", (0, 0.5)).pvalue > 1e-3
