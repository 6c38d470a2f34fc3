"""Procedural stylizations: a photograph as lines or flat colors, and a line drawing as a solid object.

Images are float32 RGB (N, 3, S, S) in [0, 1]. All shapes are static, and all random numbers are arguments.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from promea.methods.plus import image_filters as filters
from promea.methods.plus.foreground import segment_foreground
from promea.methods.plus.image_filters import blur_images, compute_gradients, smooth_noise, subsample_pixels

NOISE_SIZE = 32
PALETTE_SIZE = 5
MIN_EDGE_STRENGTH = 1e-3  # weaker edges are never drawn, so that a blank image stays blank


class RandomParameters(NamedTuple):
    """The random numbers for one stylization of each image."""

    uniform: Tensor
    normal: Tensor
    noise: Tensor
    removes_background: Tensor

    @classmethod
    def sample(cls, image_count: int, removal_probability: float, device: torch.device) -> Self:
        return cls(
            torch.rand(image_count, 10, device=device),
            torch.randn(image_count, 96, device=device),
            torch.randn(image_count, 8, NOISE_SIZE, NOISE_SIZE, device=device),
            torch.rand(image_count, 1, 1, 1, device=device) < removal_probability,
        )


def draw_strokes(images: Tensor, random: RandomParameters) -> Tensor:
    """Draw pen strokes along the dark side of the strongest edges."""
    weights, (scale, density) = _compute_edge_weights(images, random), random.uniform[:, :2].unbind(1)
    return (1 - _detect_dark_lines(images, weights, scale, density)).expand_as(images)


def draw_outlines(images: Tensor, random: RandomParameters) -> Tensor:
    """Draw smooth lines of constant width along the large contours, without the texture between them."""
    scale, density, width = random.uniform[:, :3].unbind(1)
    channel_weights = 1 / 3 + 0.3 * (random.normal[:, :3] - random.normal[:, :3].mean(1, keepdim=True))
    gray = (images * channel_weights[..., None, None]).sum(1, keepdim=True)
    grad_y, grad_x = compute_gradients(blur_images(gray, _scale_length(images, scale, 1.8, 3.6)))
    strength = torch.hypot(grad_y, grad_x)
    # The strength peaks on a contour, so its slope over its curvature is the distance to the contour.
    direction = grad_y / (strength + 1e-6), grad_x / (strength + 1e-6)
    slope = _compute_directional_derivative(strength, *direction)
    distance = 2 * slope.abs() / (-_compute_directional_derivative(slope, *direction)).clamp(min=1e-6)
    lines = (_scale_length(images, width, 0.8, 1.8) + 0.5 - distance).clamp(0, 1)
    lines = lines * (strength > MIN_EDGE_STRENGTH)
    strength = _normalize_local_contrast(strength) * _compute_edge_weights(images, random)
    return (1 - lines * _select_strongest(strength, _to_range(density, 0.2, 0.4))).expand_as(images)


def quantize_colors(images: Tensor, random: RandomParameters) -> Tensor:
    """Reduce an image to a few bright, flat colors with dark lines between them. Color a line drawing."""
    scale, density, smoothing, saturation, jitter, patch_size = random.uniform[:, :6].unbind(1)
    mask, _, _, is_drawing = segment_foreground(images)
    smoothed = blur_images(images, _scale_length(images, smoothing, 1.5, 3.5))
    palette = _fit_palette(subsample_pixels(smoothed))
    gray, color_noise = palette.mean(1, keepdim=True), random.normal[:, : 3 * PALETTE_SIZE].view_as(palette)
    colors = 0.2 + 0.9 * gray + _to_range(saturation, 1, 3)[:, 0] * (palette - gray)
    colors = colors + _to_range(jitter.square(), 0, 0.3)[:, 0] * color_noise
    output = (colors.clamp(0, 1) @ _assign_clusters(smoothed.flatten(2), palette)).view_as(images)

    size, patch_colors = images.shape[3], _get_colors(random, 0.65, 0.25)
    patches = _generate_patches(random.noise[:, :2], size, _to_range(patch_size, 2, 8), 20, patch_colors)
    output = torch.lerp(output, patches, is_drawing.float())
    background = (random.removes_background | is_drawing) * (1 - mask)
    lines = _detect_dark_lines(images, 1 - background * ~is_drawing, scale, density - 0.4)
    return (output + background * (1 - output)) * (1 - lines)


def draw_outlined_regions(images: Tensor, random: RandomParameters) -> Tensor:
    """Draw clip art: smooth color regions inside clean outlines, left white with probability 0.2."""
    scale, density, smoothing, saturation, jitter, width, colored = random.uniform[:, :7].unbind(1)
    size, half, mask = images.shape[3], images.shape[3] // 2, segment_foreground(images).mask
    smoothed = blur_images(images, _scale_length(images, smoothing, 1.2, 3.5), half)
    palette = _fit_palette(subsample_pixels(smoothed))
    background = random.removes_background * (1 - blur_images(mask, size / 60, half))
    assignments = _assign_clusters(smoothed.flatten(2), palette).unflatten(2, (half, half))
    regions = torch.cat([assignments * (1 - background), background], 1)
    regions = blur_images(regions, _scale_length(images, smoothing, 0.85, 1.6), size)

    gray, tint = palette.mean(1, keepdim=True), _get_colors(random, 0.5, 0.25)[..., :1]
    colors = 0.3 + 0.75 * gray + _to_range(saturation, 1, 2.5)[:, 0] * (palette - gray)
    colors = colors + _to_range(jitter, 0, 1.2)[:, 0] * (tint - tint.mean(1, keepdim=True))
    colors = colors + 0.06 * random.normal[:, : 3 * PALETTE_SIZE].view_as(palette)
    colors = functional.pad(colors.clamp(0, 1), (0, 1), value=1.0)
    output = (colors @ (30 * regions).softmax(1).flatten(2)).view_as(images)

    # The margin between the two largest region scores, over its slope, is the distance to the border.
    top_score = regions.amax(1, keepdim=True)
    margin = top_score - (regions * (regions < top_score)).amax(1, keepdim=True)
    distance = margin / (2 * _compute_max_gradient(regions) + 1e-3)
    borders = (_scale_length(images, width, 0.2, 1.6) + 0.5 - distance).clamp(0, 1)
    contrast = blur_images(_compute_max_gradient(output), 1.5)
    borders = borders * _select_strongest(contrast, _to_range(density, 0.2, 0.45))
    mask = 1 - regions[:, PALETTE_SIZE:]
    details = _detect_dark_lines(images, mask, scale, torch.full_like(density, -0.5)) * (mask > 0.7)
    output = output.maximum((_to_range(colored, 0, 1) < 0.2).float())
    return output * (1 - 0.92 * borders) * (1 - 0.92 * details)


def fill_foreground(images: Tensor, random: RandomParameters) -> Tensor:
    """Texture and shade the foreground, on a cluttered background. A drawing's lines may fade."""
    opacity, texture_size, clutter, roughness, hardness, depth, grain_size = random.uniform[:, :7].unbind(1)
    mask, contrast, _, is_drawing = segment_foreground(images)
    size, noise, colors = images.shape[3], random.noise, _get_colors(random, 0.5, 0.1)
    sigma, sharpness = _to_range(texture_size.square(), 0.5, 4), _to_range(hardness.square(), 0.5, 6)
    texture = _generate_patches(noise[:, :2], size, sigma, sharpness, colors[..., :2])
    # If foreground and background had similar mean colors, only the lines would show the object.
    offset = 0.2 * torch.where(colors[..., :2].mean((1, 2)) < 0.5, 1, -1)[:, None, None]
    backdrop = _generate_patches(noise[:, 2:5], size, _to_range(clutter, 0.8, 4), 3, colors[..., 2:] + offset)

    bevel = _to_range(depth, 0.5, 1.3)
    height_map = blur_images(mask * (1 - contrast * is_drawing), bevel * size / NOISE_SIZE, NOISE_SIZE)
    grad_y, grad_x = compute_gradients(height_map)
    shading = blur_images(bevel * (grad_y + random.normal[:, 30, None, None, None] * grad_x / 2), 0.6, size)
    lines = 1 - _to_range(opacity, 0.1, 1) * contrast
    surface = torch.lerp(images * (0.5 + texture), texture * lines, is_drawing.float()) * (1 + shading)
    # The background of a line drawing has no content, so it is always replaced.
    alpha = 1 - (random.removes_background | is_drawing) * (1 - mask)

    tile = noise[:, 4:].reshape(-1, 1, 2 * NOISE_SIZE, 2 * NOISE_SIZE)
    tile = smooth_noise(tile, 2 * NOISE_SIZE, _to_range(grain_size, 0.4, 1.3))
    repeats = -(-size // tile.shape[3])
    grain = 1 + _to_range(roughness, 0, 0.2) * tile.repeat(1, 1, repeats, repeats)[..., :size, :size]
    return torch.lerp(backdrop, surface, alpha) * grain


def apply_random_convolution(images: Tensor, random: RandomParameters) -> Tensor:
    """Apply one random 3x3 convolution one to three times, which changes color and texture but not shape."""
    size, kernel = images.shape[3], random.normal[:, :81].view(-1, 3, 27)
    bias = 0.5 * random.normal[:, 81:84, None]
    output = hidden = images
    for depth in range(3):
        padded = functional.pad(hidden, (1, 1, 1, 1), mode="replicate")
        taps = [padded[..., y : y + size, x : x + size] for y in range(3) for x in range(3)]
        convolved = (kernel @ torch.cat(taps, dim=1).flatten(2)).view_as(images)
        std, mean = torch.std_mean(subsample_pixels(convolved), dim=2, keepdim=True)
        gain = 0.8 / (std + 0.05)
        hidden = torch.addcmul((bias - mean * gain)[..., None], convolved, gain[..., None]).tanh()
        output = torch.lerp(output, hidden, (_to_range(random.uniform[:, 0], 0, 3) >= depth).float())
    # Three independent random channels would always be oversaturated.
    return (torch.lerp(output[:, :1], output, _to_range(random.uniform[:, 1], 0, 1)) + 1) / 2


STYLIZATIONS: dict[str, Callable[[Tensor, RandomParameters], Tensor]] = {
    "strokes": draw_strokes,
    "outlines": draw_outlines,
    "flat": quantize_colors,
    "inked": draw_outlined_regions,
    "filled": fill_foreground,
    "convolved": apply_random_convolution,
    "inverted": lambda images, _: 1 - images,
}
"""By the name of the option that weights each. This order is that of their rows in a batch."""


def deform_images(images: Tensor, random: RandomParameters, fraction: float) -> Tensor:
    """Apply an elastic deformation that displaces pixels by about `fraction` of the image size."""
    size = images.shape[3]
    displacement = smooth_noise(random.noise[:, 6:], size, _to_range(random.uniform[:, 8], 3, 6))
    centers = (2 * torch.arange(size, device=images.device) + 1) / size - 1
    grid = torch.stack(torch.meshgrid(centers, centers, indexing="xy"))
    grid = torch.addcmul(grid, displacement, _to_range(random.uniform[:, 9], 0, 4 * fraction))
    return functional.grid_sample(images, grid.movedim(1, 3), padding_mode="border", align_corners=False)


def restore_colors(original: Tensor, restyled: Tensor) -> Tensor:
    """Combine the colors and local brightness of `original` with the fine detail of `restyled`."""
    difference = (restyled - original).mean(1, keepdim=True)
    return original + difference - filters.compute_local_mean(difference, 1 / 48)


def _to_range(uniform: Tensor, low: float, high: float) -> Tensor:
    """Map `uniform` (N,) from [0, 1] to [low, high], with shape (N, 1, 1, 1)."""
    return (low + (high - low) * uniform)[:, None, None, None]


def _scale_length(images: Tensor, uniform: Tensor, low: float, high: float) -> Tensor:
    """Return a length in [low, high] pixels at 224 px, scaled sublinearly to the size of `images`."""
    return _to_range(uniform, low, high) * (images.shape[3] / 224) ** 0.75


def _compute_edge_weights(images: Tensor, random: RandomParameters) -> Tensor:
    """Attenuate the edges of a removed background. A strong edge remains, in case the mask is wrong."""
    return 1 - 0.8 * random.removes_background * (1 - segment_foreground(images).mask)


def _select_strongest(strength: Tensor, fraction: Tensor) -> Tensor:
    """Return a soft mask of about `fraction` of the pixels, those with the highest `strength`."""
    min_threshold = 0.1 * strength.amax((2, 3), keepdim=True) + MIN_EDGE_STRENGTH
    threshold = filters.compute_upper_quantile(strength, fraction).maximum(min_threshold)
    return (strength * (2.5 / threshold) - 2).clamp(0, 1)


def _detect_dark_lines(images: Tensor, weights: Tensor, scale: Tensor, density: Tensor) -> Tensor:
    """Return a soft mask (N, 1, S, S) from a difference of Gaussians, weighted per pixel by `weights`."""
    sigma = _scale_length(images, scale, 1, 2)
    gray = blur_images(images.mean(1, keepdim=True), sigma)
    darkness = _normalize_local_contrast(blur_images(gray, 1.3 * sigma) - gray)
    lines = _select_strongest(darkness * weights, _to_range(density, 0.06, 0.14))
    # Remove isolated pixels, whose neighborhood is too sparse for a line.
    return lines * (25 * filters.compute_local_mean(lines, 1 / 48) - 2).clamp(0, 1)


def _normalize_local_contrast(strength: Tensor) -> Tensor:
    """Attenuate edges in dense texture, such as leaves or fur, relative to isolated weak edges."""
    local_mean = filters.compute_local_mean(strength.abs(), 1 / 28)
    return strength / (local_mean / (local_mean.mean((2, 3), keepdim=True) + 1e-6) + 1)


def _compute_max_gradient(images: Tensor) -> Tensor:
    grad_y, grad_x = compute_gradients(images)
    return torch.addcmul(grad_y.square(), grad_x, grad_x).amax(1, keepdim=True).sqrt()


def _compute_directional_derivative(images: Tensor, direction_y: Tensor, direction_x: Tensor) -> Tensor:
    grad_y, grad_x = compute_gradients(images)
    return torch.addcmul(grad_y * direction_y, grad_x, direction_x)


def _fit_palette(pixels: Tensor) -> Tensor:
    """Cluster `pixels` (N, 3, P) into (N, 3, PALETTE_SIZE) by k-means, starting at brightness quantiles."""
    order = pixels.sum(1, keepdim=True).argsort(dim=2, stable=True)
    step = pixels.shape[2] // PALETTE_SIZE
    palette = pixels.take_along_dim(order[..., step // 2 :: step][..., :PALETTE_SIZE], dim=2)
    for _ in range(3):
        assignments = _assign_clusters(pixels, palette)
        palette = (pixels @ assignments.mT + palette) / (assignments.sum(2)[:, None] + 1)
    return palette


def _assign_clusters(pixels: Tensor, palette: Tensor) -> Tensor:
    """Return nearly one-hot assignments (N, PALETTE_SIZE, P) of each pixel to its nearest color."""
    logits = torch.baddbmm(palette.square().sum(1)[..., None], palette.mT, pixels, beta=-400, alpha=800)
    return (logits - logits.amax(1, keepdim=True)).clamp(min=-25).softmax(1)


def _get_colors(random: RandomParameters, brightness: float, saturation: float) -> Tensor:
    """Return five random colors (N, 3, 5) for each image."""
    normal = random.normal[:, 40:60].view(-1, 4, 5)
    return (brightness + 0.18 * normal[:, :1] + saturation * normal[:, 1:]).clamp(0.05, 1)


def _generate_patches(
    noise: Tensor, size: int, sigma: Tensor, sharpness: Tensor | float, colors: Tensor
) -> Tensor:
    """Return images (N, 3, size, size) of random patches, in one of `colors` per channel of `noise`."""
    # Noise at a finer scale makes the borders irregular, like natural ones.
    coarse = smooth_noise(noise, NOISE_SIZE, sigma) + 0.25 * noise.mT / sigma.clamp(min=1)
    weights = blur_images(1.3 * sharpness * coarse, 0.5, size).clamp(-12, 12).softmax(1).flatten(2)
    return (colors[..., : noise.shape[1]] @ weights).unflatten(2, (size, size))
