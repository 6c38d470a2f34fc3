"""ProMEA as typical research code ("plain" in the results), and with PyTorch's optimizations ("tuned")."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.datasets import ImageFolder

from bench.baselines import eager
from bench.baselines.upper_bound import autocast, compile_model

NOISE_SCALE = 0.8


class Prompts(nn.Module):
    """Every prompt goes through open_clip's text encoder at 77 tokens, as in CoOp."""

    def __init__(
        self, styles: Sequence[str], classes: Sequence[str], directions: Tensor, weights: str
    ) -> None:
        import open_clip

        super().__init__()
        self.clip = open_clip.create_model("ViT-B-32-quickgelu", pretrained=weights).requires_grad_(False)
        del self.clip.visual
        domains = [*styles, "photo"]
        endings = [*domains, *(f"{style} {name}" for name in classes for style in styles)]
        tokens = open_clip.get_tokenizer("ViT-B-32")([f"an image styled as a {ending}" for ending in endings])
        self.style_count = len(styles)
        self.embedded = nn.Buffer(self.clip.token_embedding(tokens))
        self.end_indices = nn.Buffer(tokens.argmax(1))
        self.domain_indices = nn.Buffer(
            torch.tensor([*range(len(domains)), *list(range(self.style_count)) * len(classes)])
        )
        self.directions = nn.Buffer(directions)
        self.shared = nn.Parameter(self.embedded[0, 1:4].clone())
        self.specific = nn.Parameter(self.embedded[: len(domains), 4:6].clone())
        self.source = nn.Buffer(self.encode_prompts()[self.style_count].detach())

    def encode_prompts(self) -> Tensor:
        """Return the embeddings of the K styles, the source, and then each class in each style."""
        shared = self.shared.expand(len(self.end_indices), -1, -1)
        x = torch.cat(
            [self.embedded[:, :1], shared, self.specific[self.domain_indices], self.embedded[:, 6:]], dim=1
        )
        x = self.clip.transformer(x + self.clip.positional_embedding, attn_mask=self.clip.attn_mask)
        x = self.clip.ln_final(x)[torch.arange(len(x), device=x.device), self.end_indices]
        return (x @ self.clip.text_projection).float()

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        styles, _, by_class = self.encode_prompts().tensor_split([self.style_count, self.style_count + 1])
        log_styles, log_source = (styles / 2).log_softmax(1), (self.source / 2).log_softmax(0)
        diversity = -(log_styles.exp() * (log_styles - log_source)).sum(1).mean()
        return (
            self.project_embeddings(styles),
            self.project_embeddings(by_class.unflatten(0, (-1, self.style_count))),
            diversity,
        )

    def project_embeddings(self, embeddings: Tensor) -> Tensor:
        unit = functional.normalize(embeddings, dim=-1)
        coordinates = (unit - unit.mean(-2, keepdim=True)) @ self.directions.T
        return 2.5 * functional.normalize(coordinates.float(), dim=-1)


