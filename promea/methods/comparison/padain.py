"""pAdaIN: Nuriel, Benaim and Wolf, Permuted AdaIN (CVPR 2021).

After each convolution, with a small probability, the feature statistics are permuted across the batch. The
layers are selected independently, as in the authors' code. We omit the 1e-5 that it adds to the divisor.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from promea.config import option_types
from promea.methods.base import Batch, Method, Task, Update
from promea.methods.comparison.common.adain import can_skip, compute_style, replace_style
from promea.methods.comparison.common.backbone_graphs import HookedNetwork, measure_stage
from promea.models.network import Network


@dataclass(frozen=True, kw_only=True)
class PermutedAdaInOptions(option_types.ValidatedOptions):
    probability: option_types.Fraction = 0.01


def permute_styles(maps: Tensor, permutation: Tensor, apply_mask: Tensor) -> Tensor:
    if can_skip(maps, apply_mask):
        return maps
    style = compute_style(maps, eps=1e-5)
    return replace_style(maps, style, style.detach().permute(permutation), apply_mask)


class PermutedAdaIn(Method[PermutedAdaInOptions]):
    """Most steps select no layer. `phase` samples whether any is selected, and `draw` which, given that."""

    options_type = PermutedAdaInOptions

    def __init__(self, network: Network, task: Task, options: PermutedAdaInOptions) -> None:
        super().__init__(network, task, options)
        measure_stage(network.backbone, 2, task.source.image_size)  # rejects a non-convolutional backbone
        paths = [path for path, layer in network.backbone.named_modules() if isinstance(layer, nn.Conv2d)]
        self.hooked_network = HookedNetwork(network, paths)
        # The cumulative distribution of the index of the first selected layer.
        cdf = 1 - (1 - options.probability) ** torch.arange(1, len(paths) + 1, dtype=torch.float64)
        self.any_layer_probability = cdf[-1].item()
        self.first_layer_cdf = nn.Buffer(cdf.float(), persistent=False)

    def phase(self, step: int, steps: int) -> bool:
        return random.Random(f"{self.task.settings.seed} {step}").random() < self.any_layer_probability

    def updates(self, phase: bool) -> Sequence[Update]:
        return [Update(self.loss if phase else self.compute_erm_loss)]

    def draw(self, images: int) -> dict[str, Tensor]:
        layer_count, device = len(self.first_layer_cdf), self.task.hardware.device
        first = (self.first_layer_cdf < self.any_layer_probability * torch.rand((), device=device)).sum()
        indices = torch.arange(layer_count, device=device)
        later_mask = (indices > first) & (torch.rand(layer_count, device=device) < self.options.probability)
        permutation = torch.rand(layer_count, images, device=device).argsort()
        return {"apply_mask": (indices == first) | later_mask, "permutation": permutation}

    def loss(self, batch: Batch) -> Tensor:
        def permute_layer(index: int, maps: Tensor) -> Tensor:
            return permute_styles(maps, batch.random["permutation"][index], batch.random["apply_mask"][index])

        logits = self.hooked_network.compute_logits(self.inputs(batch), permute_layer)
        return functional.cross_entropy(logits, batch.labels)

    def compute_erm_loss(self, batch: Batch) -> Tensor:
        return functional.cross_entropy(self.network(self.inputs(batch)), batch.labels)
