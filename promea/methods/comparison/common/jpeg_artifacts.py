"""JPEG compression artifacts, computed with tensor operations on the device."""

import io
import math
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from promea.data.augmentation import LUMA_WEIGHTS

BLOCK_SIZE = 8


def get_quantization_tables(quality: int) -> list[list[int]]:
    """Return Pillow's luma and chroma tables."""
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "JPEG", quality=quality)
    with Image.open(file) as image:
        return [list(table) for table in image.quantization.values()]  # type: ignore[attr-defined]


class JpegArtifacts(nn.Module):
    def __init__(self, qualities: Sequence[int]) -> None:
        super().__init__()
        steps = torch.arange(BLOCK_SIZE)
        basis = functional.normalize(torch.cos(steps[:, None] * (steps + 0.5) * math.pi / BLOCK_SIZE), dim=1)
        luma, (red, _, blue) = torch.tensor(LUMA_WEIGHTS), torch.eye(3)
        cb, cr = (blue - luma) / (2 - 2 * LUMA_WEIGHTS[2]), (red - luma) / (2 - 2 * LUMA_WEIGHTS[0])
        tables = torch.tensor([get_quantization_tables(quality) for quality in qualities]) / 255
        self.tables = nn.Buffer(tables, persistent=False)
        self.dct = nn.Buffer(torch.kron(basis, basis), persistent=False)
        self.to_ycc = nn.Buffer(torch.stack([luma, cb, cr]), persistent=False)
        self.to_rgb = nn.Buffer(self.to_ycc.inverse(), persistent=False)

    def forward(self, images: Tensor, quality_indices: Tensor) -> Tensor:
        """Compress square RGB `images` (N, 3, S, S) in [0, 1], with 4:2:0 chroma subsampling."""
        size, level_shift, tables = images.shape[-1], 128 / 255, self.tables[quality_indices]
        padded = functional.pad(images - level_shift, (0, -size % (2 * BLOCK_SIZE)) * 2, mode="replicate")
        ycc = (self.to_ycc @ padded.flatten(2)).view(padded.shape)
        luma = self._quantize_blocks(ycc[:, :1], tables[:, 0])
        chroma = self._quantize_blocks(functional.avg_pool2d(ycc[:, 1:], 2), tables[:, 1])
        ycc = torch.cat([luma, functional.interpolate(chroma, scale_factor=2, mode="bilinear")], dim=1)
        return (self.to_rgb @ ycc.flatten(2)).view(padded.shape)[..., :size, :size] + level_shift

    def _quantize_blocks(self, planes: Tensor, table: Tensor) -> Tensor:
        blocks, steps = functional.pixel_unshuffle(planes[:, :, None], BLOCK_SIZE), table[:, None, :, None]
        coefficients = (self.dct @ blocks.flatten(3) / steps).round() * steps
        return functional.pixel_shuffle((self.dct.T @ coefficients).view(blocks.shape), BLOCK_SIZE)[:, :, 0]
