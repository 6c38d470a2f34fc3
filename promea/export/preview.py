"""Render one image in each of a model's styles, and as its aligned view."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from promea import ops
from promea.errors import PromeaError
from promea.methods.plus.instrument_views import NO_EFFECTS, InstrumentEffects, imitate_instrument
from promea.models.aligner import Aligner
from promea.models.opponent_colors import OpponentColors
from promea.ops.augment import encode


class PreviewTile(NamedTuple):
    pixels: np.ndarray
    """uint8, (size, size, 3)."""
    caption: str
    subcaption: str


@torch.no_grad()
def render_instrument_tiles(pixels: np.ndarray) -> list[PreviewTile]:
    """Return tiles of the image (size, size, 3) and of each instrument effect alone."""
    image, tiles = encode(torch.tensor(pixels[None]), torch.eye(3, 4)), [PreviewTile(pixels, "original", "")]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for name in InstrumentEffects._fields:
            view = imitate_instrument(image, NO_EFFECTS._replace(**{name: 1.0}))[0].permute(1, 2, 0)
            tiles.append(PreviewTile((255 * view).round().to(torch.uint8).numpy(), name, "instrument effect"))
    return tiles


@torch.no_grad()
def render_preview_tiles(aligner: Aligner | None, pixels: np.ndarray) -> list[PreviewTile]:
    """Return tiles of the image (size, size, 3), its aligned view, and the image in each style."""
    if aligner is None:
        raise PromeaError("this model has no styles to preview: train one with --method promea")
    if aligner.config.space != "image":
        raise PromeaError("a model with reading=feature cannot be previewed: train with --set reading=image")
    colors = OpponentColors()

    def to_pixels(image: Tensor) -> np.ndarray:
        rgb = colors.to_network_inputs(image, 255 * torch.eye(3, 4), torch.float32)
        return rgb[0].round().to(torch.uint8).permute(1, 2, 0).numpy()

    x = encode(torch.tensor(pixels[None]), colors.from_rgb)
    aligned = aligner(x)
    similarity, threshold = aligned.similarity.item(), aligner.config.threshold
    decision = "keeps the original" if similarity >= threshold else "takes this view"
    styles = zip(aligner.bank, aligner.config.style_names, aligned.weights[0].tolist(), strict=True)
    return [
        PreviewTile(pixels, "original", f"similarity {similarity:.3f}, threshold {threshold:.3f}"),
        PreviewTile(to_pixels(aligned.output), "aligned", f"the gate {decision}"),
        *(
            PreviewTile(to_pixels(ops.recombine(x, amplitude)), name, f"{weight:.0%} of the aligned view")
            for amplitude, name, weight in styles
        ),
    ]
