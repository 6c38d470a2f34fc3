"""FACT: A Fourier-based Framework for Domain Generalization (Xu et al., CVPR 2021).

Each image gets a second view whose amplitude is interpolated with another image's. A student classifies both
views, and on each is distilled from what its exponential moving average (EMA) predicts for the other.

Follows MediaBrain-SJTU/FACT, except that each image is paired with its predecessor in the shuffled batch.
With several sources, it is paired with an image of another domain.
Outside the paper recipes, the ramp (5 epochs) and the EMA window (2,000 steps) are each a tenth of training.
"""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from promea import ops
from promea.config import option_types
from promea.methods.base import Batch, Method, Task
from promea.methods.comparison.common.pairing import pair_across_domains
from promea.methods.comparison.common.views import from_rgb, to_rgb
from promea.models.network import Network
from promea.ops.amplitude import amplitude

PAPER_RAMP_EPOCHS = 5
PAPER_EMA_WINDOW_STEPS = 2_000
DEFAULT_FRACTION = 0.1


@dataclass(frozen=True, kw_only=True)
class FactOptions(option_types.ValidatedOptions):
    strength: option_types.Fraction = 1.0
    consistency: option_types.NonNegative = 2.0
    temperature: option_types.Positive = 10.0
    ramp: option_types.PositiveFraction | None = None
    """The ramp-up of the consistency weight, as a fraction of training."""
    teacher_memory: option_types.PositiveFraction | None = None
    """The teacher's EMA window, as a fraction of training."""


def mix_amplitudes(images: Tensor, weights: Tensor, domains: Tensor) -> Tensor:
    """Interpolate each image's amplitude toward another image's by `weights` (N,), and keep its phase."""
    amplitudes = amplitude(images)
    pairs = pair_across_domains(torch.arange(len(images), device=images.device).roll(1), domains)
    return ops.recombine(images, amplitudes.lerp(amplitudes[pairs], weights[:, None, None, None]))


def create_frozen_copy(network: Network) -> Network:
    """Return a copy whose parameters are buffers, so that checkpoints include them and optimizers do not."""
    frozen = copy.deepcopy(network)
    for module in frozen.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            module.register_buffer(name, weight.detach())
    return frozen


class Fact(Method[FactOptions]):
    options_type = FactOptions

    def __init__(self, network: Network, task: Task, options: FactOptions) -> None:
        super().__init__(network, task, options)
        self.teacher = create_frozen_copy(network)
        self.steps_done = nn.Buffer(torch.zeros((), dtype=torch.int64))

        recipe, image_count = task.recipe, len(task.source.split.train)
        total_steps = task.settings.steps or recipe.get_total_steps(image_count, self.views_per_image())
        # The ramp is a staircase of `ramp_stage_count` stages, each of `steps_per_stage` steps.
        self.ramp_stage_count, self.steps_per_stage = (options.ramp or DEFAULT_FRACTION) * total_steps, 1.0
        if recipe.match_paper and options.ramp is None:
            self.ramp_stage_count, self.steps_per_stage = PAPER_RAMP_EPOCHS, image_count / recipe.batch_size
        self.ema_window_steps = max(1.0, (options.teacher_memory or DEFAULT_FRACTION) * total_steps)
        if recipe.match_paper and options.teacher_memory is None:
            self.ema_window_steps = PAPER_EMA_WINDOW_STEPS

    def views_per_image(self) -> float:
        return 2 + 2 / 3  # the teacher also processes both views, forward only

    def draw(self, images: int) -> dict[str, Tensor]:
        return {"weights": self.options.strength * torch.rand(images, device=self.task.hardware.device)}

    def loss(self, batch: Batch) -> Tensor:
        clean = to_rgb(batch)
        inputs = from_rgb(
            torch.cat([clean, mix_amplitudes(clean, batch.random["weights"], batch.domains)]), self
        )
        logits = self.network(inputs)
        with torch.no_grad():
            other_view_logits = self.teacher(inputs).roll(len(batch), 0)
        student = (logits / self.options.temperature).log_softmax(1)
        teacher = (other_view_logits / self.options.temperature).log_softmax(1)
        divergence = functional.kl_div(student, teacher, reduction="sum", log_target=True) / len(batch)
        cross_entropy = functional.cross_entropy(logits, batch.labels.repeat(2))
        return cross_entropy + self.compute_consistency_weight() * divergence

    def compute_consistency_weight(self) -> Tensor:
        progress = ((self.steps_done / self.steps_per_stage).floor() / self.ramp_stage_count).clamp(max=1)
        return self.options.consistency * torch.exp(-5 * (1 - progress).square())

    def after_step(self) -> None:
        self.steps_done.add_(1)
        # A cumulative mean for the first `ema_window_steps` steps, and an EMA afterwards.
        update_rate = 1 / (self.steps_done + 1.0).clamp(max=self.ema_window_steps)
        for name, weight in self.network.named_parameters():
            self.teacher.get_buffer(name).lerp_(weight, update_rate)
