"""Fetch pretrained files from the Hugging Face cache, and download only those that it lacks."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from promea.errors import PromeaError, get_first_line

# epoll takes milliseconds as a 32-bit integer, and a longer HF_HUB_ETAG_TIMEOUT makes connecting raise.
MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000


def load_with_cache[T](load: Callable[..., T], description: str, option: str) -> T:
    """Call `load(local_files_only=...)`. `option` names the setting that accepts a local path."""
    with suppress(OSError):
        return load(local_files_only=True)
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    try:
        return load(local_files_only=False)
    except Exception as error:
        raise PromeaError(
            f"cannot get {description}: {get_first_line(error)}\n"
            f"Without a network, copy the Hugging Face cache here or pass a local path with {option}."
        ) from error


def download_hub_file(repository: str, filename: str, option: str) -> str:
    from huggingface_hub import hf_hub_download

    return load_with_cache(partial(hf_hub_download, repository, filename), repository, option)


class SkipInitialization(TorchFunctionMode):
    """Skip the random initialization of weights that loading overwrites, which takes seconds for CLIP.

    They are filled with NaN instead, so that a weight that is never loaded is detected.
    """

    # timm's own `trunc_normal_` calls `uniform_` and then the slow `erfinv_`.
    INITIALIZERS = frozenset(
        {"normal_", "uniform_", "kaiming_normal_", "kaiming_uniform_", "trunc_normal_", "erfinv_"}
    )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, torch.nn.Parameter) and getattr(func, "__name__", "") in self.INITIALIZERS:
            target.detach().fill_(torch.nan)
            return target
        return func(*args, **kwargs)
