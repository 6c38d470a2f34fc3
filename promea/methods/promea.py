"""ProMEA: Prompt-driven Expansion and Alignment for Single Domain Generalization (IJCAI 2025).

L = CE(x) + alpha CE(x_expanded) + beta CE(x_mixed) + diversity L_ds, without the mixed term during warm-up.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from promea import ops
from promea.config.option_types import Fraction, NonNegative, Positive, PositiveInt
from promea.config.settings import TrainConfig
from promea.data.class_names import format_prompt_names
from promea.errors import require
from promea.methods.base import Batch, Group, Method, Task, Update
from promea.models.aligner import Aligner, AlignerConfig, Mixing
from promea.models.network import Network
from promea.models.opponent_colors import OpponentColors
from promea.prompts.amplitude import COORDINATE_COUNT, AmplitudeParameterization
from promea.prompts.clip import Clip
from promea.prompts.context import compute_diversity_loss
from promea.prompts.preparation import PromptOptions, load_prepared_styles, prepare_styles
from promea.prompts.styles import LearnedStyles, StyleVectors
from promea.runtime.device import disable_autocast


@dataclass(frozen=True, kw_only=True)
class PromeaOptions(PromptOptions):
    """The `--set` options of promea. None selects the recipe's value."""

    alpha: NonNegative = 0.3
    """The weight of the expanded images. 0 drops a term."""
    beta: NonNegative = 0.5
    """The weight of the mixed images."""
    diversity: NonNegative = 0.01
    """The weight of the diversity loss, the paper's lambda."""
    diversity_temperature: Positive = 2.0
    """The temperature of its softmax."""
    mixing: Mixing = "softmax"
    """How cosines become mixing weights. "cosine" gives the paper's."""
    mixing_temperature: Positive = 0.07
    """The temperature of `mixing="softmax"`."""
    noise: NonNegative = 0.8
    """The standard deviation that is added to each expanded image's coordinates."""
    styles_per_image: PositiveInt = 1
    """Each is one more view."""
    warm_up: Fraction | None = None
    """The fraction of training without the mixed term."""
    prompt_rate: NonNegative = 1e-4
    """The prompts' peak learning rate. 0 fixes them."""
    prompt_interval: PositiveInt | None = None
    """The steps between updates of the prompts. By default 5, or 1 under the paper recipes."""


class Phase(NamedTuple):
    is_warmup: bool
    trains_prompts: bool


class FeatureAmplitude(nn.Module):
    """For `reading="feature"`: the 1-D Fourier amplitude of a text embedding, projected to `num_features`."""

    def __init__(self, embedding_dim: int, num_features: int) -> None:
        super().__init__()
        self.projection: nn.Module = nn.Identity()
        if embedding_dim != num_features:
            self.projection = nn.Linear(embedding_dim, num_features, bias=False)
            nn.init.orthogonal_(self.projection.weight)
        # A real DFT matrix instead of torch.fft, because the compiler generates no code for complex tensors.
        basis = torch.view_as_real(torch.fft.rfft(torch.eye(num_features), norm="ortho"))
        self.basis = nn.Buffer(basis.flatten(1), persistent=False)

    def forward(self, embeddings: Tensor) -> Tensor:
        with disable_autocast(embeddings):
            return (self.projection(embeddings) @ self.basis).unflatten(1, (-1, 2)).norm(dim=2)


