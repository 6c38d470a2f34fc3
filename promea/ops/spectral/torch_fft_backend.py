"""The backend that uses `torch.fft`, with exchangeable kernels between the forward and the inverse FFT."""

import torch
from torch import Tensor

from promea.ops.spectral import reference
from promea.ops.spectral.interface import (
    AlignContext,
    Alignment,
    AlignOptions,
    AlignResult,
    Gradients,
    NeedsInputGrad,
    RecombineOperands,
    RecombineResult,
    SpectralBackend,
)
from promea.ops.spectral.reference import Aligned, compute_inverse_norm, make_hermitian_

# For `align`: bank_coefficients (B, K) and magnitude_coefficients (B,). The cosines add
# (bank_coefficients @ bank - magnitude_coefficients |X|) radius^2 to the gradient of |X|.
type CosineGrads = tuple[Tensor, Tensor] | None


class FrequencyKernels:
    """The arithmetic between the FFTs, in torch for any device. Fused kernels override every method.

    Shapes are those of `interface.py`. `spectrum` (X) and `grad` (G) are the `rfft2(norm="ortho")` of `x` and
    of the output's gradient, as contiguous float32 (B, C, H, V, 2). `width` is W, and A the target amplitude.

    cuFFT's inverse is defined only for Hermitian input, so a kernel that may run on a GPU must apply
    `make_hermitian_` to a spectrum that it writes.
    """

    def recombine(self, spectrum: Tensor, operands: RecombineOperands, width: int, out: Tensor) -> None:
        """Write the recombined spectrum to `out`, which may alias `spectrum`."""
        amplitude, weights, eps = operands
        scale = _mix_amplitudes(amplitude, weights) * torch.rsqrt(_dot_complex(spectrum, spectrum) + eps**2)
        torch.mul(spectrum, scale[..., None], out=out)
        make_hermitian_(torch.view_as_complex(out), width)

    def compute_weights(self, spectrum: Tensor, bank: Tensor, options: AlignOptions, width: int) -> Alignment:
        power, radius = _dot_complex(spectrum, spectrum), _get_radius(spectrum, width)
        images, styles = (power.sqrt() * radius).flatten(1), (bank * radius).flatten(1)
        min_energy = reference.FLAT_ENERGY_FRACTION * power.sum((1, 2, 3))
        image_scale = compute_inverse_norm(images.square().sum(1), min_energy)
        bank_scale = compute_inverse_norm(styles.square().sum(1))
        cosines = matmul_float32(images, styles.T) * image_scale[:, None] * bank_scale
        weights = reference.compute_mixing_weights(cosines, options.temperature, options.softmax)
        return Alignment(weights, cosines.mean(1), cosines, image_scale, bank_scale)

    def compute_amplitude_grad(
        self, spectrum: Tensor, grad: Tensor, eps: float, width: int, with_magnitudes: bool
    ) -> Tensor:
        """Return each image's gradient of A, (B, C, H, V). `with_magnitudes` appends |X| radius^2."""
        power, multiplicity = _dot_complex(spectrum, spectrum), _get_multiplicity(spectrum, width)
        image_grads = _dot_complex(spectrum, grad) * torch.rsqrt(power + eps**2) * multiplicity
        if not with_magnitudes:
            return image_grads
        return torch.cat([image_grads, power.sqrt() * _get_radius(spectrum, width).square()])

    def compute_spectrum_grad(
        self, spectrum: Tensor, grad: Tensor, operands: RecombineOperands, width: int, cos_grads: CosineGrads
    ) -> None:
        """Overwrite `grad` with the spectrum whose `irfft2` is the gradient of `x`."""
        power = _dot_complex(spectrum, spectrum)
        inverse_norm = torch.rsqrt(power + operands.eps**2)
        scale = _mix_amplitudes(operands.amplitude, operands.weights) * inverse_norm
        radial = -scale * inverse_norm.square() * _dot_complex(spectrum, grad)
        if cos_grads is not None:
            bank_coefficients, magnitude_coefficients = cos_grads
            term = _mix_amplitudes(operands.amplitude, bank_coefficients) * compute_inverse_norm(power)
            term -= magnitude_coefficients.view(-1, 1, 1, 1)
            radial += term * _get_radius(spectrum, width).square() / _get_multiplicity(spectrum, width)
        grad.mul_(scale[..., None]).addcmul_(spectrum, radial[..., None])
        make_hermitian_(torch.view_as_complex(grad), width)


