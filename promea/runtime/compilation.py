"""torch.compile as this project uses it: whole graphs, fixed shapes, and only where it repays its cost."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from promea.config.settings import RuntimeConfig
from promea.errors import get_first_line
from promea.utils.progress import log

T = TypeVar("T")

# Pixels through the backbone above which a GPU compiles by default. A CPU never does: its time goes to
# the library's convolutions either way, and the compiled step measures no faster.
MIN_AUTO_COMPILE_PIXELS = 250_000 * 224**2


def should_compile(runtime: RuntimeConfig, device: torch.device, pixels: float) -> bool:
    if runtime.compile == "auto":
        return device.type == "cuda" and pixels >= MIN_AUTO_COMPILE_PIXELS
    return runtime.compile == "on"


class Compiler:
    """Compiles the functions of one job. Where that cannot work, they run eagerly after one notice."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled

    def __call__(self, function: Callable[..., T]) -> Callable[..., T]:
        if not self.enabled:
            return function
        from torch._dynamo import config
        from torch._dynamo.exc import ShortenTraceback
        from torch._functorch import config as autograd_config

        compiled = torch.compile(function, fullgraph=True, dynamic=False)

        def run(*arguments: Any) -> T:
            if self.enabled:
                try:
                    with (
                        # Every phase of every run in a process specializes the same few functions.
                        config.patch(recompile_limit=config.accumulated_recompile_limit),
                        # Otherwise the backward graph compiles, and can fail, outside this fallback.
                        autograd_config.patch(force_non_lazy_backward_lowering=True),
                    ):
                        return compiled(*arguments)
                except ShortenTraceback as error:  # A backend failure. A graph break is a bug, and raises.
                    log.warning(
                        "Running eagerly, because torch.compile does not work here: %s", get_first_line(error)
                    )
                    self.enabled = False
            return function(*arguments)

        return run
