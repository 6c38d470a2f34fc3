import math

import pytest
import torch

from promea import ops
from promea.prompts.amplitude import AmplitudeParameterization


def restyle_noise(size, **coordinates):
    vector = torch.zeros(1, 12)
    for name, value in coordinates.items():
        vector[0, int(name[1:]) - 1] = value
    noise = torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    return ops.recombine(noise, AmplitudeParameterization(size)(vector))[0].flatten(1)


@pytest.mark.parametrize("size", [32, 33])
@pytest.mark.parametrize("shape", [{}, {"t1": 1.0, "t4": -2.0}, {"t5": 1.5, "t6": 1.0}])
def test_shape_coordinates_preserve_channel_mean_and_std(size, shape):
    image = restyle_noise(size, **shape)
    torch.testing.assert_close(image.mean(1), torch.tensor([0.85, 0.05, 0.08]), atol=1e-4, rtol=0)
    torch.testing.assert_close(
        image.std(1, correction=0), torch.tensor([0.38, 0.06, 0.08]), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("name", "log_std", "log_mean"),
    [
        ("t7", [0.3, 0.3, 0.3], [0, 0, 0]),
        ("t8", [0, 0.8, 0.8], [0, 0.8, 0.8]),
        ("t9", [0, 0.4, 0], [0, 0, 0]),
        ("t10", [0, 0, 0.4], [0, 0, 0]),
        ("t11", [0, 0, 0], [0.3, 0, 0]),
        ("t12", [0, 0, 0], [0, 0.8, 0.8]),
    ],
)
def test_gain_coordinates_scale_channel_mean_and_std(name, log_std, log_mean):
    before, after = restyle_noise(32), restyle_noise(32, **{name: 1.0})
    assert (after.std(1) / before.std(1)).log().tolist() == pytest.approx(log_std, abs=1e-3)
    assert (after.mean(1) / before.mean(1)).log().tolist() == pytest.approx(log_mean, abs=1e-3)


def test_baseline_amplitude_follows_a_power_law():
    amplitude = AmplitudeParameterization(64)(torch.zeros(1, 12))[0]
    slopes = (amplitude[:, 6, 8] / amplitude[:, 3, 4]).log() / math.log(2)
    assert slopes.tolist() == pytest.approx([-1.2, -1.4, -1.4], abs=1e-4)
