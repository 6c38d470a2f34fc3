"""`promea.ops.spectral.reference.align` as real matrix products, which every exporter and runtime supports.

Real and imaginary parts are laid out so that the four products follow one another without a transpose:

    (H, W) @ row_dft -> (H, 2 V) = (2 H, V);   column_dft @ that -> (2 H, V) = (2, H, V);   then the inverse

V is W // 2 + 1. A feature vector is a plane of height 1.
"""

import torch
from torch import Tensor
from torch.nn import functional

from promea.models.aligner import Aligner
from promea.ops.spectral import reference

EPS = 1e-4  # the default of `promea.ops.align`


class MatrixAligner(Aligner):
    """Takes float32 batches whose items have the shape `item_shape`."""

    row_dft: Tensor
    column_dft: Tensor
    zero_frequency: Tensor
    radius_squared: Tensor
    styles: Tensor

    def __init__(self, aligner: Aligner, item_shape: torch.Size) -> None:
        self.planes_shape = tuple(item_shape) if aligner.config.space == "image" else (1, 1, *item_shape)
        channels, height, width = self.planes_shape
        bank = reference.expand_bank(aligner.bank, torch.empty(0, *item_shape))
        bank = bank.reshape(len(bank), channels, height, -1)
        # A column of the half spectrum also represents its conjugate, unless it is self-conjugate. With
        # that multiplicity in the amplitudes, the inverse transform is the transpose of the forward one.
        multiplicity = torch.where(torch.arange(width // 2 + 1) * 2 % width == 0, 1.0, 2.0)
        super().__init__(aligner.config, (bank * multiplicity).flatten(1))

        radius = reference.compute_frequency_radius((height, width))
        styles = bank * radius
        styles = styles * reference.compute_inverse_norm(styles.square().sum((1, 2, 3), keepdim=True))
        dft_x = torch.fft.rfft(torch.eye(width, dtype=torch.float64), norm="ortho")
        dft_y = torch.fft.fft(torch.eye(height, dtype=torch.float64), norm="ortho")
        blocks = [torch.stack([dft_y.real, -dft_y.imag], 2), torch.stack([dft_y.imag, dft_y.real], 2)]
        zero_frequency = torch.zeros(2 * height, len(multiplicity))
        zero_frequency[0, 0] = (height * width) ** 0.5
        constants = {
            "row_dft": torch.cat([dft_x.real, dft_x.imag], 1),
            "column_dft": torch.cat(blocks).flatten(1),
            "zero_frequency": zero_frequency,
            "radius_squared": radius.square().expand(channels, -1, -1).reshape(-1, 1),
            "styles": (styles * radius).flatten(1),
        }
        for name, tensor in constants.items():
            self.register_buffer(name, tensor.float().contiguous())

    def forward(self, x: Tensor, gated: bool = False) -> reference.Aligned:
        config, (channels, height, width) = self.config, self.planes_shape
        bins = width // 2 + 1
        planes = x.reshape(-1, channels, height, width)
        # The mean bypasses the products, whose rounding would leak it into a flat image's other frequencies.
        mean = planes.mean((2, 3), keepdim=True)
        rows = ((planes - mean) @ self.row_dft).view(-1, channels, 2 * height, bins)
        spectrum = (self.column_dft @ rows + mean * self.zero_frequency).view(-1, channels, 2, height * bins)
        real, imaginary = (spectrum * spectrum).split(1, dim=2)
        power = (real + imaginary).flatten(1)

        min_energy = reference.FLAT_ENERGY_FRACTION * power.sum(1, keepdim=True)
        image_scale = reference.compute_inverse_norm(power @ self.radius_squared, min_energy)
        cosines = functional.linear(power.sqrt(), self.styles) * image_scale
        weights = reference.compute_mixing_weights(cosines, config.temperature, config.mixing == "softmax")
        similarity = cosines.mean(1)

        scale = (weights @ self.bank) / (power + EPS**2).sqrt()
        restyled = (spectrum * scale.view(-1, channels, 1, height * bins)).view_as(rows)
        rows = (self.column_dft.T @ restyled).view(-1, channels, height, 2 * bins)
        output = (rows @ self.row_dft.T).view_as(x)
        if gated:
            output = torch.where((similarity >= config.threshold).view(-1, *[1] * (x.ndim - 1)), x, output)
        return reference.Aligned(output, weights, similarity)
