"""MixStyle: Zhou, Yang, Qiao and Xiang, Domain Generalization with MixStyle (ICLR 2021).

After each early stage, with some probability, each image's feature statistics are interpolated with another
image's. Follows the authors' stages for PACS, and their mixing: across domains with several sources, and
otherwise random. A 1 x 1 feature map is not changed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from promea.config import option_types
from promea.methods.base import Batch, Method, Task
from promea.methods.comparison.common.adain import Style, can_skip, compute_style, replace_style
from promea.methods.comparison.common.backbone_graphs import HookedNetwork, measure_stage
from promea.methods.comparison.common.pairing import pair_across_domains
from promea.models.network import Network


@dataclass(frozen=True, kw_only=True)
class MixStyleOptions(option_types.ValidatedOptions):
    probability: option_types.Fraction = 0.5
    alpha: option_types.Positive = 0.1
    stages: option_types.EarlyStage = 3


def mix_styles(maps: Tensor, permutation: Tensor, weights: Tensor, apply_mask: Tensor) -> Tensor:
    """`weights` (N,) is the interpolation weight of each image's original style."""
    if can_skip(maps, apply_mask):
        return maps
    style = compute_style(maps.detach(), eps=1e-6)
    other, weights = style.permute(permutation), weights.view(-1, 1, 1, 1)
    mixed = Style(other.mean.lerp(style.mean, weights), other.std.lerp(style.std, weights))
    return replace_style(maps, style, mixed, apply_mask)


class MixStyle(Method[MixStyleOptions]):
    options_type = MixStyleOptions

    def __init__(self, network: Network, task: Task, options: MixStyleOptions) -> None:
        super().__init__(network, task, options)
        image_size = task.source.image_size
        stages = [measure_stage(network.backbone, index + 1, image_size) for index in range(options.stages)]
        self.hooked_network = HookedNetwork(network, [stage.module_path for stage in stages])

    def draw(self, images: int) -> dict[str, Tensor]:
        options, device = self.options, self.task.hardware.device
        alpha = torch.full((options.stages, images), options.alpha, device=device)
        return {
            "apply_mask": torch.rand(options.stages, device=device) < options.probability,
            "permutation": torch.rand(options.stages, images, device=device).argsort(),
            # Argument validation would synchronize the host with the device.
            "weights": torch.distributions.Beta(alpha, alpha, validate_args=False).sample(),
        }

    def loss(self, batch: Batch) -> Tensor:
        pairs = pair_across_domains(batch.random["permutation"], batch.domains)

        def mix_stage(index: int, maps: Tensor) -> Tensor:
            return mix_styles(
                maps, pairs[index], batch.random["weights"][index], batch.random["apply_mask"][index]
            )

        logits = self.hooked_network.compute_logits(self.inputs(batch), mix_stage)
        return functional.cross_entropy(logits, batch.labels)
