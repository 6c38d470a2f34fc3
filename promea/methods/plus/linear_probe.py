"""Measure how much class information a set of images holds, with leave-one-out ridge probes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from promea.models.network import Network

PROBE_SIZE = 96
BATCH_SIZE = 32
BANDS_PER_OCTAVE = 4
RIDGE_PENALTIES = (0.01, 0.1, 1, 10)
# A constant this large in the kernel leaves the intercept almost unpenalized.
INTERCEPT_VARIANCE = 100


class ProbeScores(NamedTuple):
    """Balanced accuracies from 0 to 1, each of the probe that is best for it."""

    accuracy: float
    low_level_accuracy: float
    """From the first stage's features or the power spectrum alone."""
    pair_accuracies: Tensor
    """(classes, classes): the accuracy of deciding between two classes."""


def score_images(network: Network, images: Tensor, labels: Tensor) -> ProbeScores:
    """Probe RGB `images` (N, 3, S, S) in [0, 1] with a ResNet. Every class up to the last must occur."""
    chunks = (_extract_features(network, chunk) for chunk in images.split(BATCH_SIZE))
    return score_features([torch.cat(features) for features in zip(*chunks, strict=True)], labels)


def score_features(feature_sets: Sequence[Tensor], labels: Tensor) -> ProbeScores:
    """Probe each of `feature_sets` (N, D), of which the first two are low-level."""
    one_hot = functional.one_hot(labels).double()
    class_weights = (one_hot / one_hot.sum(0)).T
    accuracies, pair_accuracies = [], []
    for features in feature_sets:
        (scores,) = predict_leave_one_out(features, labels)
        accuracies.append((class_weights @ (scores.argmax(1) == labels).double()).mean().item())
        wins = class_weights @ (scores.gather(1, labels[:, None]) > scores).double()
        pair_accuracies.append((wins + wins.T) / 2)
    return ProbeScores(max(accuracies), max(accuracies[:2]), torch.stack(pair_accuracies).amax(0))


def _extract_features(network: Network, images: Tensor) -> list[Tensor]:
    """Return the power spectrum, each stage pooled, and one stage on a 2 x 2 grid, which detects a flip."""
    spectrum = compute_band_powers(images)
    if images.shape[-1] > PROBE_SIZE:
        images = functional.interpolate(images, PROBE_SIZE, mode="bilinear", antialias=True)
    matrix, offset = network.encoding.split(3, dim=1)
    inputs = torch.einsum("dc,nchw->ndhw", matrix, images) + offset[..., None]
    resnet: Any = network.backbone
    _, *stages = resnet.forward_intermediates(
        inputs.contiguous(memory_format=torch.channels_last), intermediates_only=True
    )
    pooled = [maps.mean((2, 3)) for maps in stages]
    grid = functional.adaptive_avg_pool2d(stages[2], 2).flatten(1)
    return [spectrum, *pooled, grid, torch.cat(pooled[1:], 1)]


def compute_band_powers(images: Tensor) -> Tensor:
    """Return the log power (N, bands) of the luminance in rings of the spectrum."""
    size, device = images.shape[-1], images.device
    frequencies = torch.fft.fftfreq(size, device=device)[:, None], torch.fft.rfftfreq(size, device=device)
    bands = (-BANDS_PER_OCTAVE * torch.hypot(*frequencies).clamp(min=1 / size).log2()).long().flatten()
    powers = torch.fft.rfft2(images.mean(1)).abs().square().flatten(1)
    return (powers @ functional.one_hot(bands).float() + 1e-3).log()


def predict_leave_one_out(features: Tensor, labels: Tensor, *other_views: Tensor) -> list[Tensor]:
    """Return the class scores (N, C) of `features` (N, D), and then those of each of `other_views` (N, D).

    Row i is predicted by a ridge regression on the other rows of `features`, under the penalty with the least
    error on `features`.
    """
    features, targets = features.cpu().double(), functional.one_hot(labels).double()
    mean, std = features.mean(0), features.std(0) + 1e-6 * features.std() + 1e-9
    views = [(view.cpu().double() - mean) / std for view in (features, *other_views)]
    kernels = [view @ views[0].T / features.shape[1] + INTERCEPT_VARIANCE for view in views]
    eigenvalues, eigenvectors = torch.linalg.eigh(kernels[0])
    predictions = []
    for penalty in RIDGE_PENALTIES:
        inverse = (eigenvectors / (eigenvalues + penalty)) @ eigenvectors.T
        coefficients = inverse @ targets
        residuals = coefficients / inverse.diag()[:, None]
        predictions.append(
            [k @ coefficients - (k * inverse).sum(1, keepdim=True) * residuals for k in kernels]
        )
    return min(predictions, key=lambda scores: (scores[0] - targets).square().mean().item())
