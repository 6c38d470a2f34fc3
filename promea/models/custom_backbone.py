"""A user-provided module as a backbone. The module is copied and never modified.

The head receives the input of the module's final `nn.Linear`, its features (N, D), or the mean of its map
(N, C, H, W) or tokens (N, T, D). Tuples, dicts and probabilities are rejected. Inputs are channels-last, so
flatten them with `reshape`, not `view`. Frozen parameters stay frozen. Resuming requires the same initial
weights.
"""

import copy
import hashlib
import re
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from promea.config.keywords import Normalization
from promea.errors import PromeaError, get_first_line, require
from promea.models.network import Network
from promea.models.normalization import IMAGENET_NORMALIZATION, create_normalization_matrix

CUSTOM_BACKBONE_NAME = "custom"
"""The value of `ModelConfig.backbone` for a custom module."""


class CustomBackbone(nn.Module):
    """A module together with the normalization matrix of its inputs."""

    encoding: Tensor

    def __init__(self, module: nn.Module, normalization: Normalization | None = None) -> None:
        super().__init__()
        require(isinstance(module, nn.Module), f"backbone must be an nn.Module, not {type(module).__name__}")
        for key, value in module.state_dict().items():
            require(isinstance(value, Tensor), f"the backbone's state {key!r} must be a tensor to be saved")
            is_initialized = not (nn.parameter.is_lazy(value) or value.is_meta)
            require(is_initialized, f"backbone's {key!r} is uninitialized: load it or call the module once")
        if normalization is None:
            config, (mean, std) = getattr(module, "pretrained_cfg", {}), IMAGENET_NORMALIZATION
            normalization = config.get("mean", mean), config.get("std", std)  # timm's models specify theirs
        self.module = module
        self.register_buffer("encoding", create_normalization_matrix(normalization))


class GlobalAveragePool(nn.Module):
    """Pools a feature map (N, C, H, W), or tokens (N, T, C)."""

    def __init__(self, ndim: int) -> None:
        super().__init__()
        self.axes = (2, 3) if ndim == 4 else (1,)

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(self.axes)


def create_custom_network(module: nn.Module, num_classes: int, image_size: int) -> Network:
    """Add a new head to a copy of a feature extractor, or of a classifier without its last linear layer."""
    wrapper = module if isinstance(module, CustomBackbone) else CustomBackbone(module)
    try:
        backbone = copy.deepcopy(wrapper.module).to("cpu", torch.float32).eval()
    except Exception as error:
        raise PromeaError(f"cannot copy the backbone: {get_first_line(error)}") from error

    output, last_linear_path = _find_last_linear(backbone, image_size)
    if output.ndim > 2:
        backbone = nn.Sequential(backbone, GlobalAveragePool(output.ndim))
    elif any(values.sum(1).sub(1).abs().max() < 1e-5 for values in (output, output.exp())):
        raise PromeaError("the backbone returns probabilities; expected logits: remove its final softmax")
    elif last_linear_path:
        backbone.set_submodule(last_linear_path, nn.Identity())
    num_features = _probe_backbone(backbone, image_size).shape[1]
    # Some classifiers have auxiliary outputs in training mode. A copy keeps BatchNorm's statistics intact.
    _probe_backbone(copy.deepcopy(backbone).train(), image_size)
    return Network(backbone.train(), num_features, num_classes, wrapper.encoding.cpu().clone())


def compute_backbone_fingerprint(module: nn.Module) -> str:
    """Hash the module's layers, weights, frozen parameters and normalization. The device has no effect."""
    wrapper = module if isinstance(module, CustomBackbone) else CustomBackbone(module)
    # run.json stores this hash, so it covers a fixed name instead of the wrapper's class name.
    layers = "OwnBackbone" + repr(wrapper).removeprefix(type(wrapper).__name__)
    layers = re.sub(r"0x[0-9a-f]+", "", layers)  # a function's repr contains its address
    frozen_names = [name for name, parameter in wrapper.named_parameters() if not parameter.requires_grad]
    digest = hashlib.sha256(repr((layers, frozen_names)).encode())
    for name, tensor in wrapper.state_dict().items():
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return "sha256:" + digest.hexdigest()


def _find_last_linear(backbone: nn.Module, image_size: int) -> tuple[Tensor, str | None]:
    """Return the backbone's output, and the path of the linear layer whose output equals it, if any."""
    paths = {layer: path for path, layer in backbone.named_modules() if isinstance(layer, nn.Linear)}
    calls: list[tuple[str, Tensor]] = []
    with ExitStack() as hooks:
        for linear in paths:  # the output is cloned, because the next activation may be in-place
            hook = linear.register_forward_hook(lambda layer, _, y: calls.append((paths[layer], y.clone())))
            hooks.enter_context(hook)
        output = _probe_backbone(backbone, image_size)
    return output, next((path for path, y in reversed(calls) if torch.equal(y, output)), None)


@torch.no_grad()
def _probe_backbone(backbone: nn.Module, image_size: int) -> Tensor:
    """Return the validated output for random images in the channels-last layout, which training uses."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        images = torch.randn(2, image_size, image_size, 3).permute(0, 3, 1, 2)
        try:
            output = backbone(images)
        except Exception as error:
            advice = " Inputs have the channels-last layout." if "view size" in str(error) else ""
            reason = get_first_line(error) + advice
            raise PromeaError(f"the backbone fails on a batch of {image_size} px images: {reason}") from error
    if not isinstance(output, Tensor) or output.ndim not in (2, 3, 4) or len(output) != len(images):
        actual = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise PromeaError(
            f"the backbone must return one tensor, (N, D), (N, T, D) or (N, C, H, W), but returns {actual}"
            f"{' in training mode' if backbone.training else ''}: wrap it in a module that selects one"
        )
    return output
