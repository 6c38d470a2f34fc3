"""L2D: Wang, Luo, Qiu, Huang and Baktashmotlagh, Learning to Diversify (ICCV 2021).

The network trains on clean and restyled views and maximizes the mutual information of their embeddings. The
generator minimizes it, while it preserves each class's distribution.

Differences from the authors' code: the MMD excludes classes that are absent from a batch. The generator has
no input noise, whose gain is initialized to 0, and its kernels scale down with images below 224 px.
Outside the paper recipes, the mean layer is initialized to the identity at the feature dimension, and the
generator is updated in every fifth step, at five times the learning rate.
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from promea.config import option_types
from promea.methods.base import Batch, Task
from promea.methods.comparison.common import embedding_losses
from promea.methods.comparison.common.generator_method import GeneratorMethod, GeneratorOptions
from promea.models.network import Network
from promea.runtime.device import disable_autocast

TEMPERATURE = 0.07


@dataclass(frozen=True, kw_only=True)
class L2dOptions(GeneratorOptions):
    contrast: option_types.NonNegative = 1.0
    likelihood: option_types.NonNegative = 1.0
    club: option_types.NonNegative = 0.1


class L2d(GeneratorMethod[L2dOptions]):
    options_type = L2dOptions

    def __init__(self, network: Network, task: Task, options: L2dOptions) -> None:
        super().__init__(network, task, options)
        self.embedder = embedding_losses.GaussianEmbedder(network, task.recipe.match_paper)

    def draw(self, images: int) -> dict[str, Tensor]:
        return super().draw(images) | self.embedder.sample_parameters(images)

    def loss(self, batch: Batch) -> Tensor:
        features = self.network.extract_features(self.generate_views(batch, for_generator=False))
        with disable_autocast(features):
            embedding = self.embedder(self.network, features, batch.random["embedding_noise"][0])
            loss = functional.cross_entropy(self.network.head(embedding.sample), batch.labels.repeat(2))
            contrast = embedding_losses.compute_contrastive_loss(embedding.sample, batch.labels, TEMPERATURE)
            nll = (embedding.compute_squared_error() + embedding.clean_log_variance).mean()
            return loss + self.options.contrast * contrast + self.options.likelihood * nll

    def compute_generator_loss(self, batch: Batch) -> Tensor:
        features = self.network.extract_features(self.generate_views(batch, for_generator=True))
        with disable_autocast(features):
            embedding = self.embedder(self.network, features, batch.random["embedding_noise"][1])
            club = embedding.compute_club(batch.random["permutation"])
            mmd = embedding_losses.compute_class_mmd(embedding.sample, batch.labels)
            return mmd + self.options.club * club
