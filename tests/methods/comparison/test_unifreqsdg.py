import pytest
import torch
from torch.nn import functional

from promea.methods.comparison.common.backbone_graphs import StageInfo
from promea.methods.comparison.unifreqsdg import Perturbation
from tests.methods.comparison.support import assert_same_loss, create_method_and_batch, forward_from_stage_two


@pytest.mark.parametrize("map_size", [1, 2, 7, 8, 13])
def test_perturbation_matches_fft_scaling_of_low_frequency_amplitudes(map_size):
    torch.manual_seed(map_size)
    layer = Perturbation(StageInfo("", 3, map_size, 0), noise_scale=1)
    for parameter in layer.parameters():
        parameter.data.normal_()
    maps, noise = torch.randn(2, 3, map_size, map_size), torch.randn(2, *layer.noise_shape)

    gain, band_mask = torch.ones_like(maps), torch.zeros(map_size, map_size)
    frequencies = [min(index, map_size - index) for index in range(map_size)]
    for row, u in enumerate(frequencies):
        for column, v in enumerate(frequencies):
            if max(u, v) <= map_size // 4:
                disk = ((layer.radius.sigmoid() / 4 - (u * u + v * v) ** 0.5 / map_size) / 0.02).sigmoid()
                scaled = (1 + 2 * layer.strength.sigmoid() * disk * noise[:, u, v]).relu()
                gain[:, :, row, column] = layer.gate.sigmoid() * scaled + 1 - layer.gate.sigmoid()
                band_mask[row, column] = 1
    spectrum = torch.fft.fft2(maps)
    expected = torch.fft.ifft2(spectrum * gain).real
    energy_fraction = (spectrum * (gain - 1)).abs().square().sum() / (
        spectrum * band_mask
    ).abs().square().sum()
    torch.testing.assert_close(layer(maps, noise), (expected, energy_fraction))


@pytest.mark.parametrize(("recipe", "clean_count"), [("quick", 6), ("paper", 12)])
def test_loss_includes_clean_and_perturbed_images(shapes, recipe, clean_count):
    method, batch = create_method_and_batch(
        shapes, "unifreqsdg", recipe=recipe, options={"enough_change": 0.9}
    )
    backbone, labels, changes = method.network.backbone, batch.labels, []
    maps = backbone.maxpool(backbone.act1(backbone.bn1(backbone.conv1(method.inputs(batch)))))
    for index, stage in enumerate([backbone.layer1, backbone.layer2]):
        maps = stage(maps)
        if index == 0 and recipe == "paper":
            maps, labels = maps.repeat(2, 1, 1, 1), labels.repeat(2)
        perturbed, change = method.perturbations[index](maps[clean_count:], batch.random[f"noise{index}"])
        maps = torch.cat([maps[:clean_count], perturbed])
        changes.append(change.clamp_max(0.9))
    expected = functional.cross_entropy(method.network.head(forward_from_stage_two(backbone, maps)), labels)
    assert_same_loss(method.loss(batch), expected + 0.1 * (0.9 - sum(changes) / 2), list(method.parameters()))
