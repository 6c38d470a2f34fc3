"""Initialize the classifier head to fit the pretrained features, so that training does not distort them.

The class weights come from the class names where the backbone links features to text, through its ImageNet
head or as CLIP's image encoder. Otherwise they come from the class means of the source's features.

A ridge regression maps CLIP's embeddings of ImageNet's names to the rows of that head, and so gives a row for
any name. On about 256 training images, a row that does not separate its class is joined by the class mean; if
the rows fail as a whole, the means replace them. So do they for classes named by codes.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from promea.data.class_names import format_prompt_names
from promea.errors import PromeaError
from promea.methods.base import Task
from promea.methods.plus.options import PlusOptions
from promea.models.fine_tuning import BackboneProperties
from promea.models.linear_heads import sample_features
from promea.models.network import Network
from promea.prompts.clip import Clip, find_published_clip
from promea.prompts.preparation import load_prepared_styles, select_style_names
from promea.prompts.text_embeddings import embed_names, embed_names_in_styles, list_imagenet_names
from promea.utils.progress import log

RIDGE_PENALTY = 3.0
# Relative to the norm of ImageNet's class weights: a few classes need smaller logits than 1000.
IMAGENET_NORM_SCALE = 0.45
# A text weight gets full confidence once its class scores this many standard deviations above the others.
FULL_CONFIDENCE_SEPARATION = 0.75
# Weights from class means are scaled to this standard deviation of their logit, up to this norm.
CLASS_MEAN_LOGIT_STD = 1.5
MAX_CLASS_MEAN_NORM = 1.0


@torch.no_grad()
def initialize_head(
    network: Network, task: Task, options: PlusOptions, backbone: BackboneProperties, clip: Clip
) -> None:
    features, labels = sample_features(network, task.source, task.hardware)
    text_weights, config, device = None, task.settings, features.device
    if options.head == "text" and backbone.is_pretrained and (names := _get_class_names(task, options)):
        repository = getattr(network.backbone, "pretrained_cfg", {}).get("hf_hub_id", "")
        if backbone.is_clip and (backbone_clip := find_published_clip(repository, preferred=clip)):
            if config.prepared_styles:
                styles = list(load_prepared_styles(config.prepared_styles, [], options).names)
            else:
                styles = list(select_style_names(task.source, config, options.style_count, clip))
            embeddings = embed_names_in_styles(backbone_clip, names, options.template, styles)
            text_weights = _compute_zero_shot_weights(backbone_clip, embeddings, features)
        elif imagenet := _load_imagenet_head(network):
            imagenet_weights, imagenet_names = imagenet
            imagenet_embeddings = embed_names(clip, imagenet_names, options.template).to(device, copy=True)
            embeddings = embed_names(clip, names, options.template).to(device)
            text_weights = regress_imagenet_weights(imagenet_weights, imagenet_embeddings, embeddings)
    weight, bias = compute_initial_head(features, labels, text_weights)
    network.head.load_state_dict({"weight": weight, "bias": bias})


def _get_class_names(task: Task, options: PlusOptions) -> list[str] | None:
    """Return the class names for CLIP, or None if CLIP is disabled or the names are not words."""
    consequence = "so the head is initialized without text"
    if options.use_clip is None and task.settings.prepared_styles:
        log.info("CLIP is not loaded with prepared styles, %s. --set use_clip=true loads it.", consequence)
    elif options.use_clip is not False:
        try:
            return format_prompt_names(task.source.classes)
        except PromeaError as error:
            log.warning("The classes have no usable names, %s. %s", consequence, error)
    return None


def _load_imagenet_head(network: Network) -> tuple[Tensor, list[str]] | None:
    """Return the weight (1000, D) and class names of the ImageNet-1k head in the backbone's file, if any."""
    from timm.models import load_state_dict

    config = getattr(network.backbone, "pretrained_cfg", {})
    if config.get("num_classes") != 1000 or not config.get("file") or config.get("custom_load"):
        return None
    layers = config.get("classifier") or ""
    weight = load_state_dict(config["file"]).get(f"{layers if isinstance(layers, str) else layers[0]}.weight")
    if weight is None or weight.flatten(1).shape != (1000, network.head.in_features):
        return None
    return weight.flatten(1).float().to(network.head.weight.device, copy=True), list_imagenet_names()


def regress_imagenet_weights(targets: Tensor, imagenet_embeddings: Tensor, embeddings: Tensor) -> Tensor:
    """Regress ImageNet's class weights `targets` on their names' embeddings, and predict for `embeddings`.

    Unlike a mean of the nearest weights, this can extrapolate: ImageNet has no giraffe and no person.
    """
    # Phrases with the same template share most of their embedding, which centering removes.
    mean = imagenet_embeddings.mean(0)
    inputs, queries = normalize(imagenet_embeddings - mean, dim=1), normalize(embeddings - mean, dim=1)
    gram = inputs.T @ inputs + RIDGE_PENALTY * torch.eye(inputs.shape[1], device=inputs.device)
    weights = normalize(queries @ torch.linalg.solve(gram, inputs.T @ targets), dim=1)
    norm = IMAGENET_NORM_SCALE * targets.norm(dim=1).mean()
    return norm * normalize(weights - weights.mean(0), dim=1)


def _compute_zero_shot_weights(clip: Clip, embeddings: Tensor, features: Tensor) -> Tensor | None:
    """Return CLIP's zero-shot classifier as one linear layer, or None if its projection is not linear."""
    projection = getattr(clip.model.visual, "proj", None)
    if not isinstance(projection, Tensor) or len(projection) != features.shape[1]:
        return None
    projection = projection.to(features)
    # An image's norm scales all of its logits equally, so the mean norm gives the same predictions.
    norm = (features @ projection).norm(dim=1).mean()
    return clip.model.logit_scale.exp().item() / norm * (embeddings - embeddings.mean(0)) @ projection.T


def compute_initial_head(
    features: Tensor, labels: Tensor, text_weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias: `text_weights` where they separate the classes, otherwise class means."""
    counts, mean = labels.bincount(), features.mean(0)
    centered = features - mean
    covariance = centered.T @ centered / len(features)
    sums = centered.new_zeros(len(counts), features.shape[1]).index_add_(0, labels, centered)
    # Each class's mean minus the mean of all other images.
    offsets = sums * (1 / counts + 1 / (len(labels) - counts))[:, None]

    def compute_logit_std(weights: Tensor) -> Tensor:
        return ((weights @ covariance) * weights).sum(1, keepdim=True).clamp(min=1e-12).sqrt()

    directions = normalize(offsets, dim=1)
    norms = (CLASS_MEAN_LOGIT_STD / compute_logit_std(directions)).clamp(max=MAX_CLASS_MEAN_NORM)
    mean_weights = directions * norms
    if text_weights is None:
        return mean_weights, -mean_weights @ mean
    margins = (text_weights * offsets).sum(1, keepdim=True)
    separation = margins / compute_logit_std(text_weights) / FULL_CONFIDENCE_SEPARATION
    confidence, mean_confidence = separation.clamp(0, 1), separation.mean().clamp(0, 1)
    # If the names work on average, a weight that fails on the source may still work on other domains.
    mean_weights = mean_weights * (1 - (confidence + mean_confidence) / 2)
    return confidence.maximum(mean_confidence) * text_weights + mean_weights, -mean_weights @ mean
