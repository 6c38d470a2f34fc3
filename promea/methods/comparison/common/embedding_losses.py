"""A Gaussian embedding, and the losses with which L2D and its successors compare two views.

The embeddings of N clean images precede those of their N restyled views, in float32 and outside autocast.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from promea.models.network import Network

PAPER_EMBEDDING_DIM = 512
NOISE_SCALE = 0.2


class GaussianEmbedding(NamedTuple):
    clean_mean: Tensor
    clean_log_variance: Tensor
    """Both are (N, D)."""
    sample: Tensor
    """(2 N, D)."""

    def compute_squared_error(self, permutation: Tensor | None = None) -> Tensor:
        """Return (clean mean - restyled sample) ** 2 / clean variance, (N, D), after `permutation`."""
        restyled = self.sample.chunk(2)[1]
        error = self.clean_mean - (restyled if permutation is None else restyled[permutation])
        return error.square() * (-self.clean_log_variance).exp()

    def compute_club(self, permutation: Tensor) -> Tensor:
        """Return the sampled contrastive log-ratio upper bound (CLUB) of the views' mutual information."""
        return (self.compute_squared_error(permutation) - self.compute_squared_error()).sum(1).mean() / 2


class GaussianEmbedder(nn.Module):
    """Adds a neck to `network`, which predicts the mean and is saved. The variance is for training only."""

    def __init__(self, network: Network, match_paper: bool) -> None:
        super().__init__()
        num_features = network.head.in_features
        neck = network.add_neck(PAPER_EMBEDDING_DIM if match_paper else num_features)
        if not match_paper:
            # A short run cannot recover from a random projection of the pretrained features.
            nn.init.eye_(neck.weight)
            nn.init.zeros_(neck.bias)
        self.log_variance = nn.Linear(num_features, neck.out_features)

    def sample_parameters(self, batch_size: int) -> dict[str, Tensor]:
        embedding_dim, device = self.log_variance.out_features, self.log_variance.weight.device
        return {
            "embedding_noise": torch.randn(2, 2 * batch_size, embedding_dim, device=device),
            "permutation": torch.rand(batch_size, device=device).argsort(),
        }

    def forward(self, network: Network, features: Tensor, noise: Tensor) -> GaussianEmbedding:
        mean, log_variance = network.neck(features), self.log_variance(features).relu()
        sample = mean + NOISE_SCALE * (log_variance / 2).exp() * noise
        return GaussianEmbedding(mean.chunk(2)[0], log_variance.chunk(2)[0], sample)


def compute_contrastive_loss(embeddings: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Return the supervised contrastive loss on the cosines of `embeddings` (2 N, D). `labels` is (N,)."""
    normalized, view_labels = functional.normalize(embeddings), labels.repeat(2)
    diagonal = torch.eye(len(embeddings), dtype=torch.bool, device=embeddings.device)
    logits = normalized @ normalized.T / temperature
    log_probabilities = logits - logits.masked_fill(diagonal, -torch.inf).logsumexp(1, keepdim=True)
    positives = (view_labels[:, None] == view_labels) & ~diagonal
    return -((log_probabilities * positives).sum(1) / positives.sum(1)).mean()


def compute_class_mmd(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Return the squared maximum mean discrepancy between the views, averaged over the classes in `labels`.

    The kernel sums five Gaussians, with bandwidths from 1/4 to 4 times the class's mean squared distance.
    """
    view_labels = labels.repeat(2)
    same_class = (view_labels[:, None] == view_labels).float()
    counts = same_class.sum(1, keepdim=True)
    centered = embeddings - embeddings.mean(0)
    products = centered @ centered.T
    norms = centered.square().sum(1)
    distances = (norms[:, None] + norms - 2 * products).clamp_min(0)
    class_sums = same_class @ (same_class * distances.detach()).sum(1, keepdim=True)
    scaled = distances / (class_sums / (counts * (counts - 1))).clamp_min(1e-6)
    kernel = torch.stack([(-scaled / 2.0**power).exp() for power in range(-2, 3)]).sum(0)
    signs = torch.where(torch.arange(len(embeddings), device=embeddings.device) < len(labels), 1.0, -1.0)
    num_classes = (1 / counts).sum()
    return (same_class * kernel * signs * signs[:, None] / (counts / 2).square()).sum() / num_classes
