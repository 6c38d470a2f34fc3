"""An approximation of MAD, on top of ACVC: Modality-Agnostic Debiasing (Qu et al., CVPR 2023).

A biased classifier with several heads per class is trained first, and fits the easiest features. Then the
general classifier, which is the one saved, is trained with it, with a penalty for non-orthogonal weights.

Only an outline was available, not the authors' code or formulas. The number of heads, the length of the
first stage and applying ACVC's full loss to each classifier are our choices. Outside the paper recipes, the
second stage's loss is halved to match the scale of ERM's cross-entropy.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from promea.config import option_types
from promea.methods.base import Batch, Group, Task, Update
from promea.methods.comparison.acvc import Acvc, AcvcOptions
from promea.models.network import Network
from promea.runtime.device import disable_autocast


@dataclass(frozen=True, kw_only=True)
class MadOptions(AcvcOptions):
    heads: option_types.PositiveInt = 3
    first_stage: option_types.FractionBelowOne = 0.1
    """The fraction of training in which only the biased classifier is used."""
    orthogonality: option_types.NonNegative = 1.0


class Mad(Acvc[MadOptions]):
    options_type = MadOptions

    def __init__(self, network: Network, task: Task, options: MadOptions) -> None:
        super().__init__(network, task, options)
        self.biased = nn.Linear(network.head.in_features, network.head.out_features * options.heads)

    def groups(self) -> dict[str, Group]:
        return {
            "network": Group([*self.network.backbone.parameters(), *self.biased.parameters()]),
            "general": Group(list(self.network.head.parameters())),
        }

    def phase(self, step: int, steps: int) -> bool:
        """Return whether `step` is in the second stage."""
        return step >= int(self.options.first_stage * steps)

    def updates(self, phase: bool) -> Sequence[Update]:
        return [Update(self.loss, ("network", "general")) if phase else Update(self.compute_biased_loss)]

    def compute_biased_loss(self, batch: Batch) -> Tensor:
        return self.compute_head_loss(self.compute_biased_logits, *self.extract_features(batch), batch)

    def loss(self, batch: Batch) -> Tensor:
        pooled, local = self.extract_features(batch)
        biased_loss = self.compute_head_loss(self.compute_biased_logits, pooled, local, batch)
        general_loss = self.compute_head_loss(self.network.compute_logits, pooled, local, batch)
        biased_weights = self.biased.weight.unflatten(0, (-1, self.options.heads))
        penalty = (biased_weights * self.network.head.weight[:, None]).sum(2).square().sum(1).mean()
        loss = biased_loss + general_loss + self.options.orthogonality * penalty
        return loss if self.task.recipe.match_paper else loss / 2

    def compute_biased_logits(self, features: Tensor) -> Tensor:
        """Reduce each class's heads by logsumexp, so that one correct head suffices."""
        with disable_autocast(features):
            return self.biased(features).unflatten(-1, (-1, self.options.heads)).logsumexp(-1)