class Promea(nn.Module):
    """The loss after warm-up. `tuned` switches to rfft2 and channels last."""

    def __init__(self, network: nn.Module, prompts: nn.Module, size: int, tuned: bool) -> None:
        super().__init__()
        self.network, self.prompts, self.size, self.tuned = network, prompts, size, tuned
        self.half_width = size // 2 + 1
        columns = torch.fft.rfftfreq(size) if tuned else torch.fft.fftfreq(size)
        self.radius = nn.Buffer(torch.hypot(torch.fft.fftfreq(size)[:, None], columns))
        mirrored = tuned & (columns > 0) & (columns < 0.5)
        self.energy_weight = nn.Buffer((self.radius > 0) * (1.0 + mirrored))
        log_radius = self.radius.clamp_min(1 / size).log()
        scaled = (log_radius - log_radius.min()) / (log_radius.max() - log_radius.min())
        self.basis = nn.Buffer(0.6 * torch.cos(math.pi * torch.arange(1, 5)[:, None, None] * scaled))
        self.log_neutral = nn.Buffer(-torch.tensor([1.2, 1.4, 1.4])[:, None, None] * log_radius)
        self.moments = nn.Buffer(size * torch.tensor([[0.38, 0.06, 0.08], [0.85, 0.05, 0.08]]))
        self.axes = nn.Buffer(functional.normalize(torch.tensor([[1.0, 1, 1], [1, -1, 0], [1, 1, -2]])))
        self.normalization = nn.Buffer(torch.tensor([eager.MEAN, eager.STD])[..., None, None])

    def forward(self, images: Tensor, labels: Tensor, styles: Tensor, noise: Tensor) -> Tensor:
        """`images` are RGB in [0, 1]. Each has a sampled style, and noise for that style's coordinates."""
        style_vectors, class_vectors, diversity = self.prompts()
        with autocast(images.device, torch.float32):
            transform = torch.fft.rfft2 if self.tuned else torch.fft.fft2
            spectrum = transform(transform_colors(self.axes, images), norm="ortho")
            magnitude, phase = spectrum.abs(), spectrum.angle()
            bank = self.compute_amplitude(style_vectors)
            weights = (self.compute_signature(magnitude) @ self.compute_signature(bank).T / 0.07).softmax(1)
            expanded = self.render_images(
                self.compute_amplitude(class_vectors[labels, styles] + NOISE_SCALE * noise), phase
            )
            mixed = self.render_images(torch.tensordot(weights, bank, dims=1), phase)
        inputs = (torch.cat([images, expanded, mixed]) - self.normalization[0]) / self.normalization[1]
        layout = torch.channels_last if self.tuned else torch.contiguous_format
        logits = self.network(inputs.contiguous(memory_format=layout))
        losses = [functional.cross_entropy(view, labels) for view in logits.chunk(3)]
        return losses[0] + 0.3 * losses[1] + 0.5 * losses[2] + 0.01 * diversity

    def compute_amplitude(self, coordinates: Tensor) -> Tensor:
        color = coordinates[:, :4] + functional.pad(coordinates[:, 4:6], (0, 2))
        log_offset = torch.tensordot(
            torch.stack([coordinates[:, :4], color, color], dim=1), self.basis, dims=1
        )
        shape = (self.log_neutral + log_offset).exp()
        norm = (shape.square() * self.energy_weight).sum((2, 3)).sqrt()
        gain = 0.3 * coordinates[:, 6:7] + functional.pad(
            0.8 * coordinates[:, 7:8] + 0.4 * coordinates[:, 8:10], (1, 0)
        )
        tint = 0.8 * (coordinates[:, 7] + coordinates[:, 11])
        mean = torch.stack([0.3 * coordinates[:, 10], tint, tint], dim=1).exp() * self.moments[1]
        scale = gain.exp() * self.moments[0] / norm
        return torch.where(self.radius > 0, shape * scale[..., None, None], mean[..., None, None])

    def compute_signature(self, amplitude: Tensor) -> Tensor:
        return functional.normalize((amplitude * self.radius)[..., : self.half_width].flatten(1))

    def render_images(self, amplitude: Tensor, phase: Tensor) -> Tensor:
        inverse = torch.fft.irfft2 if self.tuned else torch.fft.ifft2
        images = inverse(torch.polar(amplitude, phase), s=(self.size, self.size), norm="ortho").real
        return transform_colors(self.axes.T, images).clamp(0, 1)


def transform_colors(matrix: Tensor, images: Tensor) -> Tensor:
    # einsum would leave strides that torch 2.11 cannot compile an FFT for.
    return (matrix.expand(len(images), 3, 3) @ images.flatten(2)).view(images.shape)


def create_training_step(
    model: Promea, source: Path, styles: int, batch_size: int, dtype: torch.dtype
) -> Callable[[], Tensor]:
    device, tuned = model.radius.device, model.tuned
    if tuned:
        model.network.to(memory_format=torch.channels_last)
    groups = [{"params": list(model.network.parameters()), "weight_decay": 5e-4}]
    groups.append({"params": [model.prompts.shared, model.prompts.specific], "lr": 1e-4})
    optimizer = torch.optim.SGD(groups, lr=1e-3, momentum=0.9, fused=tuned or None)
    files = ImageFolder(source, eager.create_augmentation(model.size, normalize=False))
    batches = eager.cycle_batches(files, batch_size, device, persistent=tuned)
    compute_loss = compile_model(model, device) if tuned else model

    def run_step() -> Tensor:
        images, labels = next(batches)
        style_indices = torch.randint(styles, (batch_size,), device=device)
        optimizer.zero_grad()
        with autocast(device, dtype):
            loss = compute_loss(images, labels, style_indices, torch.randn(batch_size, 12, device=device))
        loss.backward()
        optimizer.step()
        return loss.detach().clone()

    return run_step
