"""StyDeSty: Liu, Jin, Yang, Ye and Wang, Min-Max Stylization and Destylization (ICML 2024).

An instance norm after stage 2 removes style, in training and at test time, while a generator is trained to
produce styles that increase the loss. The weights are from the authors' script for ResNet-18, which disables
alignment. The generator's kernels scale down with images below 224 px.

The paper recipes follow their rounds: one update of the trunk and one of the generator, then ten of the tail.
The others train the trunk and the tail together on the trunk's loss, and the generator in every fifth step,
at five times the learning rate. They initialize the norm to the source's mean style and the mean layer to the
identity, and give the generator's wide branch 8 channels instead of 64, with a gain that keeps its variance.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from promea.config import option_types
from promea.methods.base import Batch, Group, Task, Update
from promea.methods.comparison.common import embedding_losses
from promea.methods.comparison.common.adain import compute_style
from promea.methods.comparison.common.backbone_graphs import measure_stage, split_backbone
from promea.methods.comparison.common.generator_method import GeneratorMethod, GeneratorOptions
from promea.methods.comparison.common.style_generator import L2D_BRANCHES, BranchConfig
from promea.models.network import Network
from promea.ops.augment import encode
from promea.runtime.device import disable_autocast

NORMALIZED_STAGE = 2
WIDE_CHANNELS = 64
STYLE_SAMPLE_SIZE = 32


@dataclass(frozen=True, kw_only=True)
class StyDeStyOptions(GeneratorOptions):
    map_alignment: option_types.NonNegative = 0.0
    likelihood: option_types.NonNegative = 0.001
    map_divergence: option_types.NonNegative = 0.0
    club: option_types.NonNegative = 0.001
    inner_steps: option_types.NonNegativeInt | None = None
    """Steps per round for the layers after the norm. With 0 they are trained together with the trunk."""


class Phase(NamedTuple):
    is_inner_step: bool
    updates_generator: bool


class StyDeSty(GeneratorMethod[StyDeStyOptions]):
    options_type = StyDeStyOptions

    def __init__(self, network: Network, task: Task, options: StyDeStyOptions) -> None:
        match_paper = task.recipe.match_paper
        num_channels = WIDE_CHANNELS if match_paper else 8
        wide = BranchConfig(5, num_channels, per_pixel=False, gain=math.sqrt(WIDE_CHANNELS / num_channels))
        super().__init__(network, task, options, [*L2D_BRANCHES, wide])
        self.inner_steps = (10 if match_paper else 0) if options.inner_steps is None else options.inner_steps
        self.embedder = embedding_losses.GaussianEmbedder(network, match_paper)
        self.stage = measure_stage(network.backbone, NORMALIZED_STAGE, task.source.image_size)
        unnormalized_trunk = split_backbone(network.backbone, self.stage.module_path).trunk
        network.add_stage_norm(NORMALIZED_STAGE)
        self.subgraphs = split_backbone(network.backbone, self.stage.module_path)
        if not match_paper:
            self._initialize_norm(unnormalized_trunk)

    def groups(self) -> dict[str, Group]:
        groups, trunk_parameters = super().groups(), dict.fromkeys(self.subgraphs.trunk.parameters())
        tail_parameters = [p for p in groups["network"].parameters if p not in trunk_parameters]
        return groups | {"network": Group(tail_parameters), "trunk": Group(list(trunk_parameters))}

    def phase(self, step: int, steps: int) -> Phase:
        round_index, offset = divmod(step, 1 + self.inner_steps)
        return Phase(offset > 0, offset == 0 and round_index % self.generator_interval == 0)

    def updates(self, phase: Phase) -> Sequence[Update]:
        if phase.is_inner_step:
            return [Update(self.compute_inner_loss)]
        update = Update(self.loss, ("trunk",) if self.inner_steps else ("trunk", "network"))
        generator_update = Update(self.compute_generator_loss, ("generator",))
        return [update, generator_update] if phase.updates_generator else [update]

    def views_per_image(self) -> float:
        trunk, tail = self.stage.flop_fraction, 1 - self.stage.flop_fraction
        outer_views = 2 * (trunk + tail * (2 / 3 if self.inner_steps else 1)) + self.generator_views
        return (outer_views + self.inner_steps * 2 * (trunk / 3 + tail)) / (1 + self.inner_steps)

    def draw(self, images: int) -> dict[str, Tensor]:
        return super().draw(images) | self.embedder.sample_parameters(images)

    def loss(self, batch: Batch) -> Tensor:
        maps = self.subgraphs.trunk(self.generate_views(batch, for_generator=False))
        embedding, loss = self._classify_maps(maps, batch, noise_index=0)
        # The authors' sign for the log variance, which is the opposite of L2D's.
        nll = (embedding.compute_squared_error() - embedding.clean_log_variance).mean()
        return loss + self.options.likelihood * nll + _compute_map_distance(maps, self.options.map_alignment)

    def compute_inner_loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            maps = self.subgraphs.trunk(self.generate_views(batch, for_generator=False))
        return self._classify_maps(maps, batch, noise_index=0)[1]

    def compute_generator_loss(self, batch: Batch) -> Tensor:
        maps = self.subgraphs.trunk(self.generate_views(batch, for_generator=True))
        embedding, cross_entropy = self._classify_maps(maps, batch, noise_index=1)
        with disable_autocast(maps):
            loss = embedding_losses.compute_class_mmd(embedding.sample, torch.zeros_like(batch.labels))
            loss = loss + self.options.club * embedding.compute_club(batch.random["permutation"])
            return loss - _compute_map_distance(maps, self.options.map_divergence) - cross_entropy

    def _classify_maps(
        self, maps: Tensor, batch: Batch, noise_index: int
    ) -> tuple[embedding_losses.GaussianEmbedding, Tensor]:
        """Run the tail on the trunk's `maps`, and return the embedding and the cross-entropy."""
        features = self.subgraphs.tail(maps).float()
        with disable_autocast(features):
            embedding = self.embedder(self.network, features, batch.random["embedding_noise"][noise_index])
            logits = self.network.head(embedding.sample)
        return embedding, functional.cross_entropy(logits, batch.labels.repeat(2))

    @torch.no_grad()
    def _initialize_norm(self, unnormalized_trunk: nn.Module) -> None:
        """Use the source's mean style, so that the pretrained tail's inputs keep their scale."""
        source = self.task.source
        (pixels,) = source.iterate_batches(source.sample_indices(STYLE_SAMPLE_SIZE), STYLE_SAMPLE_SIZE)
        inputs = encode(pixels, self.network.encoding.to(pixels.device), channels_last=True)
        norm = self.network.backbone.get_submodule(f"{self.stage.module_path}.1")
        assert isinstance(norm, nn.InstanceNorm2d), "add_stage_norm appends an InstanceNorm2d to the stage"
        # A copy, because the forward pass updates the running statistics.
        style = compute_style(copy.deepcopy(unnormalized_trunk).to(pixels.device)(inputs), norm.eps)
        norm.weight.copy_(style.std.mean((0, 2, 3)))
        norm.bias.copy_(style.mean.mean((0, 2, 3)))


def _compute_map_distance(maps: Tensor, weight: float) -> Tensor | float:
    """Return `weight` times the mean squared error between the clean and the restyled half of `maps`."""
    clean, restyled = maps.chunk(2)
    return weight * functional.mse_loss(clean.float(), restyled.float()) if weight else 0.0
