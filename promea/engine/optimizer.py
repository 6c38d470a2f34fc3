"""The optimizer of one parameter group."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from promea.config.recipes import Recipe
from promea.errors import require
from promea.methods.base import Group


class GroupOptimizer:
    """Fused SGD or AdamW. Learning rates are tensors, because a CUDA graph would freeze a float.

    A group with its own learning rate always uses SGD, for which its method chose that rate.
    `rate_scales` multiplies AdamW's rate by parameter.
    """

    optimizer: torch.optim.Optimizer
    state_tensors: list[Tensor]
    """Allocated at once, so that the first step has the same graph and a checkpoint loads in place."""

    def __init__(
        self, group: Group, recipe: Recipe, default_rate: float, rate_scales: Mapping[nn.Parameter, float]
    ) -> None:
        self.parameters = [parameter for parameter in group.parameters if parameter.requires_grad]
        message = f"freeze={recipe.freeze} leaves one of this method's parameter groups empty: lower it"
        require(bool(self.parameters), message)
        self.peak_learning_rate = default_rate if group.learning_rate is None else group.learning_rate
        weight_decay = recipe.weight_decay if group.weight_decay is None else group.weight_decay
        if recipe.optimizer == "adamw" and group.learning_rate is None:
            self._create_adamw(weight_decay, rate_scales)
        else:
            self._create_sgd(weight_decay, group.momentum, recipe.nesterov)

    def set_rate_factor(self, factor: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"].fill_(factor * self.peak_learning_rate * group.get("rate_scale", 1))

    def _create_sgd(self, weight_decay: float, momentum: float, nesterov: bool) -> None:
        self.optimizer = torch.optim.SGD(
            self.parameters,
            lr=self.parameters[0].new_zeros((), dtype=torch.float32),
            momentum=momentum,
            weight_decay=weight_decay,
            nesterov=nesterov and momentum > 0,
            fused=True,
        )
        self.state_tensors = [torch.zeros_like(parameter) for parameter in self.parameters]
        for parameter, buffer in zip(self.parameters, self.state_tensors, strict=True):
            self.optimizer.state[parameter]["momentum_buffer"] = buffer

    def _create_adamw(self, weight_decay: float, rate_scales: Mapping[nn.Parameter, float]) -> None:
        device = self.parameters[0].device
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in self.parameters:  # biases and norms have no weight decay
            key = rate_scales.get(parameter, 1.0), weight_decay * (parameter.ndim > 1)
            groups.setdefault(key, []).append(parameter)
        parameter_groups = [
            {
                "params": items,
                "lr": torch.zeros((), device=device),
                "rate_scale": scale,
                "weight_decay": decay,
            }
            for (scale, decay), items in groups.items()
        ]
        self.optimizer = torch.optim.AdamW(parameter_groups, fused=True, capturable=device.type == "cuda")
        for parameter in self.parameters:
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[parameter] = {"step": torch.zeros((), device=device), **moments}
        self.state_tensors = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
