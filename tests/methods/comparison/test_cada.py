import torch
from torch.nn import functional

from tests.methods.comparison import reference
from tests.methods.comparison.support import assert_same_loss, create_method_and_batch


def test_network_and_generator_losses_match_reference_and_update_centers(shapes):
    method, batch = create_method_and_batch(
        shapes, "cada", options={"compactness": 2, "margin": 0.3, "content": 3}
    )
    centers, labels = method.centres.uniform_().clone() * 0.9, batch.labels.repeat(2)
    features = method.network.backbone(reference.generate_views(method, batch, random_kernels=True))
    for feature, label in zip(features[:12].detach(), batch.labels, strict=True):
        centers[label] += feature / feature.norm()
    expected = functional.cross_entropy(method.network.head(features), labels)
    expected = expected + 2 * (1 - functional.cosine_similarity(features, centers[labels])).mean()
    assert_same_loss(method.loss(batch), expected, list(method.network.parameters()))
    torch.testing.assert_close(method.centres, centers)

    features = method.network.backbone(reference.generate_views(method, batch, random_kernels=False))
    angles = functional.cosine_similarity(features, centers[labels]).acos()
    expected = (0.3 - (angles[12:] - angles[:12].detach())).clamp_min(0).mean()
    expected = expected + 3 * reference.compute_class_mmd(features, batch.labels)
    assert_same_loss(method.compute_generator_loss(batch), expected, list(method.generator.parameters()))