class Promea(Method[PromeaOptions]):
    options_type = PromeaOptions
    revision = 2

    def __init__(self, network: Network, task: Task, options: PromeaOptions) -> None:
        super().__init__(network, task, options)
        config, recipe = task.settings, task.recipe
        self.alignment = "gate" if recipe.match_paper else "blend"
        self.restyles_images = options.reading == "image"
        # Features are restyled after the backbone, so applying every term to every image costs no extra pass.
        self.uses_full_batch_per_term = recipe.match_paper or not self.restyles_images
        self.warmup_fraction = recipe.warm_up if options.warm_up is None else options.warm_up
        self.prompt_interval = options.prompt_interval or (1 if recipe.match_paper else 5)

        # Loading a model consumes random numbers, and whether one is loaded depends on the cache.
        with torch.random.fork_rng(devices=[]):
            clip = Clip(config.clip, config.clip_weights, task.hardware)
            self.styles = prepare_styles(task.source, config, options, clip)
        self.has_trainable_prompts = isinstance(self.styles, LearnedStyles) and options.prompt_rate > 0
        (style_count, style_dim), copies = self.styles.style_codes.shape, options.styles_per_image
        require(copies <= style_count, f"styles_per_image={copies} exceeds the {style_count} styles")
        self.amplitude: nn.Module = (
            AmplitudeParameterization(task.source.image_size)
            if self.restyles_images
            else FeatureAmplitude(style_dim, network.head.in_features)
        )
        self.colors = OpponentColors()
        self.views_per_row = {"clean": 1, "expanded": copies, "mixed": 1}

    @classmethod
    def check(cls, classes: Sequence[str], settings: TrainConfig, options: PromeaOptions) -> None:
        if settings.prepared_styles:
            load_prepared_styles(settings.prepared_styles, classes, options)
        else:
            format_prompt_names(classes)

    def groups(self) -> dict[str, Group]:
        groups = {"network": Group([*self.network.parameters(), *self.amplitude.parameters()])}
        if self.has_trainable_prompts:
            # Weight decay would shrink the context away from the token embeddings that initialize it.
            groups["prompts"] = Group([*self.styles.parameters()], self.options.prompt_rate, weight_decay=0)
        return groups

    def phase(self, step: int, steps: int) -> Phase:
        trains_prompts = self.has_trainable_prompts and step % self.prompt_interval == 0
        return Phase(self.is_warming_up(step, steps), trains_prompts)

    def is_warming_up(self, step: int, steps: int) -> bool:
        return step < self.warmup_fraction * steps

    def updates(self, phase: Phase) -> Sequence[Update]:
        groups = ("network", "prompts") if phase.trains_prompts else ("network",)
        return [Update(partial(self._compute_total_loss, phase=phase), groups)]

    def views_per_image(self) -> float:
        if not self.restyles_images:
            return 1.0
        batch_size = 600  # `_assign_rows` divides it without rounding
        warmup_views, main_views = (
            sum(len(rows) * self.views_per_row[term] for term, rows in assignment.items()) / batch_size
            for assignment in (self._assign_rows(batch_size, True), self._assign_rows(batch_size, False))
        )
        return self.warmup_fraction * warmup_views + (1 - self.warmup_fraction) * main_views

    def draw(self, images: int) -> dict[str, Tensor]:
        device, copies = self.task.hardware.device, self.options.styles_per_image
        styles = torch.rand(images, len(self.styles.names), device=device).argsort(1)[:, :copies]
        return {"styles": styles, "noise": torch.randn(images, copies, COORDINATE_COUNT, device=device)}

    def compute_loss_terms(self, batch: Batch, phase: Phase) -> dict[str, Tensor]:
        """Return the weighted terms of the loss by name."""
        options, assignment = self.options, self._assign_rows(len(batch), phase.is_warmup)
        batches = {term: batch.rows(rows.start, rows.stop) for term, rows in assignment.items()}
        expanded_labels = batches["expanded"].labels if "expanded" in batches else batch.labels[:1]
        losses = {}
        if phase.trains_prompts and isinstance(self.styles, LearnedStyles):
            vectors, embeddings = self.styles.encode_prompts(expanded_labels)
            diversity_loss = compute_diversity_loss(embeddings, options.diversity_temperature)
            losses["diversity"] = options.diversity * diversity_loss
        else:
            vectors = self.styles.get_vectors(expanded_labels)

        labels = [batches[term].labels.repeat_interleave(self.views_per_row[term]) for term in batches]
        logits = self.network.compute_logits(self._extract_features(batches, vectors))
        weights = {"clean": 1.0, "expanded": options.alpha, "mixed": options.beta}
        if phase.is_warmup and not self.uses_full_batch_per_term:
            weights["expanded"] += options.beta  # it takes the rows of the mixed term, and so its weight
        for term, chunk, targets in zip(batches, logits.split([*map(len, labels)]), labels, strict=True):
            losses[term] = weights[term] * functional.cross_entropy(chunk, targets)
        total_weight = 1.0 if self.task.recipe.match_paper else sum(weights[term] for term in batches)
        return {term: loss / total_weight for term, loss in losses.items()}

    @torch.no_grad()
    def predictor(self) -> tuple[Network, Aligner]:
        options = self.options
        config = AlignerConfig(self.styles.names, options.reading, options.mixing, options.mixing_temperature)
        return self.network, Aligner(config, self.amplitude(self.styles.style_codes))

    def _compute_total_loss(self, batch: Batch, phase: Phase) -> Tensor:
        return torch.stack(list(self.compute_loss_terms(batch, phase).values())).sum()

    def _assign_rows(self, batch_size: int, is_warmup: bool) -> dict[str, range]:
        """Return the rows of each active term: the full batch, or a disjoint slice of it."""
        weights = {"clean": 1, "expanded": int(self.options.alpha > 0), "mixed": int(self.options.beta > 0)}
        if is_warmup:  # an active expanded term takes the rows of the mixed term
            weights["expanded"] *= 1 + weights.pop("mixed")
        rows = partition_rows(range(batch_size), {term: weight for term, weight in weights.items() if weight})
        return dict.fromkeys(rows, range(batch_size)) if self.uses_full_batch_per_term else rows

    def _extract_features(self, batches: dict[str, Batch], vectors: StyleVectors) -> Tensor:
        """Return the features of the views of all terms, concatenated in the order of `batches`."""
        views, restyled_terms = [self.inputs(batches["clean"])], [term for term in batches if term != "clean"]
        if not self.restyles_images:
            clean = self.network.extract_features(views[0])
            restyled = [self._apply_styles(term, clean, batches[term], vectors) for term in restyled_terms]
            return torch.cat([clean, *restyled])
        images = None
        for term in restyled_terms:
            if images is None or not self.uses_full_batch_per_term:
                images = batches[term].render(self.colors.from_rgb)
            view = self._apply_styles(term, images, batches[term], vectors)
            views.append(self.colors.to_network_inputs(view, self.network.encoding, self.task.hardware.dtype))
        # One pass, so that BatchNorm's batch statistics match the running statistics used at test time.
        return self.network.extract_features(torch.cat(views))

    def _apply_styles(self, term: str, x: Tensor, batch: Batch, vectors: StyleVectors) -> Tensor:
        """Restyle `x`, which holds images (N, 3, H, W) in opponent colors or features (N, D)."""
        options, ndim = self.options, 2 if self.restyles_images else 1
        if term == "mixed":
            bank, temperature = self.amplitude(vectors.shared), options.mixing_temperature
            return ops.align(x, bank, ndim=ndim, temperature=temperature, mixing=options.mixing).output
        sampled = vectors.per_image.take_along_dim(batch.random["styles"][..., None], dim=1)
        if self.restyles_images:
            sampled = sampled + options.noise * batch.random["noise"]
        copies = x[:, None].expand(-1, options.styles_per_image, *x.shape[1:]).flatten(0, 1)
        return ops.recombine(copies, self.amplitude(sampled.flatten(0, 1)), ndim=ndim)


def partition_rows(rows: range, weights: Mapping[str, float]) -> dict[str, range]:
    """Split `rows` into consecutive, possibly empty ranges with lengths proportional to `weights`."""
    total = sum(weights.values())
    stops = [rows.start + round(len(rows) * subtotal / total) for subtotal in accumulate(weights.values())]
    starts = [rows.start, *stops[:-1]]
    return {name: range(start, stop) for name, start, stop in zip(weights, starts, stops, strict=True)}
