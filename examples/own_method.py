"""A method in one file: each image is blended with its neighbor in the batch, and so are the two losses.

promea train DATA --method examples/own_method.py --set most=0.3 --out RUN
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

import promea


@dataclass(frozen=True)
class BlendOptions:
    most: float = 0.4
    """The maximum interpolation weight of the neighbor."""

    def __post_init__(self) -> None:
        if not 0 <= self.most <= 1:
            raise promea.PromeaError(f"most must be from 0 to 1, but got {self.most}")


class Blend(promea.Method[BlendOptions]):
    options_type = BlendOptions

    def draw(self, image_count: int) -> dict[str, Tensor]:
        # Not in `loss`, which is compiled and must not sample random numbers.
        return {"weight": self.options.most * torch.rand(image_count, device=self.task.hardware.device)}

    def loss(self, batch: promea.Batch) -> Tensor:
        images, weight = self.inputs(batch), batch.random["weight"]
        logits = self.network(images.lerp(images.roll(1, 0), weight.to(images.dtype)[:, None, None, None]))
        loss = functional.cross_entropy(logits, batch.labels, reduction="none")
        neighbor_loss = functional.cross_entropy(logits, batch.labels.roll(1), reduction="none")
        return loss.lerp(neighbor_loss, weight).mean()
