"""SagNet: Nam, Lee, Park, Yoon and Yoo, Reducing Domain Gap by Reducing Style Bias (CVPR 2021).

After stage 2, the content branch gets feature maps with randomized styles, and a separate style branch gets
each image's style on another image's content. The trunk's normalization layers are trained adversarially to
make the style branch's predictions uniform.

Differences from the authors' code: the adversarial update has its own forward pass, after the other two, and
shares their momentum. Outside the paper recipes, the style branch and the adversary are updated in every
fifth step, and the adversary's update is five times as large.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from promea.config import option_types
from promea.methods.base import Batch, Group, Method, Task, Update
from promea.methods.comparison.common.adain import Style, compute_style, replace_style
from promea.methods.comparison.common.backbone_graphs import measure_stage, split_backbone
from promea.models.network import Network
from promea.runtime.device import disable_autocast

EPS = 1e-5
ADVERSARY_MAX_GRAD_NORM = 0.1


@dataclass(frozen=True, kw_only=True)
class SagNetOptions(option_types.ValidatedOptions):
    adversary_weight: option_types.NonNegative = 0.1
    dropout: option_types.FractionBelowOne = 0.5
    stage: option_types.EarlyStage = 2
    style_interval: option_types.PositiveInt | None = None


def randomize_style(maps: Tensor, permutation: Tensor, weights: Tensor) -> Tensor:
    """`weights` (N,) is the interpolation weight of each image's original mean and variance."""
    style = compute_style(maps, EPS)
    other, weights = style.permute(permutation), weights.view(-1, 1, 1, 1)
    variance = other.std.square().lerp(style.std.square(), weights)
    return replace_style(maps, style, Style(other.mean.lerp(style.mean, weights), variance.sqrt()))


def randomize_content(maps: Tensor, permutation: Tensor) -> Tensor:
    style = compute_style(maps, EPS)
    return replace_style(maps.detach()[permutation], style.detach().permute(permutation), style)


class SagNet(Method[SagNetOptions]):
    options_type = SagNetOptions

    def __init__(self, network: Network, task: Task, options: SagNetOptions) -> None:
        super().__init__(network, task, options)
        self.style_interval = options.style_interval or (1 if task.recipe.match_paper else 5)
        self.stage = measure_stage(network.backbone, options.stage, task.source.image_size)
        self.subgraphs = split_backbone(network.backbone, self.stage.module_path)
        self.style_branch = copy.deepcopy(self.subgraphs.tail)
        self.style_head = nn.Linear(network.head.in_features, network.head.out_features)

    def groups(self) -> dict[str, Group]:
        # In a ResNet, the 1-dimensional parameters are BatchNorm's scales and shifts.
        norm_parameters = dict.fromkeys(p for p in self.subgraphs.trunk.parameters() if p.ndim == 1)
        return {
            "network": Group([p for p in self.network.parameters() if p not in norm_parameters]),
            "norms": Group(list(norm_parameters)),
            "style": Group([*self.style_branch.parameters(), *self.style_head.parameters()]),
        }

    def phase(self, step: int, steps: int) -> bool:
        return step % self.style_interval == 0

    def updates(self, phase: bool) -> Sequence[Update]:
        if not phase:
            return [Update(self.loss, ("network", "norms"))]
        return [
            Update(partial(self.loss, with_style=True), ("network", "norms", "style")),
            Update(self.compute_adversary_loss, ("norms",), self.style_interval * ADVERSARY_MAX_GRAD_NORM),
        ]

    def views_per_image(self) -> float:
        return 1 + (1 - self.stage.flop_fraction + 2 / 3) / self.style_interval

    def draw(self, images: int) -> dict[str, Tensor]:
        device, keep_rate = self.task.hardware.device, 1 - self.options.dropout
        permutation = torch.rand(2, images, device=device).argsort()
        weights = torch.rand(images, device=device)
        keep_mask = torch.rand(2, images, self.style_head.in_features, device=device) < keep_rate
        return {"permutation": permutation, "weights": weights, "dropout": keep_mask / keep_rate}

    def loss(self, batch: Batch, with_style: bool = False) -> Tensor:
        random, labels, maps = batch.random, batch.labels, self.subgraphs.trunk(self.inputs(batch))
        features = self.subgraphs.tail(randomize_style(maps, random["permutation"][0], random["weights"]))
        loss = functional.cross_entropy(self.network.compute_logits(features * random["dropout"][0]), labels)
        if with_style:
            loss = loss + functional.cross_entropy(self._compute_style_logits(maps.detach(), batch), labels)
        return loss

    def compute_adversary_loss(self, batch: Batch) -> Tensor:
        logits = self._compute_style_logits(self.subgraphs.trunk(self.inputs(batch)), batch)
        divergence_from_uniform = -logits.log_softmax(1).mean() - math.log(logits.shape[1])
        return self.style_interval * self.options.adversary_weight * divergence_from_uniform

    def _compute_style_logits(self, maps: Tensor, batch: Batch) -> Tensor:
        features = self.style_branch(randomize_content(maps, batch.random["permutation"][1]))
        with disable_autocast(features):
            return self.style_head(features * batch.random["dropout"][1])
