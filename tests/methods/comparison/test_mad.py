import numpy as np
import pytest
import torch
from scipy.special import log_softmax, logsumexp

from tests.methods.comparison.support import create_method_and_batch


def test_first_stage_trains_biased_heads_and_second_adds_orthogonal_classifier(shapes):
    method, batch = create_method_and_batch(shapes, "mad", 4, options={"attention": 0, "orthogonality": 50})
    head = method.network.head
    with torch.no_grad():
        features = method.extract_features(batch)[0].numpy()
        biased, general = method.biased.weight.numpy().reshape(6, 3, -1), head.weight.numpy()
        head_logits = np.einsum("nd,kmd->nkm", features, biased) + method.biased.bias.numpy().reshape(6, 3)
        logits = logsumexp(head_logits, 2), features @ general.T + head.bias.numpy()
    biased_loss, general_loss = (
        -log_softmax(values, 1)[range(8), batch.labels.repeat(2)].mean() for values in logits
    )
    penalty = np.mean([np.sum((biased[k] @ general[k]) ** 2) for k in range(6)])

    (first,), (second,) = (method.updates(method.phase(step, 300)) for step in (29, 30))
    assert first.groups == ("network",)
    assert first.loss(batch).item() == pytest.approx(biased_loss, rel=1e-4)
    assert second.groups == ("network", "general")
    assert second.loss(batch).item() == pytest.approx(
        (biased_loss + general_loss + 50 * penalty) / 2, rel=1e-4
    )
    assert method.phase(0, 1), "even the shortest run trains the saved classifier"
