"""Attention Consistency on Visual Corruptions for Single-Source Domain Generalization (Cugu et al., 2022).

Each image gets a second view with one of 22 corruptions. The loss is cross-entropy on both views, plus a term
that matches the true class's activation maps between them and flattens those of the top negative classes.

Follows ExplainableML/ACVC; `common.corruptions` lists the differences in the corruptions. Outside the paper
recipes both views share one forward pass, and the loss is halved to match the scale of ERM's cross-entropy.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from promea.config import option_types
from promea.errors import require
from promea.methods.base import Batch, Method, Task
from promea.methods.comparison.common.corruptions import Corruptions
from promea.methods.comparison.common.views import compute_js_divergence, from_rgb, to_rgb
from promea.models.network import Network

Head = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class AcvcOptions(option_types.ValidatedOptions):
    attention: option_types.NonNegative = 0.06
    temperature: option_types.Positive = 1.0
    wrong_classes: option_types.NonNegativeInt = 3


def compute_attention_loss(scores: Tensor, labels: Tensor, options: AcvcOptions) -> Tensor:
    """`scores` is (views, N, positions, classes), with the clean view first."""
    log_maps = (scores / options.temperature).log_softmax(2)
    consistency = compute_js_divergence(log_maps.take_along_dim(labels[None, :, None, None], dim=3)[..., 0])
    negative_scores = scores[0].detach().sum(1).scatter(1, labels[:, None], -torch.inf)
    top_negatives = negative_scores.topk(min(options.wrong_classes, scores.shape[3] - 1)).indices
    return consistency - log_maps.mean((0, 2)).gather(1, top_negatives).sum(1).mean()


class Acvc[Options: AcvcOptions](Method[Options]):
    options_type = AcvcOptions

    def __init__(self, network: Network, task: Task, options: Options) -> None:
        super().__init__(network, task, options)
        self.corruptions = Corruptions()
        inputs = torch.zeros(1, 3, task.source.image_size, task.source.image_size)
        with torch.no_grad():
            num_channels = network.eval().extract_feature_map(inputs).shape[1]
        network.train()
        require(
            num_channels == network.head.in_features,
            f"class activation maps need a classifier that reads the last feature map, but "
            f"{task.recipe.backbone!r} has layers between them: choose another --backbone, such as a ResNet",
        )

    def views_per_image(self) -> float:
        return 2.0

    def draw(self, images: int) -> dict[str, Tensor]:
        return self.corruptions.sample_parameters(images, self.task.source.image_size)

    def loss(self, batch: Batch) -> Tensor:
        return self.compute_head_loss(self.network.compute_logits, *self.extract_features(batch), batch)

    def extract_features(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return both views' pooled features (2 N, D) and local features (2, N, positions, D)."""
        network, clean = self.network, to_rgb(batch)
        inputs = from_rgb(torch.cat([clean, self.corruptions(clean, batch.random)]), self)
        if self.task.recipe.match_paper:
            maps = torch.cat([network.extract_feature_map(view) for view in inputs.chunk(2)])
        else:
            maps = network.extract_feature_map(inputs)
        return network.pool_feature_map(maps), maps.float().flatten(2).mT.unflatten(0, (2, -1))

    def compute_head_loss(self, head: Head, pooled: Tensor, local: Tensor, batch: Batch) -> Tensor:
        loss = 2 * functional.cross_entropy(head(pooled), batch.labels.repeat(2))
        loss = loss + self.options.attention * compute_attention_loss(head(local), batch.labels, self.options)
        return loss if self.task.recipe.match_paper else loss / 2
