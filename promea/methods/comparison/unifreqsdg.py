"""An approximation of UniFreqSDG: Universal Frequency Domain Perturbation for Single-Source Domain
Generalization (ACM Multimedia 2024).

Only third-party summaries were available. They name three components: noise on low frequencies with a learned
radius and strength, a recombination with the unperturbed features, and a loss that rewards a change of style.
Every formula and value here is our choice. The paper recipes give each image a clean and a perturbed pass;
the others perturb half of the batch.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from promea.config import option_types
from promea.methods.base import Batch, Group, Method, Task
from promea.methods.comparison.common import fourier_band
from promea.methods.comparison.common.backbone_graphs import HookedNetwork, StageInfo, measure_stage
from promea.models.network import Network

# Both are in cycles per feature map position.
MAX_RADIUS = 0.25
EDGE_WIDTH = 0.02


@dataclass(frozen=True, kw_only=True)
class UniFreqSdgOptions(option_types.ValidatedOptions):
    noise: option_types.Positive = 1.0
    inducement: option_types.NonNegative = 0.1
    enough_change: option_types.NonNegative = 0.25
    stages: option_types.EarlyStage = 2


class Perturbation(nn.Module):
    """Scales the amplitudes inside a soft disk by 1 + strength * noise, and blends the result in by a gate.

    Each parameter is a logit, so radius, strength and gate are initialized to half of their maximums.
    """

    def __init__(self, stage: StageInfo, noise_scale: float) -> None:
        super().__init__()
        self.max_strength = 2 * noise_scale
        max_frequency = int(MAX_RADIUS * stage.map_size)
        self.noise_shape = (max_frequency + 1, max_frequency + 1, stage.num_channels)
        basis = fourier_band.build_fourier_basis(stage.map_size, max_frequency)
        self.basis = nn.Buffer(basis, persistent=False)
        self.frequencies = nn.Buffer(fourier_band.get_band_frequencies(max_frequency), persistent=False)
        axis = torch.arange(max_frequency + 1) / stage.map_size
        self.distances = nn.Buffer(axis.hypot(axis[:, None])[..., None], persistent=False)
        self.radius = nn.Parameter(torch.zeros(1))
        self.strength = nn.Parameter(torch.zeros(stage.num_channels))
        self.gate = nn.Parameter(torch.zeros(stage.num_channels))

    def forward(self, maps: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the perturbed `maps`, and the change's energy as a fraction of the low-frequency energy."""
        disk = ((MAX_RADIUS * self.radius.sigmoid() - self.distances) / EDGE_WIDTH).sigmoid()
        # A negative amplitude would flip the phase.
        change = (self.max_strength * self.strength.sigmoid() * disk * noise).clamp_min(-1)
        change = self.gate.sigmoid() * change
        change = change.index_select(1, self.frequencies).index_select(2, self.frequencies)
        band = fourier_band.to_band(maps, self.basis)
        # Detached, so that the reward trains only this module and not the backbone.
        energy = band.detach().float().square()
        energy_fraction = (energy * change.square()).sum() / energy.sum().clamp_min(1e-12)
        return maps + fourier_band.from_band(band * change, self.basis), energy_fraction


class UniFreqSdg(Method[UniFreqSdgOptions]):
    options_type = UniFreqSdgOptions

    def __init__(self, network: Network, task: Task, options: UniFreqSdgOptions) -> None:
        super().__init__(network, task, options)
        image_size = task.source.image_size
        stages = [measure_stage(network.backbone, index + 1, image_size) for index in range(options.stages)]
        self.hooked_network = HookedNetwork(network, [stage.module_path for stage in stages])
        perturbations = [Perturbation(stage, options.noise) for stage in stages]
        self.perturbations = nn.ModuleList(perturbations)
        self.noise_shapes = [perturbation.noise_shape for perturbation in perturbations]
        self.has_clean_pass = task.recipe.match_paper
        self.shared_flop_fraction = stages[0].flop_fraction

    def groups(self) -> dict[str, Group]:
        return {"network": Group(list(self.parameters()))}

    def views_per_image(self) -> float:
        return 2 - self.shared_flop_fraction if self.has_clean_pass else 1.0

    def draw(self, images: int) -> dict[str, Tensor]:
        perturbed_count = images if self.has_clean_pass else images - images // 2
        return {
            f"noise{index}": torch.randn(perturbed_count, *shape, device=self.task.hardware.device)
            for index, shape in enumerate(self.noise_shapes)
        }

    def loss(self, batch: Batch) -> Tensor:
        energy_fractions = []

        def perturb_stage(index: int, maps: Tensor) -> Tensor:
            noise, clean = batch.random[f"noise{index}"], maps
            if index or not self.has_clean_pass:
                clean, maps = maps.split([len(maps) - len(noise), len(noise)])
            perturbed, energy_fraction = self.perturbations[index](maps, noise)
            energy_fractions.append(energy_fraction)
            return torch.cat([clean, perturbed])

        logits = self.hooked_network.compute_logits(self.inputs(batch), perturb_stage)
        labels = batch.labels.repeat(2) if self.has_clean_pass else batch.labels
        hinge_loss = (self.options.enough_change - torch.stack(energy_fractions)).relu().mean()
        return functional.cross_entropy(logits, labels) + self.options.inducement * hinge_loss
