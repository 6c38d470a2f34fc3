"""Helpers for the tests of the comparison methods."""

import numpy as np
import torch

from promea.data.augmentation import Augmentation
from promea.methods.base import Batch
from tests.support import TINY_SETTINGS, build_method, get_first_batch


def create_method_and_batch(shapes, name, batch_size=12, **settings):
    method = build_method(shapes, TINY_SETTINGS | {"method": name, "precision": "fp32"} | settings)
    pixels, labels = get_first_batch(method, batch_size)
    return method, Batch(
        pixels, labels, *Augmentation().draw(pixels), method.draw(batch_size), torch.zeros_like(labels)
    )


def assert_same_loss(loss, expected, parameters):
    """Assert that both losses have the same value and the same gradients for `parameters`."""
    torch.testing.assert_close(loss, expected, atol=1e-4, rtol=1e-4)
    actual_grad, expected_grad = (
        torch.cat([grad.flatten() for grad in torch.autograd.grad(value, parameters)])
        for value in (loss, expected)
    )
    assert (actual_grad - expected_grad).norm() < 0.01 * expected_grad.norm()


def forward_to_stage_two(resnet, inputs):
    return resnet.layer2(resnet.layer1(resnet.maxpool(resnet.act1(resnet.bn1(resnet.conv1(inputs))))))


def forward_from_stage_two(resnet, maps):
    return resnet.layer4(resnet.layer3(maps)).mean((2, 3))


def render_rgb(batch):
    return batch.render(torch.eye(3, 4)).numpy()


def normalize_rgb(method, rgb):
    matrix = method.network.encoding.numpy()
    inputs = np.einsum("ij,njhw->nihw", matrix[:, :3], rgb) + matrix[:, 3, None, None]
    return torch.from_numpy(inputs).float()
