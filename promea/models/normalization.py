"""A network's input normalisation, as the colour maps of `promea.ops.augment`."""

import torch
from torch import Tensor

from promea.config.keywords import Normalization
from promea.errors import PromeaError

IMAGENET_NORMALIZATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def create_normalization_matrix(normalisation: Normalization) -> Tensor:
    """The map (3, 4) from RGB in [0, 1] to (RGB - mean) / std."""
    try:
        mean, std = (torch.as_tensor(each, dtype=torch.float32).cpu().view(3) for each in normalisation)
        valid = bool(mean.isfinite().all() and std.isfinite().all() and (std > 0).all())
    except (TypeError, ValueError, RuntimeError):
        valid = False
    if not valid:
        raise PromeaError(
            f"normalisation must be (mean, std) such as {IMAGENET_NORMALIZATION}, not {normalisation!r}"
        )
    return torch.cat([torch.diag(1 / std), (-mean / std)[:, None]], dim=1)
