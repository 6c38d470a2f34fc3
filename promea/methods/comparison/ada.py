"""ADA: Generalizing to Unseen Domains via Adversarial Data Augmentation (Volpi et al., NeurIPS 2018).

Training pauses for a few rounds. In each, gradient ascent on the pixels increases the classification loss
while the features stay close to the originals', and the adversarial images are added to the training set.

Follows ricvolpi/generalize-unseen-domains, which has values only for digits; those for photographs are from
gtzheng/AdvST. A round there adds as many images as the source has. Here `store_mb` limits that number.
Outside the paper recipes `ascent_share` limits it too, and an ascent takes 5 steps instead of 50.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from promea.config import option_types
from promea.data.loading.batch_decoding import copy_to_device
from promea.errors import require
from promea.methods.base import Batch, Method, Task
from promea.models.network import Network
from promea.ops.augment import encode, recolour

VIEWS_PER_ASCENT_STEP = 2 / 3
# The published step size assumes a loss that is averaged over a batch of this size.
PAPER_BATCH_SIZE = 32
# Rounds are evenly spaced up to this fraction of training, and at most an epoch apart in the paper recipes.
LAST_ROUND_FRACTION = 0.45


@dataclass(frozen=True, kw_only=True)
class AdaOptions(option_types.ValidatedOptions):
    rounds: option_types.PositiveInt = 3
    ascent_steps: option_types.PositiveInt | None = None
    step_size: option_types.Positive = 50.0
    gamma: option_types.NonNegative = 10.0
    ascent_share: Annotated[float, Meta(gt=0, lt=1)] = 0.25
    """The maximum fraction of a run's views that the ascent uses."""
    store_mb: option_types.Positive = 256.0


class Ada(Method[AdaOptions]):
    options_type = AdaOptions

    def __init__(self, network: Network, task: Task, options: AdaOptions) -> None:
        super().__init__(network, task, options)
        recipe, image_bytes = task.recipe, 3 * task.source.image_size**2
        self.source_size = len(task.source.split.train)
        self.ascent_steps = options.ascent_steps or (50 if recipe.match_paper else 5)

        total_views = (task.settings.steps or recipe.get_total_steps(self.source_size, 1)) * recipe.batch_size
        views_per_slot = options.rounds * self.ascent_steps * VIEWS_PER_ASCENT_STEP
        max_ascent_views = options.ascent_share * total_views
        view_limit = math.inf if recipe.match_paper else max(1, max_ascent_views / views_per_slot)
        memory_limit = options.store_mb * 1e6 / (image_bytes * options.rounds)
        self.round_size = int(min(self.source_size, view_limit, memory_limit))
        require(
            self.round_size > 0,
            f"store_mb={options.store_mb} is too small: rounds={options.rounds} of one image each need "
            f"{image_bytes * options.rounds / 1e6:g} MB",
        )
        ascent_views = self.round_size * views_per_slot
        # The paper recipes fix the number of training images; the others fix the views, ascent included.
        deducted_views = 0 if recipe.match_paper else min(ascent_views, max_ascent_views)
        self.view_count = 1 + ascent_views / (total_views - deducted_views)

        capacity = options.rounds * self.round_size
        # Flat, because the engine would convert a 4-dimensional tensor to channels last.
        self.store = nn.Buffer(torch.zeros(capacity, image_bytes, dtype=torch.uint8))
        self.store_labels = nn.Buffer(torch.zeros(capacity, dtype=torch.int64))
        self.stored = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def views_per_image(self) -> float:
        return self.view_count

    def before_step(self, step: int, steps: int) -> None:
        interval = LAST_ROUND_FRACTION * steps / self.options.rounds
        if self.task.recipe.match_paper:
            interval = min(interval, self.source_size / self.task.recipe.batch_size)
        for round_index in range(self.options.rounds):
            if step == int((round_index + 1) * interval):
                self.run_round(round_index)

    def draw(self, images: int) -> dict[str, Tensor]:
        """Sample indices into the extended training set, in which the stored images come first."""
        uniform = torch.rand(images, device=self.stored.device)
        return {"indices": (uniform * (self.stored + self.source_size)).long()}

    def loss(self, batch: Batch) -> Tensor:
        pixels, labels = self.substitute_images(batch.pixels, batch.labels, batch.random["indices"])
        # A stored image reuses the augmentation parameters of the image that it replaces.
        return functional.cross_entropy(self.network(self.inputs(replace(batch, pixels=pixels))), labels)

    def substitute_images(self, pixels: Tensor, labels: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Replace each image and label whose entry of `indices` refers to the store."""
        is_stored, rows = indices < self.stored, indices.clamp(max=len(self.store) - 1)
        flat_pixels = torch.where(is_stored[:, None], self.store.index_select(0, rows), pixels.flatten(1))
        return flat_pixels.view(pixels.shape), torch.where(is_stored, self.store_labels[rows], labels)

    def run_round(self, round_index: int) -> None:
        source, config, batch_size = self.task.source, self.task.settings, self.task.recipe.batch_size
        # The seed differs from training's, so that these are not the images of the preceding steps.
        seed, steps = config.seed + 1, range(round_index, round_index + 1)
        indices = next(source.iterate_training_indices(seed, self.round_size, steps, config.balanced))
        round_start = round_index * self.round_size
        self.network.eval()
        for batch_index, pixels in enumerate(source.iterate_batches(indices, batch_size)):
            offset = batch_index * batch_size
            labels = copy_to_device(source.labels[indices[offset : offset + batch_size]], pixels.device)
            pixels, labels = self.substitute_images(pixels, labels, self.draw(len(labels))["indices"])
            rows = slice(round_start + offset, round_start + offset + len(labels))
            self.store[rows] = self.generate_adversarial_images(pixels, labels).flatten(1)
            self.store_labels[rows] = labels
        self.network.train()
        self.stored.fill_(round_start + self.round_size)

    @torch.enable_grad()
    def generate_adversarial_images(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """Maximize cross-entropy minus `gamma` times the features' mean squared change, from and to uint8."""
        network, original = self.network, None
        inputs = encode(pixels, network.encoding, channels_last=True)
        for _ in range(self.ascent_steps):
            with self.task.hardware.use_training_kernels(False, network):
                features = network.extract_features(inputs.requires_grad_())
            original = features.detach() if original is None else original
            losses = functional.cross_entropy(network.compute_logits(features), labels, reduction="none")
            objective = losses - self.options.gamma * (features - original).square().mean(1)
            (gradient,) = torch.autograd.grad(objective.sum(), inputs)
            inputs = inputs.detach().add(gradient, alpha=self.options.step_size / PAPER_BATCH_SIZE)

        identity = torch.eye(4, device=pixels.device)
        denormalization = torch.cat([network.encoding, identity[3:]]).inverse()[:3]
        images = recolour(inputs, denormalization, 255 * identity[:3], channels_last=True)
        return images.round_().to(torch.uint8).permute(0, 2, 3, 1)
