"""Whether the backbone kernels are enabled, supported and correct on this processor."""

import os
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from promea.ops.backbone.convolution import winograd_conv2d
from promea.ops.backbone.extension import INSTRUCTION_SETS, get_kernels
from promea.ops.backbone.linear import PackedLinear, compute_attention
from promea.ops.kernel_validation import (
    KernelUnavailableError,
    ValidatedKernel,
    make_test_inputs,
    require_close,
)


def _load_kernels(dtype: torch.dtype, device: torch.device) -> Any:
    allowed_sets = ("avx512",) if dtype == torch.bfloat16 else ("avx512", "avx2")
    if (
        os.environ.get("PROMEA_BACKEND") == "torch"
        or os.environ.get("PROMEA_ISA", "avx512") not in allowed_sets
    ):
        raise KernelUnavailableError("disabled by PROMEA_BACKEND or PROMEA_ISA")
    kernels = get_kernels(dtype)
    if dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16"):
        raise KernelUnavailableError("oneDNN uses this processor's AMX unit instead")
    return kernels


def _run_self_test(dtype: torch.dtype, kernels: Any, device: torch.device) -> None:
    inputs = make_test_inputs(device, (1, 32, 5, 6), (32, 32, 3, 3), (1, 37, 40), (80, 40))
    x, filters, tokens, weight = (values - 0.5 for values in inputs)
    with torch.autocast("cpu", enabled=False):
        keys, values = (tokens @ weight.T).chunk(2, 2)
        actual = [
            winograd_conv2d(x.to(dtype), filters),
            compute_attention(tokens, PackedLinear(weight, None, dtype)(tokens), 1, dtype),
        ]
        expected = [
            functional.conv2d(x, filters, padding=1),
            functional.scaled_dot_product_attention(tokens, keys, values),
        ]
        require_close(actual, expected, 2e-2)


# By the dtype of their feature maps.
BACKBONE_KERNELS = {
    dtype: ValidatedKernel(f"{name} backbone", partial(_load_kernels, dtype), partial(_run_self_test, dtype))
    for dtype, (name, _) in INSTRUCTION_SETS.items()
}
