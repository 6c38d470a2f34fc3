"""Pair each image of a batch with one from another source domain."""

import torch
from torch import Tensor


def pair_across_domains(permutation: Tensor, domains: Tensor) -> Tensor:
    """Return for image i the first index from `permutation[..., i]` on, cyclically, with another domain.

    If the batch has only one domain, that is `permutation`.
    """
    count = len(domains)
    offsets = (torch.arange(count, device=domains.device) - permutation[..., None]) % count
    return (offsets + count * (domains[:, None] == domains)).argmin(-1)
