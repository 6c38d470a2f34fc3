"""Registration of operators in `torch.ops.promea`.

`torch.library.custom_op` is not used, because its first call imports the compiler, which takes a second.
"""

from collections.abc import Callable
from typing import Any

import torch

LIBRARY = torch.library.Library("promea", "DEF")


def define_operator(name: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `kernel` as `torch.ops.promea.<name>`, with the schema of its annotations, and return it."""
    schema = torch.library.infer_schema(kernel, mutates_args=(), op_name=name)
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"promea::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.promea, name).default
