"""The method interface. A method declares updates; the engine performs them.

A loss is compiled and replayed from a CUDA graph. So it never calls `backward`, `step` or `.item()`, keeps
its shapes fixed, and takes its randomness from `batch.random`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from promea.config.recipes import Recipe
from promea.config.settings import Alignment, TrainConfig
from promea.data.source_domain import SourceFiles, SourceImages
from promea.formats.run import Overrides
from promea.models.aligner import Aligner
from promea.models.fine_tuning import (
    BackboneProperties,
    freeze_blocks,
    inspect_backbone,
    resolve_learning_rate,
)
from promea.models.linear_heads import fit_discriminant_head, sample_features
from promea.models.network import Network
from promea.models.reference import NameWeights
from promea.ops.augment import augment
from promea.runtime.device import DeviceContext


@dataclass(frozen=True)
class Batch:
    """The inputs of one training step. N is the number of images.

    Attributes:
        pixels: unaugmented images, uint8 (N, H, W, 3).
        labels: class indices, int64 (N,).
        warp: the base augmentation's affine transforms, (N, 2, 3).
        colour: the base augmentation's color matrices, (N, 3, 4).
        random: the tensors from `Method.draw`, `Method.recall` and `Method.get_precompute_function`.
        domains: indices into `task.source.domain_names`, int64 (N,). They are 0 with one source.
    """

    pixels: Tensor
    labels: Tensor
    warp: Tensor
    colour: Tensor
    random: dict[str, Tensor]
    domains: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def rows(self, start: int, stop: int) -> "Batch":
        """Return the images from `start` to `stop`. Every tensor in `random` must have one row per image."""
        tensors = (self.pixels, self.labels, self.warp, self.colour)
        pixels, labels, warp, color = (tensor[start:stop] for tensor in tensors)
        random = {name: tensor[start:stop] for name, tensor in self.random.items()}
        return Batch(pixels, labels, warp, color, random, self.domains[start:stop])

    def render(
        self, encoding: Tensor, dtype: torch.dtype = torch.float32, channels_last: bool = False
    ) -> Tensor:
        """Return the augmented images (N, 3, H, W), with `encoding` (3, 4) applied to RGB in [0, 1]."""
        return augment(
            self.pixels, self.warp, self.colour, encoding, dtype=dtype, channels_last=channels_last
        )


@dataclass(frozen=True)
class Group:
    """Parameters that share an optimizer. A field that is None follows the recipe and the backbone."""

    parameters: list[nn.Parameter]
    learning_rate: float | None = None
    weight_decay: float | None = None
    momentum: float = 0.9


@dataclass(frozen=True)
class Update:
    """One optimizer step: the gradient of `loss` updates only `groups`, which are keys of `Method.groups`."""

    loss: Callable[[Batch], Tensor]
    groups: tuple[str, ...] = ("network",)
    max_gradient_norm: float | None = None


@dataclass(frozen=True)
class Task:
    """The source images, settings, recipe and device of a run."""

    source: SourceImages
    settings: TrainConfig
    recipe: Recipe
    hardware: DeviceContext


@dataclass(frozen=True)
class NoOptions:
    pass


class Method[Options](nn.Module):
    """The base class of training methods.

    A simple method overrides `loss`. One with several optimizers or phases overrides `updates` instead.
    A checkpoint holds `state_dict()`, so all state must be in parameters or buffers.

    Args:
        network: the backbone and class head to train.
        task: the source images, settings, recipe and device.
        options: an instance of `options_type`.
    """

    options_type: ClassVar[type[Any]] = NoOptions
    """A frozen dataclass, which `--set NAME=VALUE` fills."""
    alignment: Alignment = "off"
    """The saved model's default mode."""
    name_weights: NameWeights | None = None
    """Set if the features stay comparable with text. `ood_score` then uses them instead of distances."""
    plans_fine_tuning: ClassVar[bool] = False
    """Whether `plan_run` chooses the backbone and the optimizer, and the method initializes its own head."""
    revision: ClassVar[int] = 1
    """Incremented when the same settings come to train another model, so that sweeps do not mix results."""

    def __init__(self, network: Network, task: Task, options: Options) -> None:
        super().__init__()
        self.network = network
        self.task = task
        self.options = options
        self.backbone_properties = inspect_backbone(network.backbone, task.settings)
        self.base_learning_rate = resolve_learning_rate(self.backbone_properties, task.settings, task.recipe)
        if task.recipe.freeze:
            freeze_blocks(network.backbone, task.recipe.freeze)
        if task.recipe.head_init == "probe" and not task.settings.init_from:
            features, labels = sample_features(network.to(task.hardware.device), task.source, task.hardware)
            head = fit_discriminant_head(features[:, None], labels, len(task.source.classes))
            network.head.load_state_dict(head._asdict())

    @classmethod
    def create(cls, network: Network, task: Task, options: Options) -> "Method[Options]":
        """Return the method to train. An override may select another implementation for `options`."""
        return cls(network, task, options)

    @classmethod
    def get_revision(cls, backbone: BackboneProperties) -> int:
        """Return `revision`, plus 1 for the backbones whose learning rate and clipping have changed."""
        return cls.revision + backbone.needs_clipping

    @classmethod
    def check(cls, classes: Sequence[str], settings: TrainConfig, options: Options) -> None:
        """Raise `PromeaError` for an unsupported configuration. It is called before the images are loaded."""

    @staticmethod
    def plan_run(
        files: SourceFiles, settings: TrainConfig, options: Any, recipe: Recipe, hardware: DeviceContext
    ) -> Overrides:
        """Return settings that the source's images call for. A resumed run keeps them."""
        return Overrides()

    def get_resolved_options(self) -> dict[str, Any]:
        """Return the JSON values of options that depend on the source or the backbone, for `run.json`."""
        return {"learning_rate": self.base_learning_rate}

    def loss(self, batch: Batch) -> Tensor:
        """Return the scalar loss of `batch`."""
        raise NotImplementedError

    def groups(self) -> dict[str, Group]:
        """Return the parameter groups by name."""
        return {"network": Group(list(self.network.parameters()))}

    def phase(self, step: int, steps: int) -> Hashable:
        """Return the phase of `step`, out of `steps`. Each distinct phase is compiled and captured once."""
        return None

    def is_warming_up(self, step: int, steps: int) -> bool:
        """After a warm-up step, the model is validated without alignment and is not selected."""
        return False

    def updates(self, phase: Any) -> Sequence[Update]:
        """Return the optimizer steps of one training step in `phase`, in order."""
        return [Update(self.loss)]

    def views_per_image(self) -> float:
        """Return the forward and backward passes per image and step, which recipes use to equalize cost."""
        return 1.0

    def draw(self, images: int) -> dict[str, Tensor]:
        """Sample `batch.random` for a step of `images` images, from the device's default generator."""
        return {}

    def get_precompute_function(self, batch_size: int) -> Callable[[Tensor], dict[str, Tensor]] | None:
        """Return a function that computes entries of `batch.random` for several steps in one call.

        It maps uint8 images (steps, batch_size, H, W, 3) to tensors whose first axis is the steps. It may
        sample as `draw` does, is replayed from a CUDA graph, and must read nothing that training changes.
        """
        return None

    def recall(self, pixels: Tensor, indices: np.ndarray) -> dict[str, Tensor]:
        """Return cached entries of `batch.random` for the source images `indices`. It runs eagerly."""
        return {}

    def after_step(self) -> None:
        """Update tensors in place, such as a moving average. It runs without gradients."""

    def before_step(self, step: int, steps: int) -> None:
        """Like `before_epoch`, but called before every step."""

    def before_epoch(self, epoch: int) -> None:
        """Run eager code. It may change tensors only in place."""

    def predictor(self) -> tuple[Network, Aligner | None]:
        """Return the network and the aligner to validate and save."""
        return self.network, None

    def inputs(self, batch: Batch) -> Tensor:
        """Return the augmented and normalized images (N, 3, H, W), in channels-last format."""
        return batch.render(self.network.encoding, self.task.hardware.dtype, channels_last=True)
