"""An approximation of CADA: Chen, Baktashmotlagh, Wang and Salzmann, Center-aware Adversarial Augmentation
for Single Domain Generalization (WACV 2023).

Only the abstract was available: augmentation moves features away from their class centers, under an angular
loss. The rest is our choice: L2D's generator and its schedule, centers that are moving averages of normalized
features, the margin, the class-wise MMD that preserves content, and the weights.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from promea.config import option_types
from promea.methods.base import Batch, Task
from promea.methods.comparison.common.embedding_losses import compute_class_mmd
from promea.methods.comparison.common.generator_method import GeneratorMethod, GeneratorOptions
from promea.models.network import Network
from promea.runtime.device import disable_autocast

CENTER_MOMENTUM = 0.9
# The derivative of acos is infinite at 1.
MAX_COSINE = 1 - 1e-4


@dataclass(frozen=True, kw_only=True)
class CadaOptions(GeneratorOptions):
    compactness: option_types.NonNegative = 1.0
    margin: option_types.NonNegative = 0.5
    """In radians, added to the angle between the clean image's feature and its class center."""
    content: option_types.NonNegative = 1.0


class Cada(GeneratorMethod[CadaOptions]):
    options_type = CadaOptions

    def __init__(self, network: Network, task: Task, options: CadaOptions) -> None:
        super().__init__(network, task, options)
        # Exponentially decaying sums. Only their directions are used, so an absent class keeps its center.
        self.centres = nn.Buffer(torch.zeros_like(network.head.weight))

    def loss(self, batch: Batch) -> Tensor:
        features = self.network.extract_features(self.generate_views(batch, for_generator=False))
        with disable_autocast(features):
            class_masks = torch.arange(len(self.centres), device=features.device)[:, None] == batch.labels
            clean = functional.normalize(features.detach().chunk(2)[0])
            self.centres.copy_(CENTER_MOMENTUM * self.centres + class_masks.float() @ clean)
            distance = (1 - self._compute_center_cosines(features, batch.labels)).mean()
        logits = self.network.compute_logits(features)
        return functional.cross_entropy(logits, batch.labels.repeat(2)) + self.options.compactness * distance

    def compute_generator_loss(self, batch: Batch) -> Tensor:
        features = self.network.extract_features(self.generate_views(batch, for_generator=True))
        with disable_autocast(features):
            cosines = self._compute_center_cosines(features, batch.labels).clamp(-MAX_COSINE, MAX_COSINE)
            clean_angles, restyled_angles = cosines.acos().chunk(2)
            hinge_loss = (clean_angles.detach() + self.options.margin - restyled_angles).relu().mean()
            return hinge_loss + self.options.content * compute_class_mmd(features, batch.labels)

    def _compute_center_cosines(self, features: Tensor, labels: Tensor) -> Tensor:
        return (functional.normalize(features) * functional.normalize(self.centres[labels.repeat(2)])).sum(1)
