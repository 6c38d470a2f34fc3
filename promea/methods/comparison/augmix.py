"""AugMix: A Simple Data Processing Method to Improve Robustness and Uncertainty (Hendrycks et al., 2020).

A view blends an image with a random mixture of three chains of one to three operations. The loss is
cross-entropy on the clean image, plus the Jensen-Shannon divergence between it and two views.

Follows google-research/augmix, with the severity of its CIFAR script. Depths and families of operations are
assigned to a batch's chains in their expected proportions, instead of being sampled independently.
Outside the paper recipes a step has a third as many images as ERM's, and the loss is divided by three so
that each image has the same weight as in ERM.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor
from torch.nn import functional

from promea.config import option_types
from promea.methods.base import Batch, Method
from promea.methods.comparison.augmix_operations import apply_operations
from promea.methods.comparison.common.views import compute_js_divergence
from promea.ops.augment import encode, recolour

NUM_VIEWS = 2
MAX_DEPTH = 3
MIN_SEVERITY, MAX_SEVERITY = 0.1, 10


@dataclass(frozen=True, kw_only=True)
class AugMixOptions(option_types.ValidatedOptions):
    severity: Annotated[float, Meta(ge=MIN_SEVERITY, le=MAX_SEVERITY)] = 3.0
    width: option_types.PositiveInt = 3
    consistency: option_types.NonNegative = 12.0


def mix_chains(images: Tensor, random: dict[str, Tensor]) -> Tensor:
    """Return the views (NUM_VIEWS * N, S, S, 3) of uint8 `images` (N, S, S, 3), as floats in [0, 255]."""
    weights = random["weights"][..., None, None, None]
    chains = images.repeat(NUM_VIEWS * (len(weights) - 1), 1, 1, 1)
    for depth in range(MAX_DEPTH):
        rows, choice, level = (random[f"{name}{depth}"] for name in ("rows", "choice", "level"))
        active, done = chains.index_select(0, rows).tensor_split([len(choice)])
        chains = torch.cat([apply_operations(active, choice, level), done]).index_select(0, rows.argsort())
    views = weights[0] * images
    for weight, chain in zip(weights[1:], chains.view(-1, NUM_VIEWS, *images.shape), strict=True):
        views.addcmul_(weight, chain)
    return views.flatten(0, 1)


class AugMix(Method[AugMixOptions]):
    options_type = AugMixOptions

    def views_per_image(self) -> float:
        return 1.0 + NUM_VIEWS

    def draw(self, images: int) -> dict[str, Tensor]:
        options, device = self.options, self.task.hardware.device
        # The gaps between sorted uniform samples follow the flat Dirichlet distribution.
        uniform = torch.rand(options.width, NUM_VIEWS, images, device=device)
        blend, boundaries = uniform[:1], uniform[1:].sort(0).values
        gaps = boundaries.diff(dim=0, prepend=torch.zeros_like(blend), append=torch.ones_like(blend))
        random = {"weights": torch.cat([1 - blend, blend * gaps])}

        deepest_first = torch.rand(gaps.numel(), device=device).argsort()
        for depth in range(MAX_DEPTH):
            active_count = round(len(deepest_first) * (1 - depth / MAX_DEPTH))
            order, choice, severity, sign = torch.rand(4, active_count, device=device)
            level = (MIN_SEVERITY + severity * (options.severity - MIN_SEVERITY)) / MAX_SEVERITY
            random[f"rows{depth}"] = torch.cat([deepest_first[order.argsort()], deepest_first[active_count:]])
            random[f"choice{depth}"] = choice
            random[f"level{depth}"] = level.copysign(sign - 0.5)
        return random

    def loss(self, batch: Batch) -> Tensor:
        normalization, dtype = self.network.encoding, self.task.hardware.dtype
        identity = torch.eye(3, 4, device=normalization.device)
        clean = batch.render(255 * identity, channels_last=True).round_().to(torch.uint8).permute(0, 2, 3, 1)
        views = mix_chains(clean, batch.random).permute(0, 3, 1, 2)
        clean_inputs = encode(clean, normalization, dtype=dtype, channels_last=True)
        view_inputs = recolour(views, identity / 255, normalization, dtype=dtype, channels_last=True)
        logits = self.network(torch.cat([clean_inputs, view_inputs])).unflatten(0, (1 + NUM_VIEWS, -1))
        divergence = compute_js_divergence(logits.log_softmax(2))
        loss = functional.cross_entropy(logits[0], batch.labels) + self.options.consistency * divergence
        return loss if self.task.recipe.match_paper else loss / (1 + NUM_VIEWS)
