"""The interface of a spectral backend. `operators.py` converts arguments to these canonical shapes.

With V = W // 2 + 1, no size zero, and H = 1 for one-dimensional signals:

    x, grad      (B, C, H, W)        float32, float16 or bfloat16, any strides
    output       (B, C, H, W)        the dtype of x, contiguous; so is the gradient of x
    amplitude    (B|1, C|1, H, V)    without weights; with weights it is the bank
    bank         (K, C, H, V)
    weights      (B, K)
    spectrum     (B, C, H, V, 2)     rfft2(x, norm="ortho"), saved for backward in a backend-specific layout

All but the first two rows are float32 and contiguous. A backend modifies no input and never synchronizes
the device, so that it can be captured in a CUDA graph.

To add a backend, list in `backends.py` a callable from a device to a `SpectralBackend`, which raises
`KernelUnavailableError` where it cannot run. To keep torch's FFTs, return `TorchFftBackend(kernels)`.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from promea.ops.spectral.reference import Aligned


class RecombineOperands(NamedTuple):
    """The target amplitude is `amplitude`, or `weights @ amplitude`."""

    amplitude: Tensor
    weights: Tensor | None
    eps: float

    @property
    def style_count(self) -> int:
        return 0 if self.weights is None else self.weights.shape[1]


class AlignOptions(NamedTuple):
    eps: float
    temperature: float
    threshold: float | None
    softmax: bool


class Alignment(NamedTuple):
    """The similarities between the images and the bank."""

    weights: Tensor  # (B, K)
    similarity: Tensor  # (B,)
    cosines: Tensor  # (B, K)
    image_scale: Tensor  # (B,): 1 / norm(|X| radius), or 0 for a constant image
    bank_scale: Tensor  # (K,): 1 / norm(bank radius), or 0 where that norm is 0


class AlignContext(NamedTuple):
    """The values that `align` saves for its backward pass."""

    spectrum: Tensor
    bank: Tensor
    alignment: Alignment
    options: AlignOptions


class NeedsInputGrad(NamedTuple):
    x: bool
    amplitude: bool
    weights: bool = False


class Gradients(NamedTuple):
    x: Tensor | None
    amplitude: Tensor | None
    weights: Tensor | None = None


# The output, the spectrum if `save` is true, and for `align` the alignment.
type RecombineResult = tuple[Tensor, Tensor | None]
type AlignResult = tuple[Tensor, Tensor | None, Alignment]


class SpectralBackend(Protocol):
    description: str = "any size"

    def supports_input(self, x: Tensor, style_count: int) -> bool:
        """Whether the backend supports the shape of `x`. `style_count` is 0 without a bank."""

    def recombine(self, x: Tensor, operands: RecombineOperands, save: bool) -> RecombineResult:
        """Run `recombine`, or `mix_recombine` if `operands` has weights."""

    def recombine_backward(
        self, grad: Tensor, spectrum: Tensor, operands: RecombineOperands, needs_grad: NeedsInputGrad
    ) -> Gradients: ...

    def align(self, x: Tensor, bank: Tensor, options: AlignOptions, save: bool) -> AlignResult: ...

    def align_backward(self, grads: Aligned, context: AlignContext, needs_grad: NeedsInputGrad) -> Gradients:
        """`grads` holds the gradients of the three outputs of `align`."""


def allocate_alignment(batch_size: int, bank: Tensor) -> Alignment:
    empty, style_count = bank.new_empty, bank.shape[0]
    weights, cosines = empty(batch_size, style_count), empty(batch_size, style_count)
    return Alignment(weights, empty(batch_size), cosines, empty(batch_size), empty(style_count))
