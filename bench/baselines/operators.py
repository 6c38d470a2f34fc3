"""The spectral operators as a competent user would write them on a library FFT.

They use real transforms and no trigonometry, transform once in `align`, and keep the arithmetic between the
transforms real, where `torch.compile` can fuse it. SciPy and ducc0 get torch's threads, torch's threaded
arithmetic between their transforms, and a gradient for each transform.
"""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from promea.ops.spectral.reference import compute_frequency_radius

EPS = 1e-4
TEMPERATURE = 0.07


class TorchFft:
    def __init__(self, size: Sequence[int]) -> None:
        self.size, self.axes = tuple(size), tuple(range(-len(size), 0))

    def forward(self, x: Tensor) -> Tensor:
        return torch.fft.rfftn(x, dim=self.axes, norm="ortho")

    def inverse(self, spectrum: Tensor) -> Tensor:
        return torch.fft.irfftn(spectrum, s=self.size, dim=self.axes, norm="ortho")


class ScipyFft(TorchFft):
    def forward(self, x: Tensor) -> Tensor:
        return _Forward.apply(x, self)

    def inverse(self, spectrum: Tensor) -> Tensor:
        return _Inverse.apply(spectrum, self)

    def forward_array(self, x: np.ndarray) -> np.ndarray:
        import scipy.fft

        return scipy.fft.rfftn(x, axes=self.axes, norm="ortho", workers=torch.get_num_threads())

    def inverse_array(self, spectrum: np.ndarray) -> np.ndarray:
        """May overwrite `spectrum`."""
        import scipy.fft

        workers = torch.get_num_threads()
        return scipy.fft.irfftn(
            spectrum, self.size, self.axes, norm="ortho", overwrite_x=True, workers=workers
        )


class DuccFft(ScipyFft):
    def forward_array(self, x: np.ndarray) -> np.ndarray:
        import ducc0

        return ducc0.fft.r2c(x, axes=self.axes, inorm=1, nthreads=torch.get_num_threads())

    def inverse_array(self, spectrum: np.ndarray) -> np.ndarray:
        import ducc0

        options = {"forward": False, "inorm": 1, "allow_overwriting_input": True}
        return ducc0.fft.c2r(spectrum, self.axes, self.size[-1], nthreads=torch.get_num_threads(), **options)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, library: ScipyFft) -> Tensor:
        ctx.library = library
        return torch.from_numpy(library.forward_array(x.detach().numpy()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        halved = _scale_mirrored_columns(grad.clone(), ctx.library.size[-1], 0.5)
        return torch.from_numpy(ctx.library.inverse_array(halved.numpy())), None


class _Inverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spectrum: Tensor, library: ScipyFft) -> Tensor:
        ctx.library = library
        return torch.from_numpy(library.inverse_array(spectrum.detach().numpy()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        spectrum = torch.from_numpy(ctx.library.forward_array(grad.numpy()))
        return _scale_mirrored_columns(spectrum, ctx.library.size[-1], 2), None


def _scale_mirrored_columns(spectrum: Tensor, width: int, factor: float) -> Tensor:
    """Scale in place the columns that represent two columns of the full spectrum."""
    spectrum[..., 1 : (width + 1) // 2] *= factor
    return spectrum


class Operators:
    def __init__(self, library: TorchFft, device: torch.device) -> None:
        self.library = library
        self.radius = compute_frequency_radius(library.size, device=device)

    def recombine(self, x: Tensor, amplitude: Tensor) -> Tensor:
        return self._replace_amplitude(*self._compute_spectrum(x), amplitude)

    def mix_recombine(self, x: Tensor, bank: Tensor, weights: Tensor) -> Tensor:
        return self._replace_amplitude(*self._compute_spectrum(x), torch.tensordot(weights, bank, dims=1))

    def align(self, x: Tensor, bank: Tensor) -> Tensor:
        spectrum, power = self._compute_spectrum(x)
        images, styles = (power.sqrt() * self.radius).flatten(1), (bank * self.radius).flatten(1)
        cosines = images @ styles.T / (images.norm(dim=1, keepdim=True) * styles.norm(dim=1))
        return self._replace_amplitude(
            spectrum, power, torch.tensordot((cosines / TEMPERATURE).softmax(1), bank, dims=1)
        )

    def _compute_spectrum(self, x: Tensor) -> tuple[Tensor, Tensor]:
        spectrum = self.library.forward(x)
        real, imaginary = torch.view_as_real(spectrum).unbind(-1)
        return spectrum, torch.addcmul(real * real, imaginary, imaginary)

    def _replace_amplitude(self, spectrum: Tensor, power: Tensor, amplitude: Tensor) -> Tensor:
        scale = amplitude * (power + EPS**2).rsqrt()
        # Inductor fuses only real arithmetic; in eager mode, the complex product is faster.
        if torch.compiler.is_compiling():
            return self.library.inverse(
                torch.view_as_complex(torch.view_as_real(spectrum) * scale[..., None])
            )
        return self.library.inverse(spectrum * scale)


def create_baselines(
    operator: str, size: Sequence[int], device: torch.device
) -> dict[str, Callable[..., Tensor]]:
    """Return each available baseline of `operator`, for signals whose last axes are `size`."""

    def bind_operator(library: type[TorchFft]) -> Callable[..., Tensor]:
        return getattr(Operators(library(size), device), operator)

    baselines = {
        "torch.fft": bind_operator(TorchFft),
        "torch.fft compiled": torch.compile(bind_operator(TorchFft), dynamic=False),
    }
    for name, library in [("scipy", ScipyFft), ("ducc0", DuccFft)]:
        if device.type == "cpu" and importlib.util.find_spec(name):
            baselines[name] = bind_operator(library)
    return baselines