class TorchFftBackend(SpectralBackend):
    def __init__(self, kernels: FrequencyKernels) -> None:
        self.kernels = kernels

    def supports_input(self, x: Tensor, style_count: int) -> bool:
        return True

    def recombine(self, x: Tensor, operands: RecombineOperands, save: bool) -> RecombineResult:
        return self._recombine_spectrum(x, _compute_rfft(x), operands, save)

    def recombine_backward(
        self, grad: Tensor, spectrum: Tensor, operands: RecombineOperands, needs_grad: NeedsInputGrad
    ) -> Gradients:
        amplitude, weights, eps = operands
        width, grad_spectrum = grad.shape[3], _compute_rfft(grad)
        grad_x = grad_amplitude = grad_weights = None
        if needs_grad.amplitude or needs_grad.weights:
            image_grads = self.kernels.compute_amplitude_grad(spectrum, grad_spectrum, eps, width, False)
            if weights is None:
                grad_amplitude = image_grads.sum_to_size(amplitude.shape)
            elif needs_grad.amplitude:
                grad_amplitude = matmul_float32(weights.T, image_grads.flatten(1)).view_as(amplitude)
            if needs_grad.weights:
                grad_weights = matmul_float32(image_grads.flatten(1), amplitude.flatten(1).T)
        if needs_grad.x:
            self.kernels.compute_spectrum_grad(spectrum, grad_spectrum, operands, width, None)
            grad_x = _compute_irfft(grad_spectrum, grad)
        return Gradients(grad_x, grad_amplitude, grad_weights)

    def align(self, x: Tensor, bank: Tensor, options: AlignOptions, save: bool) -> AlignResult:
        spectrum = _compute_rfft(x)
        alignment = self.kernels.compute_weights(spectrum, bank, options, x.shape[3])
        operands = RecombineOperands(bank, alignment.weights, options.eps)
        output, saved_spectrum = self._recombine_spectrum(x, spectrum, operands, save)
        if options.threshold is not None:
            self.apply_gate(x, alignment.similarity, options.threshold, output)
        return output, saved_spectrum, alignment

    def apply_gate(self, x: Tensor, similarity: Tensor, threshold: float, out: Tensor) -> None:
        torch.where((similarity >= threshold).view(-1, 1, 1, 1), x, out, out=out)

    def align_backward(self, grads: Aligned, context: AlignContext, needs_grad: NeedsInputGrad) -> Gradients:
        spectrum, bank, (weights, similarity, cosines, image_scale, bank_scale), options = context
        grad, width, style_count = grads.output, grads.output.shape[3], len(bank)
        gate_mask = None if options.threshold is None else (similarity >= options.threshold).view(-1, 1, 1, 1)
        grad_spectrum = _compute_rfft(grad if gate_mask is None else grad.masked_fill(gate_mask, 0))
        rows = self.kernels.compute_amplitude_grad(
            spectrum, grad_spectrum, options.eps, width, needs_grad.amplitude
        ).flatten(1)

        grad_weights = grads.weights + matmul_float32(rows[: len(grad)], bank.flatten(1).T)
        if options.softmax:
            centered = grad_weights - (grad_weights * weights).sum(1, keepdim=True)
            grad_cosines = weights * centered / options.temperature
        else:
            grad_cosines = grad_weights / style_count
        grad_cosines += grads.similarity[:, None] / style_count
        bank_coefficients, products = grad_cosines * image_scale[:, None] * bank_scale, grad_cosines * cosines

        grad_x = grad_bank = None
        if needs_grad.amplitude:
            grad_bank = matmul_float32(torch.cat([weights, bank_coefficients]).T, rows).view_as(bank)
            norm_coefficients = (products.sum(0) * bank_scale.square()).view(-1, 1, 1, 1)
            grad_bank.addcmul_(bank, norm_coefficients * _get_radius(spectrum, width).square(), value=-1)
        if needs_grad.x:
            operands = RecombineOperands(bank, weights, options.eps)
            cos_grads = bank_coefficients, products.sum(1) * image_scale.square()
            self.kernels.compute_spectrum_grad(spectrum, grad_spectrum, operands, width, cos_grads)
            grad_x = _compute_irfft(grad_spectrum, grad)
            if gate_mask is not None:
                grad_x += grad.masked_fill(~gate_mask, 0)
        return Gradients(grad_x, grad_bank)

    def _recombine_spectrum(
        self, x: Tensor, spectrum: Tensor, operands: RecombineOperands, save: bool
    ) -> RecombineResult:
        recombined = torch.empty_like(spectrum) if save else spectrum
        self.kernels.recombine(spectrum, operands, x.shape[3], recombined)
        return _compute_irfft(recombined, x), spectrum if save else None


def _compute_rfft(x: Tensor) -> Tensor:
    axes = (3,) if x.shape[2] == 1 else (2, 3)
    return torch.view_as_real(torch.fft.rfftn(x.float(), dim=axes, norm="ortho")).contiguous()


def _compute_irfft(spectrum: Tensor, x: Tensor) -> Tensor:
    """Return the inverse FFT of `spectrum` with the shape and dtype of `x`."""
    size = x.shape[3:] if x.shape[2] == 1 else x.shape[2:]
    return torch.fft.irfftn(torch.view_as_complex(spectrum), s=size, norm="ortho").to(x.dtype).contiguous()


def matmul_float32(left: Tensor, right: Tensor) -> Tensor:
    # Autocast does not apply to calls with `out`.
    return torch.mm(left, right, out=left.new_empty(len(left), right.shape[1]))


def _mix_amplitudes(amplitude: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return amplitude
    return matmul_float32(weights, amplitude.flatten(1)).view(-1, *amplitude.shape[1:])


def _dot_complex(left: Tensor, right: Tensor) -> Tensor:
    return torch.addcmul(left[..., 0] * right[..., 0], left[..., 1], right[..., 1])


def _get_radius(spectrum: Tensor, width: int) -> Tensor:
    return reference.compute_frequency_radius((spectrum.shape[2], width), device=spectrum.device)


def _get_multiplicity(spectrum: Tensor, width: int) -> Tensor:
    """Return the number of full-spectrum columns that each half-spectrum column represents."""
    return 1 + (2 * torch.arange(spectrum.shape[3], device=spectrum.device) % width != 0)
