"""A head for CLIP's image encoder that starts from the class names and stays close to them.

It averages six of the templates that OpenAI selected on ImageNet, or uses `template`. The direction that all
names share is removed, since it favors generic names by an amount that depends on the domain. A logistic
regression then moves the head, under the strongest penalty that costs at most a point of cross-validated
accuracy.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from promea.data.class_names import format_prompt_names
from promea.errors import PromeaError
from promea.methods.plus.options import PlusOptions
from promea.models.linear_heads import Head, fit_regularized_head
from promea.models.network import Network
from promea.models.reference import NameWeights
from promea.prompts.clip import Clip, find_published_clip
from promea.prompts.text_embeddings import (
    PHOTO_PREFIX,
    embed_names,
    embed_names_in_templates,
    list_imagenet_names,
)

# For weights in the space of CLIP's unit-length embeddings, from the strongest to the weakest.
PENALTIES = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
# A stronger penalty transfers better, so it may cost this much cross-validated accuracy on the source.
ACCURACY_TOLERANCE = 0.01
FOLD_COUNT = 4
# A name is unknown if each class's images are more similar to that class's own name by this cosine.
MIN_NAME_MARGIN = 0.06
MIN_UNKNOWN_NAMES = 100


class ZeroShotHead(NamedTuple):
    projection: Tensor
    """(D, E), from the backbone's features to CLIP's embeddings."""
    embeddings: Tensor
    """(C, E), of the class names."""
    logit_scale: float
    photo_embeddings: Tensor
    """(C + 1000, E), of the class names and then ImageNet's, in one template."""

    def scale_projection(self, features: Tensor) -> Tensor:
        """An image's norm scales all of its logits equally, so the mean norm gives the same predictions."""
        return self.projection * self.logit_scale / (features @ self.projection).norm(dim=1).mean()


def load_zero_shot_head(
    network: Network, classes: Sequence[str], options: PlusOptions, clip: Clip
) -> ZeroShotHead | None:
    """Return None unless `network` has CLIP's image encoder, CLIP is enabled, and the classes are words."""
    repository = getattr(network.backbone, "pretrained_cfg", {}).get("hf_hub_id", "")
    if options.use_clip is False or (published := find_published_clip(repository, preferred=clip)) is None:
        return None
    try:
        names = format_prompt_names(classes)
    except PromeaError:
        return None
    projection = getattr(published.model.visual, "proj", None)
    if not isinstance(projection, Tensor) or len(projection) != network.head.in_features:
        return None
    embeddings = embed_names_in_templates(
        published, names, None if options.template == PHOTO_PREFIX else options.template
    )
    photo_embeddings = torch.cat([embed_names(published, x) for x in (names, list_imagenet_names())])
    logit_scale = published.model.logit_scale.exp().item()
    return ZeroShotHead(projection.detach().float().cpu(), embeddings, logit_scale, photo_embeddings)


def fit_text_head(features: Tensor, labels: Tensor, zero_shot: ZeroShotHead) -> Head:
    """The penalty is cross-validated on the source."""
    projection = zero_shot.scale_projection(features)
    # An image's similarity to the names' common direction depends on its domain and not on its class. It
    # would favor the most generic names, so that direction is removed.
    common = functional.normalize(zero_shot.embeddings.mean(0), dim=0)
    prior_weight = zero_shot.embeddings - (zero_shot.embeddings @ common)[:, None] * common
    inputs, prior = features @ projection, Head(prior_weight, torch.zeros(len(prior_weight)))
    folds, accuracies = torch.arange(len(labels)) % FOLD_COUNT, []
    for penalty in PENALTIES:
        correct_count = 0
        for is_held_out in (folds == fold for fold in range(FOLD_COUNT)):
            weight, bias = fit_regularized_head(inputs[~is_held_out], labels[~is_held_out], prior, penalty)
            correct_count += int(
                ((inputs[is_held_out] @ weight.T + bias).argmax(1) == labels[is_held_out]).sum()
            )
        accuracies.append(correct_count / len(labels))
        if accuracies[0] >= 1 - ACCURACY_TOLERANCE:
            break
    index = next(index for index, x in enumerate(accuracies) if x >= max(accuracies) - ACCURACY_TOLERANCE)
    weight, bias = fit_regularized_head(inputs, labels, prior, PENALTIES[index])
    return Head(weight @ projection.T, bias)


def select_name_weights(features: Tensor, labels: Tensor, zero_shot: ZeroShotHead) -> NameWeights | None:
    """Split off the ImageNet names that describe no class of the source. Return None if they are too few."""
    known, others = zero_shot.photo_embeddings.tensor_split([len(zero_shot.embeddings)])
    images = functional.normalize(features @ zero_shot.projection, dim=1)
    means = torch.zeros_like(known).index_add_(0, labels, images) / labels.bincount()[:, None]
    margins = ((means * known).sum(1, keepdim=True) - means @ others.T).amin(0)
    unknown, projection = others[margins > MIN_NAME_MARGIN], zero_shot.scale_projection(features)
    return (
        NameWeights(known @ projection.T, unknown @ projection.T)
        if len(unknown) >= MIN_UNKNOWN_NAMES
        else None
    )
