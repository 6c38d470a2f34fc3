"""Base class of L2D, StyDeSty and CADA, which train on clean views and an adversarial generator's views."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from promea.config import option_types
from promea.methods.base import Batch, Group, Method, Task, Update
from promea.methods.comparison.common.style_generator import L2D_BRANCHES, BranchConfig, StyleGenerator
from promea.models.network import Network


@dataclass(frozen=True, kw_only=True)
class GeneratorOptions(option_types.ValidatedOptions):
    blend: option_types.PositiveFraction = 0.6
    generator_rate: option_types.NonNegative = 0.005
    generator_interval: option_types.PositiveInt | None = None


class GeneratorMethod[Options: GeneratorOptions](Method[Options]):
    """A subclass implements `loss` and `compute_generator_loss`."""

    def __init__(
        self, network: Network, task: Task, options: Options, branches: Sequence[BranchConfig] = L2D_BRANCHES
    ) -> None:
        super().__init__(network, task, options)
        self.generator_interval = options.generator_interval or (1 if task.recipe.match_paper else 5)
        # A generator update runs both views forward and backward, without the network's weight gradients.
        self.generator_views = 2 * 2 / 3 / self.generator_interval
        self.generator = StyleGenerator(branches, task.source.image_size, options.blend)

    def compute_generator_loss(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def groups(self) -> dict[str, Group]:
        # Scaled by the interval, so that the generator's total update over a run does not depend on it.
        learning_rate = self.generator_interval * self.options.generator_rate
        return {
            "network": Group([p for name, p in self.named_parameters() if not name.startswith("generator.")]),
            "generator": Group(list(self.generator.parameters()), learning_rate, weight_decay=0, momentum=0),
        }

    def phase(self, step: int, steps: int) -> Any:
        return step % self.generator_interval == 0

    def updates(self, phase: Any) -> Sequence[Update]:
        updates = [Update(self.loss)]
        return [*updates, Update(self.compute_generator_loss, ("generator",))] if phase else updates

    def views_per_image(self) -> float:
        return 2 + self.generator_views

    def draw(self, images: int) -> dict[str, Tensor]:
        return self.generator.sample_parameters(images)

    def generate_views(self, batch: Batch, for_generator: bool) -> Tensor:
        """Return N clean and then N restyled inputs in one batch, so that they share BatchNorm statistics."""
        clean = self.inputs(batch)
        with torch.set_grad_enabled(for_generator):
            restyled = self.generator(clean, self.network.encoding, None if for_generator else batch.random)
        return torch.cat([clean, restyled])
