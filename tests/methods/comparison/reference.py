"""Unvectorized reference implementations of the losses of L2D and its successors."""

import torch
from torch.nn import functional


def compute_mmd(clean, restyled):
    embeddings, count = [*clean, *restyled], len(clean)
    distances = torch.stack([torch.stack([(a - b).square().sum() for b in embeddings]) for a in embeddings])
    bandwidth = distances.sum().item() / (2 * count * (2 * count - 1))
    kernel = sum((-distances / (bandwidth * factor)).exp() for factor in (0.25, 0.5, 1, 2, 4))
    return kernel[:count, :count].mean() + kernel[count:, count:].mean() - 2 * kernel[:count, count:].mean()


def compute_class_mmd(embeddings, labels):
    clean, restyled = embeddings.chunk(2)
    return torch.stack(
        [compute_mmd(clean[labels == label], restyled[labels == label]) for label in labels.unique()]
    ).mean()


def compute_contrastive_loss(embeddings, labels):
    labels, terms = labels.tolist() * 2, []
    for anchor, label in enumerate(labels):
        others = [index for index in range(len(labels)) if index != anchor]
        log_probabilities = (
            functional.cosine_similarity(embeddings[[anchor]], embeddings[others]) / 0.07
        ).log_softmax(0)
        terms.append(-log_probabilities[[labels[index] == label for index in others]].mean())
    return torch.stack(terms).mean()


def compute_embedding(method, features, noise):
    """Return the clean images' means and log variances, and the samples of both views."""
    mean = functional.leaky_relu(method.network.neck[0](features))
    log_variance = method.embedder.log_variance(features).relu()
    return mean.chunk(2)[0], log_variance.chunk(2)[0], mean + 0.2 * log_variance.exp().sqrt() * noise


def compute_club(mean, log_variance, restyled, permutation):
    normal = torch.distributions.Normal(mean, log_variance.exp().sqrt())
    return (normal.log_prob(restyled) - normal.log_prob(restyled[permutation])).sum(1).mean()


def generate_views(method, batch, random_kernels):
    clean = method.inputs(batch)
    return torch.cat(
        [clean, method.generator(clean, method.network.encoding, batch.random if random_kernels else None)]
    )
