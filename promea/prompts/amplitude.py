"""Image amplitudes in opponent colors, parameterized by 12 coordinates around a natural image's spectrum."""

import math

import torch
from torch import Tensor, nn

from promea.runtime.device import disable_autocast

COORDINATE_COUNT = 12
SPECTRAL_DECAY = (1.2, 1.4)  # amplitude ~ radius ** -decay, for luminance and for chroma
CHANNEL_STD = (0.38, 0.06, 0.08)
CHANNEL_MEAN = (0.85, 0.05, 0.08)


class AmplitudeParameterization(nn.Module):
    """With r the log radius scaled to [0, 1] and c_j = cos(j pi r), the coordinates add these log gains:

    t1..t4    0.6 sum t_j c_j            the spectral shape of all channels, at constant energy
    t5, t6    0.6 (t5 c_1 + t6 c_2)      the spectral shape of the chroma channels, at constant energy
    t7        0.3 t7                     contrast
    t8..t10   0.8 t8 + 0.4 (t9 or t10)   the gain of the two chroma channels
    t11, t12  0.3 t11, 0.8 (t8 + t12)    mean luminance, mean chroma
    """

    def __init__(self, height: int, width: int | None = None) -> None:
        super().__init__()
        self.height, width = height, width or height
        size = math.sqrt(height * width)
        radius = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width))
        log_radius = radius.flatten()[1:].log()
        unit_radius = (log_radius - log_radius.min()) / (log_radius.max() - log_radius.min()).clamp_min(1e-6)
        basis = 0.6 * torch.cos(math.pi * torch.arange(1, 5)[:, None] * unit_radius)
        # A column of the half spectrum also represents its conjugate, unless it is self-conjugate.
        multiplicity = torch.where(torch.arange(width // 2 + 1) * 2 % width == 0, 1.0, 2.0).repeat(height)
        self.log_baseline = nn.Buffer(-torch.tensor(SPECTRAL_DECAY)[:, None] * log_radius, persistent=False)
        self.basis = nn.Buffer(basis, persistent=False)
        self.multiplicity = nn.Buffer(multiplicity[1:], persistent=False)
        self.channel_std = nn.Buffer(size * torch.tensor(CHANNEL_STD), persistent=False)
        self.channel_mean = nn.Buffer(size * torch.tensor(CHANNEL_MEAN), persistent=False)

    def forward(self, coordinates: Tensor) -> Tensor:
        """Return amplitudes (N, 3, height, width // 2 + 1) for coordinates (N, 12)."""
        with disable_autocast(coordinates):
            shared_shape = coordinates[:, :4]
            chroma_shape = torch.cat([shared_shape[:, :2] + coordinates[:, 4:6], shared_shape[:, 2:]], dim=1)
            shapes = (self.log_baseline + torch.stack([shared_shape, chroma_shape], dim=1) @ self.basis).exp()
            norms = (shapes.square() @ self.multiplicity).sqrt()

            contrast, saturation, red_green, yellow_blue, brightness, tint = coordinates[:, 6:].unbind(1)
            chroma_gains = [0.8 * saturation + 0.4 * gain for gain in (red_green, yellow_blue)]
            log_gains = torch.stack([torch.zeros_like(red_green), *chroma_gains], dim=1)
            gains = (0.3 * contrast[:, None] + log_gains).exp() * self.channel_std
            mean_chroma = 0.8 * (saturation + tint)
            means = torch.stack([0.3 * brightness, mean_chroma, mean_chroma], dim=1).exp() * self.channel_mean

            luminance = shapes[:, :1] * (gains[:, :1] / norms[:, :1])[..., None]
            chroma = shapes[:, 1:] * (gains[:, 1:] / norms[:, 1:])[..., None]
            spectra = torch.cat([means[..., None], torch.cat([luminance, chroma], dim=1)], dim=2)
            return spectra.unflatten(2, (self.height, -1))

    def fit_coordinates(self, amplitudes: Tensor) -> Tensor:
        """Invert `forward`. Saturation (t8) is set to 0, because t9, t10 and t12 make it redundant."""
        spectra = amplitudes.flatten(2).double()
        means = (spectra[..., 0] / self.channel_mean).log()
        gains = ((spectra[..., 1:].square() @ self.multiplicity.double()).sqrt() / self.channel_std).log()
        basis = torch.cat([self.basis, torch.ones_like(self.basis[:1])]).double()
        shapes = (spectra[:, :2, 1:].log() - self.log_baseline) @ torch.linalg.pinv(basis)
        shape_columns = shapes[:, 0, :4], shapes[:, 1, :2] - shapes[:, 0, :2]
        gain_columns = gains[:, :1] / 0.3, torch.zeros_like(gains[:, :1]), (gains[:, 1:] - gains[:, :1]) / 0.4
        mean_columns = means[:, :1] / 0.3, means[:, 1:2] / 0.8
        return torch.cat([*shape_columns, *gain_columns, *mean_columns], dim=1).float()
