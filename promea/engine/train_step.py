"""One training step: augmentation, the method's updates, and their optimizers."""

from collections.abc import Generator, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from promea.data.augmentation import Augmentation
from promea.engine.activation_memory import recompute_activations
from promea.engine.optimizer import GroupOptimizer
from promea.methods.base import Batch, Method
from promea.models.fine_tuning import MAX_GRAD_NORM, compute_rate_scales
from promea.runtime.compilation import Compiler
from promea.runtime.cuda_graphs import Callback, Function, create_graph_wrapper
from promea.runtime.distributed import SINGLE_PROCESS, DistributedContext

# torch's 65,536 overflows at first, and each overflow skips one step of a short run.
INITIAL_LOSS_SCALE = 1024.0


class TrainStep:
    def __init__(
        self,
        method: Method[Any],
        augmentation: Augmentation,
        total_steps: int,
        compiled: bool,
        distributed: DistributedContext = SINGLE_PROCESS,
        recomputed_blocks: Sequence[nn.Module] = (),
    ) -> None:
        task = method.task
        self.method = method.to(task.hardware.device).to(memory_format=torch.channels_last).train()
        self.augmentation = augmentation
        self.total_steps = total_steps
        self.recomputed_blocks = recomputed_blocks
        backbone = method.network.backbone
        has_layer_rates = task.recipe.optimizer == "adamw" and method.backbone_properties.is_pretrained
        rate_scales = compute_rate_scales(method, backbone) if has_layer_rates else {}
        norms = (
            module for module in backbone.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)
        )
        self.frozen_norms = [
            x for x in norms if task.recipe.freeze and x.affine and not x.weight.requires_grad
        ]
        self.optimizers = {
            name: GroupOptimizer(group, task.recipe, method.base_learning_rate, rate_scales)
            for name, group in method.groups().items()
        }
        self.compiler = Compiler(compiled)
        self.distributed = distributed
        # float16 gradients underflow without loss scaling. With fused SGD it never waits for the device.
        self.grad_scaler = torch.amp.GradScaler(
            task.hardware.device.type, INITIAL_LOSS_SCALE, enabled=task.hardware.dtype == torch.float16
        )
        self.graph_wrapper = create_graph_wrapper(task.hardware.device)
        self.step_functions: dict[Hashable, Function] = {}

    def __call__(
        self,
        step: int,
        pixels: Tensor,
        labels: Tensor,
        domains: Tensor,
        indices: np.ndarray,
        precomputed: dict[str, Tensor],
    ) -> Tensor:
        """Perform this step and return the sum of its losses, without waiting for the device."""
        factor = self.method.task.recipe.get_learning_rate_factor(step, self.total_steps)
        for optimizer in self.optimizers.values():
            optimizer.set_rate_factor(factor)
        self.method.before_step(step, self.total_steps)
        for norm in self.frozen_norms:  # a method may have switched the whole network to training mode
            norm.eval()
        phase = self.method.phase(step, self.total_steps)
        extra_inputs = precomputed | self.method.recall(pixels, indices)
        if phase not in self.step_functions:
            self.step_functions[phase] = self.graph_wrapper(
                self._build_step_function(phase, list(extra_inputs))
            )
        return self.step_functions[phase](pixels, labels, domains, *extra_inputs.values())

    def get_state(self) -> dict[str, Tensor]:
        """Return every tensor that a step changes, without copying."""
        momentum = {
            f"momentum.{name}.{index}": buffer
            for name, optimizer in self.optimizers.items()
            for index, buffer in enumerate(optimizer.state_tensors)
        }
        return self.get_method_state("method.") | momentum

    def get_method_state(self, prefix: str = "") -> dict[str, Tensor]:
        """Return the method's `state_dict` without frozen backbone parameters, which a resume rebuilds."""
        frozen = {x for x in self.method.network.backbone.parameters() if not x.requires_grad}
        state = self.method.state_dict(prefix=prefix, keep_vars=True)
        return {key: tensor.detach() for key, tensor in state.items() if tensor not in frozen}

    def _build_step_function(self, phase: Hashable, extra_names: list[str]) -> Function:
        # The closure must not refer to `self`, which owns its CUDA graphs.
        method, augmentation, compiler = self.method, self.augmentation, self.compiler
        distributed, grad_scaler = self.distributed, self.grad_scaler
        hardware, recomputed_blocks = method.task.hardware, self.recomputed_blocks
        global_batch_size = method.task.recipe.get_images_per_step(method.views_per_image())
        backbone_parameters = set(method.network.backbone.parameters())
        updates = []
        for update in method.updates(phase):
            optimizers = [self.optimizers[name] for name in update.groups]
            parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters]
            trains_backbone = not backbone_parameters.isdisjoint(parameters)
            max_norm = update.max_gradient_norm
            if max_norm is None and trains_backbone and method.backbone_properties.needs_clipping:
                max_norm = MAX_GRAD_NORM
            updates.append((compiler(update.loss), optimizers, parameters, max_norm))

        @torch.enable_grad()
        def run_step(
            pixels: Tensor, labels: Tensor, domains: Tensor, *extra_inputs: Tensor
        ) -> Generator[Callback, None, Tensor]:
            warp, color = augmentation.draw(pixels)
            random_inputs = method.draw(len(labels)) | dict(zip(extra_names, extra_inputs, strict=True))
            batch = Batch(pixels, labels, warp, color, random_inputs, domains)
            losses = []
            for compute_loss, optimizers, parameters, max_norm in updates:
                with (
                    hardware.use_training_kernels(compiler.enabled, method),
                    recompute_activations(recomputed_blocks, hardware),
                ):
                    loss = compute_loss(batch)
                grad_scaler.scale(loss).backward(inputs=parameters)
                loss = yield from distributed.all_reduce_gradients(
                    loss.detach(), parameters, len(labels) / global_batch_size
                )
                losses.append(loss)
                if max_norm is not None:
                    for optimizer in optimizers:
                        grad_scaler.unscale_(optimizer.optimizer)
                    torch.nn.utils.clip_grad_norm_(parameters, max_norm)
                for optimizer in optimizers:
                    grad_scaler.step(optimizer.optimizer)
                    optimizer.optimizer.zero_grad()
                grad_scaler.update()
            with torch.no_grad():
                method.after_step()
            return torch.stack(losses).sum()

        return run_step
