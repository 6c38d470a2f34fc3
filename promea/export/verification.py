"""Compare an exported file with the model, on synthetic images from both sides of the gate's threshold."""

import numpy as np
import torch
from torch import Tensor

from promea.config.settings import Alignment
from promea.errors import require
from promea.export.exportable_classifier import compute_aligner_input
from promea.export.file_formats import Runner
from promea.models.aligner import Aligner
from promea.models.classifier import Classifier
from promea.ops.spectral.reference import compute_frequency_radius

# Amplitudes decay with these powers of the frequency: from white noise, through photographs, to blobs.
SPECTRAL_EXPONENTS = (0.0, 0.9, 1.2, 1.5, 3.0)
# Within this distance of the threshold, rounding may change the decision of the gate.
GATE_MARGIN = 1e-4
MAX_SEARCH_STEPS = 30
# Relative, so that the small probabilities of a confident model are verified too.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-2, 1e-5
OOD_TOLERANCE = 0.05


def generate_probe_images(classifier: Classifier, alignment: Alignment) -> tuple[Tensor, int | None]:
    """Return uint8 (N, size, size, 3) and, under "gate", the number of leading images that it aligns."""
    images = _generate_noise_images(classifier.config.image_size)
    aligner, aligned_count = classifier.aligner, None
    if aligner is not None and alignment == "gate":
        with torch.no_grad():
            margins = _compute_gate_margins(classifier, aligner, images)
        for sign in (-1, 1):
            if (sign * margins).max() < GATE_MARGIN:
                nearest = images[(sign * margins).argmax()][None]
                image, margin = _perturb_across_threshold(classifier, aligner, nearest, sign)
                images, margins = torch.cat([images, image]), torch.cat([margins, margin])
        order = margins.argsort()
        order = order[margins[order].abs() >= GATE_MARGIN]
        images = images[order] if len(order) else images  # a collapsed model has a constant similarity
        aligned_count = int((margins <= -GATE_MARGIN).sum())
    if alignment == "selective":
        # Noise is rarely flat enough to be blended, so add an image of a few uniform blocks.
        stride = images.shape[3] // 2
        blocks = torch.nn.functional.interpolate(images[:1, :, ::stride, ::stride], images.shape[2:])
        images = torch.cat([images, blocks])
    return images.permute(0, 2, 3, 1).to(torch.uint8).contiguous(), aligned_count


@torch.no_grad()
def verify_outputs(runner: Runner, classifier: Classifier, alignment: Alignment, pixels: Tensor) -> float:
    """Return the maximum probability difference, for the whole batch and its first and last image alone."""
    outputs, differences = classifier.compute_outputs(pixels, alignment), []
    probabilities, ood_scores = outputs.probabilities.numpy(), outputs.ood_scores
    require(bool(np.isfinite(probabilities).all()), "the model's probabilities are not finite")
    for rows in (slice(None), slice(1), slice(-1, None)):
        (actual, *scores), expected = runner(pixels[rows].numpy()), probabilities[rows]
        if ood_scores is not None:
            is_close = np.allclose(scores[0], ood_scores[rows].numpy(), RELATIVE_TOLERANCE, OOD_TOLERANCE)
            require(is_close, f"at batch size {len(actual)}, the file and the model differ in ood_score")
        require(actual.shape == expected.shape, f"the file returns {actual.shape}; expected {expected.shape}")
        differences.append(float(np.abs(actual - expected).max()))
        message = f"at batch size {len(actual)}, the file and the model differ by {differences[-1]:.2g}"
        require(np.allclose(actual, expected, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE), message)
    return max(differences)


def _generate_noise_images(size: int) -> Tensor:
    """Return float images (N, 3, size, size) with integer values from 0 to 255."""
    generator = torch.Generator().manual_seed(0)
    exponents = torch.tensor(SPECTRAL_EXPONENTS).view(-1, 1, 1, 1)
    phases = torch.fft.rfft2(torch.randn(len(exponents), 4, size, size, generator=generator)).sgn()
    amplitudes = compute_frequency_radius((size, size)).clamp_min(1 / size) ** -exponents
    fields = torch.fft.irfft2(phases * amplitudes, s=(size, size))
    fields = (fields - fields.mean((2, 3), keepdim=True)) / fields.std((2, 3), keepdim=True)
    mean_colors = 90 + 70 * torch.rand(len(exponents), 3, 1, 1, generator=generator)
    images = (mean_colors + 45 * fields[:, :1] + 12 * fields[:, 1:]).round().clamp(0, 255)
    # Add a grayscale image, whose chroma planes have a zero spectrum.
    return torch.cat([images, images[2:3, :1].expand(-1, 3, -1, -1)])


def _compute_gate_margins(classifier: Classifier, aligner: Aligner, images: Tensor) -> Tensor:
    return aligner(compute_aligner_input(classifier, images / 255)).similarity - aligner.config.threshold


@torch.enable_grad()
def _perturb_across_threshold(
    classifier: Classifier, aligner: Aligner, image: Tensor, sign: int
) -> tuple[Tensor, Tensor]:
    """Take gradient steps until the margin has `sign`; noise alone may not produce the required features."""
    for step in range(MAX_SEARCH_STEPS + 1):
        margin = _compute_gate_margins(classifier, aligner, image.requires_grad_())
        if sign * margin >= GATE_MARGIN or step == MAX_SEARCH_STEPS:
            break
        (gradient,) = torch.autograd.grad(margin, image)
        image = (image.detach() + 4 * sign * gradient.sign()).clamp(0, 255)
    return image.detach(), margin.detach()
