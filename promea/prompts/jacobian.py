"""Estimate the Jacobian of CLIP's image embedding with respect to the amplitude coordinates."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from promea import ops
from promea.data.source_domain import SourceImages
from promea.models.opponent_colors import OpponentColors
from promea.ops.augment import encode
from promea.prompts.amplitude import COORDINATE_COUNT, AmplitudeParameterization
from promea.prompts.clip import Clip
from promea.utils.progress import create_progress_bar
from promea.utils.storage import compute_cached

CACHE_VERSION = 1  # increment when the same images would give a different result
MAX_IMAGE_COUNT = 160
MIN_IMAGE_COUNT = 32
SAMPLES_PER_IMAGE = 10
BATCH_SIZE = 2


def estimate_jacobian(source: SourceImages, clip: Clip, image_count: int | None = None) -> Tensor:
    """Return J (12, D): a restyled image's embedding is about `coordinates @ J` from that image's mean."""
    indices = source.sample_indices(image_count or MAX_IMAGE_COUNT)
    content_hash = hashlib.sha256(source.digests[indices].tobytes()).hexdigest()
    key = [CACHE_VERSION, content_hash, source.image_size, clip.cache_key]
    key += ["pad"] if source.store.resize == "pad" else []
    key += [image_count] if image_count else []
    indices = np.resize(indices, image_count or max(len(indices), MIN_IMAGE_COUNT))
    rows = compute_cached("calibration", key, lambda: _fit_jacobian(source, indices, clip).tolist())
    return torch.tensor(rows)


@torch.no_grad()
def _fit_jacobian(source: SourceImages, indices: np.ndarray, clip: Clip) -> Tensor:
    device, generator = clip.hardware.device, torch.Generator().manual_seed(0)
    amplitude, colors = AmplitudeParameterization(source.image_size).to(device), OpponentColors().to(device)
    coordinates = torch.randn(len(indices), SAMPLES_PER_IMAGE, COORDINATE_COUNT, generator=generator)
    identity, embeddings = torch.eye(3, 4, device=device), []
    with create_progress_bar("Calibrating styles", len(indices)) as bar:
        batches = source.iterate_batches(indices, BATCH_SIZE)
        for pixels, batch_coordinates in zip(batches, coordinates.to(device).split(BATCH_SIZE), strict=True):
            images = encode(pixels, colors.from_rgb).repeat_interleave(SAMPLES_PER_IMAGE, dim=0)
            images = ops.recombine(images, amplitude(batch_coordinates.flatten(0, 1)))
            images = colors.to_network_inputs(images, identity, torch.float32)
            embeddings.append(clip.embed_images(images).cpu())
            bar.update(len(pixels))

    # Least squares. Centering per image removes its content and leaves the effect of the coordinates.
    inputs, targets = (
        (samples - samples.mean(1, keepdim=True)).flatten(0, 1).double()
        for samples in (coordinates, torch.cat(embeddings).unflatten(0, (-1, SAMPLES_PER_IMAGE)))
    )
    return torch.linalg.solve(inputs.T @ inputs, inputs.T @ targets).float()
