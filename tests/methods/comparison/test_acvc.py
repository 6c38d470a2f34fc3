import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon
from scipy.special import log_softmax, softmax

from promea.errors import PromeaError
from promea.methods.comparison.acvc import AcvcOptions, compute_attention_loss
from tests.methods.comparison.support import create_method_and_batch, normalize_rgb, render_rgb


def compute_reference_attention_loss(scores, labels):
    maps, losses = softmax(scores.astype(float), 2), []
    for image, label in enumerate(labels):
        negatives = [index for index in np.argsort(-scores[0, image].sum(0)) if index != label][:3]
        flatness = sum(-np.log(maps[:, image, :, index]).mean() for index in negatives)
        losses.append(jensenshannon(*maps[:, image, :, label]) ** 2 + flatness)
    return np.mean(losses)


@pytest.mark.parametrize("num_classes", [2, 7])
def test_attention_loss_matches_numpy(num_classes):
    scores = 2 * torch.randn(2, 3, 9, num_classes, generator=torch.Generator().manual_seed(0))
    loss = compute_attention_loss(scores, torch.tensor([1, 0, 1]), AcvcOptions())
    assert loss.item() == pytest.approx(compute_reference_attention_loss(scores.numpy(), [1, 0, 1]), rel=1e-5)


@pytest.mark.parametrize(("recipe", "pass_count", "weight"), [("quick", 1, 0.5), ("paper", 2, 1)])
def test_loss_sums_cross_entropy_of_both_views_and_attention_loss(shapes, recipe, pass_count, weight):
    method, batch = create_method_and_batch(shapes, "acvc", 4, recipe=recipe, image_size=64)
    network = method.network
    clean = torch.from_numpy(render_rgb(batch))
    inputs = normalize_rgb(method, torch.cat([clean, method.corruptions(clean, batch.random)]).numpy())
    with torch.no_grad():
        maps = np.concatenate(
            [network.backbone.forward_features(chunk) for chunk in inputs.chunk(pass_count)]
        )
        scores = np.einsum("ndhw,kd->nhwk", maps, network.head.weight.numpy()) + network.head.bias.numpy()
    scores = scores.reshape(2, 4, 4, -1)
    cross_entropy = -log_softmax(scores.mean(2), 2)[:, range(4), batch.labels].mean(1).sum()
    expected = weight * (
        cross_entropy + 0.06 * compute_reference_attention_loss(scores, batch.labels.tolist())
    )
    assert method.loss(batch).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("backbone", ["test_vit", "mobilenetv3_small_050"])
def test_backbone_without_class_activation_maps_is_rejected(shapes, backbone):
    with pytest.raises(PromeaError, match="another --backbone"):
        create_method_and_batch(shapes, "acvc", backbone=backbone)
