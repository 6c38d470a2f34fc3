"""promea-plus for a pretrained vision transformer, whose lower blocks are frozen and cached.

The head starts as a linear probe of the pretrained features. The upper blocks, unless they are frozen too,
then learn to give the same correct logits for two views of each image.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from promea.config.settings import parse_config
from promea.data.augmentation import Augmentation
from promea.data.loading.batch_decoding import copy_to_device
from promea.errors import PromeaError, get_first_line
from promea.methods.base import Batch, Method, Task
from promea.methods.plus.feature_cache import count_frozen_blocks, load_view_outputs
from promea.methods.plus.instrument_views import imitate_instrument
from promea.methods.plus.options import PlusOptions, resolve_effects
from promea.methods.plus.text_head import fit_text_head, load_zero_shot_head, select_name_weights
from promea.methods.promea import PromeaOptions
from promea.models.aligner import Aligner, AlignerConfig
from promea.models.linear_heads import fit_discriminant_head
from promea.models.network import Network
from promea.models.transformer_blocks import run_blocks
from promea.ops.augment import augment, encode
from promea.prompts.amplitude import AmplitudeParameterization
from promea.prompts.clip import Clip
from promea.prompts.preparation import prepare_styles
from promea.runtime.device import disable_autocast
from promea.utils.progress import log

CONSISTENCY_WEIGHT = 0.25
# The styles serve only alignment and previews here, for which a rough Jacobian is enough.
JACOBIAN_IMAGE_COUNT = 16


class CachedPromeaPlus(Method[PlusOptions]):
    options_type = PlusOptions

    def __init__(self, network: Network, task: Task, options: PlusOptions) -> None:
        source, device = task.source, task.hardware.device
        indices = source.sample_balanced_indices(options.cached_images or len(source.labels), fill=True)
        task = replace(task, source=replace(source, split=source.split._replace(train=indices)))
        super().__init__(network.to(device), task, options)
        self.rows = np.zeros(len(source.labels), np.int64)
        self.rows[indices] = np.arange(len(indices))
        self.frozen_count = count_frozen_blocks(network.backbone)
        self.augmentation = parse_config(Augmentation, task.settings.augmentation, "augmentation setting")
        self.effects = resolve_effects(options, self.augmentation)

        # Loading a model consumes random numbers, and whether one is loaded depends on the cache.
        with torch.random.fork_rng(devices=[]):
            clip = Clip(task.settings.clip, task.settings.clip_weights, task.hardware)
            # Not submodules, so that a run resumes whether or not CLIP can be loaded then.
            self.aligners = self._create_aligners(clip)
            uses_text = (
                options.head == "text" and self.backbone_properties.is_clip and not task.settings.init_from
            )
            zero_shot = load_zero_shot_head(network, source.classes, options, clip) if uses_text else None
            del clip
        key = self.augmentation, self.effects
        self.outputs = load_view_outputs(network, task, self._render_view, options.cached_views or 1, key)
        features, labels = self.outputs[:, :, -1].float().cpu(), torch.from_numpy(source.labels[indices])
        self.head_type = "inherited" if task.settings.init_from else "means" if zero_shot is None else "text"
        if zero_shot is not None:
            network.head.load_state_dict(fit_text_head(features[:, 0], labels, zero_shot)._asdict())
            if task.recipe.freeze == 1:
                self.name_weights = select_name_weights(features[:, 0], labels, zero_shot)
        elif not task.settings.init_from:
            network.head.load_state_dict(
                fit_discriminant_head(features, labels, len(source.classes))._asdict()
            )

    def get_resolved_options(self) -> dict[str, Any]:
        return super().get_resolved_options() | {"head": self.head_type, "cached_images": len(self.outputs)}

    def views_per_image(self) -> float:
        return 2.0

    def recall(self, pixels: Tensor, indices: np.ndarray) -> dict[str, Tensor]:
        """Return two of each image's cached views, which differ if it has several."""
        device, view_count = self.outputs.device, self.outputs.shape[1]
        views = torch.rand(len(indices), view_count, device=device).argsort(1)[:, [0, -1]]
        return {"outputs": self.outputs[copy_to_device(self.rows[indices], device)[:, None], views]}

    def loss(self, batch: Batch) -> Tensor:
        outputs = batch.random["outputs"].flatten(0, 1).float()
        tokens, features = outputs[:, :-1], outputs[:, -1]
        if tokens.shape[1]:
            features = run_blocks(
                self.network.backbone, tokens, self.frozen_count, self.network.reads_class_token
            )
        logits = self.network.compute_logits(features)
        with disable_autocast(logits):
            labels, smoothing = batch.labels.repeat_interleave(2), self.options.smoothing
            differences = logits[::2] - logits[1::2]
            inconsistency = (differences - differences.mean(1, keepdim=True)).square().mean()
            loss = functional.cross_entropy(logits, labels, label_smoothing=smoothing)
            return loss + CONSISTENCY_WEIGHT * inconsistency

    def predictor(self) -> tuple[Network, Aligner | None]:
        return self.network, copy.deepcopy(self.aligners[0]) if self.aligners else None

    def _render_view(self, pixels: Tensor, view_index: int) -> Tensor:
        """View 0 is unaugmented. Odd views move the image far, and even ones keep it whole under specks."""
        identity = torch.eye(3, 4, device=pixels.device)
        if view_index == 0:
            return encode(pixels, identity)
        warps, _ = self.augmentation.draw(pixels)
        images = augment(pixels, warps, identity.expand(len(pixels), 3, 4), identity)
        return imitate_instrument(images, self.effects.emphasize_geometry(view_index % 2 == 1))

    @torch.no_grad()
    def _create_aligners(self, clip: Clip) -> Sequence[Aligner]:
        """Return the aligner, or nothing if the styles are disabled or their models are unavailable."""
        task, options = self.task, self.options
        if not options.styles:
            return []
        try:
            styles = prepare_styles(task.source, task.settings, options, clip, False, JACOBIAN_IMAGE_COUNT)
        except PromeaError as error:
            if task.settings.prepared_styles or task.settings.styles:
                raise
            log.warning("The model will have no styles to align to: %s", get_first_line(error))
            return []
        bank = AmplitudeParameterization(task.source.image_size)(options.strength * styles.style_codes.cpu())
        config = AlignerConfig(styles.names, "image", PromeaOptions.mixing, PromeaOptions.mixing_temperature)
        return [Aligner(config, bank)]
