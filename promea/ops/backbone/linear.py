"""Linear layers, dense convolutions and attention on a CPU, with float32 values and int16 products."""

import torch
from torch import Tensor, nn

from promea.ops.backbone.extension import allocate_channels_last, get_address, get_kernels, to_channels_last
from promea.ops.kernel_validation import CPU

# With fewer input or output features, quantization costs as much as the product saves.
MIN_FEATURES = 64
# Each activation is x * sigmoid(c[0] x + c[1] x^3 + c[2] x^5). GELU's is within 3e-5 of the exact function.
GELU_COEFFICIENTS = {"GELU": (1.595015768, 0.074011292, -0.000703034), "QuickGELU": (1.702, 0.0, 0.0)}


class PackedLinear:
    """Computes `activation(x @ weight.T + bias + residual)` without autograd.

    Args:
        weight: (out_features, in_features). It is quantized once, so later edits have no effect.
        bias: (out_features,).
        kernel_dtype: Selects the instruction set, as in `get_kernels`.
        norm_epsilon: If positive, x first passes through a LayerNorm without weight and bias.
        activation: "ReLU", a key of `GELU_COEFFICIENTS`, or None.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        kernel_dtype: torch.dtype,
        norm_epsilon: float = 0.0,
        activation: str | None = None,
    ) -> None:
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else bias.detach().float().clone()
        self.kernel_dtype, self.norm_epsilon, self.activation = kernel_dtype, norm_epsilon, activation
        kernels, (weight, transposed) = get_kernels(kernel_dtype), _to_dense_matrix(weight)
        self.weight = torch.empty(kernels.get_packed_bytes(*weight.shape), dtype=torch.uint8, device=CPU)
        kernels.pack_matrix(
            weight.data_ptr(), *weight.shape, transposed, self.weight.data_ptr(), torch.get_num_threads()
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise ValueError(f"x must have {self.in_features} features, got {x.shape[-1]}")
        y = torch.empty((*x.shape[:-1], self.out_features), dtype=torch.float32, device=CPU)
        rows, transposed = _to_dense_matrix(x.reshape(-1, self.in_features))
        residual = None if residual is None else residual.float().contiguous()
        return self.launch(rows, transposed, (0,) * 7, residual, y)

    def launch(
        self, x: Tensor, transposed: bool, windows: tuple[int, ...], residual: Tensor | None, y: Tensor
    ) -> Tensor:
        if residual is not None and residual.shape != y.shape:
            raise ValueError(f"residual must have shape {tuple(y.shape)}, got {tuple(residual.shape)}")
        get_kernels(self.kernel_dtype).linear(
            *(x.data_ptr(), y.numel() // self.out_features, self.in_features, transposed, windows),
            *(self.norm_epsilon, self.weight.data_ptr(), self.out_features),
            *(get_address(self.bias), get_address(residual), self.activation == "ReLU"),
            GELU_COEFFICIENTS.get(self.activation or "", (0.0, 0.0, 0.0)),
            *(y.data_ptr(), torch.get_num_threads()),
        )
        return y


class PackedConvolution:
    """Like `PackedLinear`, for a float32 convolution that passes `supports_convolution`."""

    def __init__(self, layer: nn.Conv2d, activation: str | None = None) -> None:
        self.in_channels = layer.in_channels
        self.geometry = layer.kernel_size[0], layer.stride[0], int(layer.padding[0])
        weight = layer.weight.permute(0, 2, 3, 1).flatten(1)
        self.linear = PackedLinear(weight, layer.bias, torch.float32, activation=activation)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if x.ndim != 4 or x.shape[1] != self.in_channels:
            raise ValueError(f"x must have shape (N, {self.in_channels}, H, W), got {tuple(x.shape)}")
        size, stride, padding = self.geometry
        out_size = [(length + 2 * padding - size) // stride + 1 for length in x.shape[2:]]
        y = allocate_channels_last((len(x), self.linear.out_features, *out_size), torch.float32)
        windows = (0,) * 7 if self.geometry == (1, 1, 0) else (*self.geometry, *x.shape[2:], *out_size)
        residual = None if residual is None else to_channels_last(residual, torch.float32)
        return self.linear.launch(to_channels_last(x, torch.float32), False, windows, residual, y)


def supports_convolution(layer: nn.Conv2d) -> bool:
    return (
        (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and all(len(set(pair)) == 1 for pair in (layer.kernel_size, layer.stride, layer.padding))
        and min(layer.out_channels, layer.weight[0].numel()) >= MIN_FEATURES
    )


def compute_attention(
    queries: Tensor, keys_values: Tensor, head_count: int, kernel_dtype: torch.dtype
) -> Tensor:
    """Return (N, Q, D) for `queries` (N, Q, D) and the concatenated keys and values (N, T, 2 D)."""
    queries, keys_values = queries.float().contiguous(), keys_values.float().contiguous()
    (batch_size, query_count, width), token_count = queries.shape, keys_values.shape[1]
    if keys_values.shape != (batch_size, token_count, 2 * width) or width % head_count or not token_count:
        shapes = f"queries {tuple(queries.shape)} and keys_values {tuple(keys_values.shape)}"
        raise ValueError(f"{shapes} do not match, with head_count={head_count}")
    y = torch.empty_like(queries)
    get_kernels(kernel_dtype).attention(
        *(batch_size, token_count, query_count, head_count, width // head_count),
        *(queries.data_ptr(), keys_values.data_ptr(), y.data_ptr(), torch.get_num_threads()),
    )
    return y


def _to_dense_matrix(matrix: Tensor) -> tuple[Tensor, bool]:
    """Return `matrix` in float32 without gaps, and whether it is stored by columns."""
    matrix = matrix.detach().float()
    transposed = not matrix.is_contiguous() and matrix.T.is_contiguous()
    return matrix if transposed else matrix.contiguous(), transposed
