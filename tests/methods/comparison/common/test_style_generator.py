import math

import pytest
import torch
from torch.nn import functional

from promea.methods.comparison.common.style_generator import L2D_BRANCHES, BranchConfig, StyleGenerator
from tests.methods.comparison.support import assert_same_loss

MEAN, STD = torch.tensor([0.5, 0.4, 0.3]), torch.tensor([0.2, 0.25, 0.3])
NORMALIZATION = torch.cat([torch.diag(1 / STD), (-MEAN / STD)[:, None]], 1)
BRANCHES = [*L2D_BRANCHES, BranchConfig(5, 8, per_pixel=False)]


def generate_without_unshuffling(generator, x, random):
    color, *spatial = (random["kernels"] if random else generator.fixed_kernels).split(
        generator.weight_counts
    )
    color = color.view(3, 4) / math.sqrt(3)
    outputs = [functional.conv2d(x, color[:, :3, None, None], color[:, 3])]
    if random:
        outputs[0] = outputs[0] * functional.pixel_shuffle(random["color_keep_mask"].float(), 4) / 0.8
    for branch, uniform in zip(generator.branches, spatial, strict=True):
        in_kernel, out_kernel, bias = branch.build_kernels(uniform)
        if branch.config.kernel_size % 4 == 3:
            in_kernel, out_kernel = functional.pad(in_kernel, [1] * 4), functional.pad(out_kernel, [1] * 4)
        scale, shift = branch.scale, branch.shift
        if branch.config.per_pixel:
            scale, shift = functional.pixel_shuffle(scale, 4), functional.pixel_shuffle(shift, 4)
        styled = scale * functional.instance_norm(functional.conv2d(x, in_kernel)) + shift
        outputs.append(functional.conv_transpose2d(styled, out_kernel, bias))
    weights = random["branch_weights"] if random else [1 / 6] * 6
    image = sum(weight * output.tanh() for weight, output in zip(weights, outputs, strict=True)).sigmoid()
    return 0.6 * (image - MEAN[:, None, None]) / STD[:, None, None] + 0.4 * x


@pytest.mark.parametrize(
    ("random_kernels", "image_size", "kernel_sizes"),
    [(True, 224, [5, 9, 13, 17, 5]), (False, 128, [3, 5, 7, 9, 3])],
)
def test_unshuffled_convolutions_match_pixel_convolutions(random_kernels, image_size, kernel_sizes):
    torch.manual_seed(0)
    generator, (x, output_grad) = (
        StyleGenerator(BRANCHES, image_size, 0.6),
        torch.randn(2, 2, 3, image_size, image_size),
    )
    assert [branch.config.kernel_size for branch in generator.branches] == kernel_sizes
    random = generator.sample_parameters(2) if random_kernels else None
    images, expected = generator(x, NORMALIZATION, random), generate_without_unshuffling(generator, x, random)
    torch.testing.assert_close(images, expected, atol=1e-4, rtol=0)
    assert_same_loss(
        (images * output_grad).mean(), (expected * output_grad).mean(), list(generator.parameters())
    )


def test_random_kernels_match_default_torch_initialization():
    torch.manual_seed(0)
    generator = StyleGenerator([BranchConfig(5, 64, per_pixel=False)], 224, 0.6)
    random = generator.sample_parameters(1)
    in_kernel, out_kernel, _ = generator.branches[0].build_kernels(random["kernels"][12:])
    for kernel, layer in (
        (in_kernel, torch.nn.Conv2d(3, 64, 5)),
        (out_kernel, torch.nn.ConvTranspose2d(64, 3, 5)),
    ):
        assert kernel.std().item() == pytest.approx(layer.weight.std().item(), rel=0.05)
    assert random["branch_weights"].sum() == pytest.approx(1, abs=1e-4)
    assert random["color_keep_mask"].float().mean() == pytest.approx(0.8, abs=0.01)
