"""Start a run from the model of another run, for `--init-from`."""

from dataclasses import replace

import torch

from promea.config.recipes import AUTO_BACKBONE
from promea.config.settings import TrainConfig
from promea.data.class_names import normalize_name
from promea.data.source_domain import SourceImages
from promea.errors import format_names, require
from promea.models.classifier import Classifier, ModelConfig
from promea.models.linear_heads import Head, fit_new_rows, sample_features
from promea.models.network import Network
from promea.runtime.device import DeviceContext
from promea.utils.progress import log


def inherit_settings(settings: TrainConfig, parent: ModelConfig) -> TrainConfig:
    """The backbone, the image size and the resize mode are the parent's."""
    inherited = {"backbone": parent.backbone, "image_size": parent.image_size, "resize": parent.resize}
    for name, expected in inherited.items():
        actual = getattr(settings, name)
        message = f"{name}={actual!r} conflicts with init_from, whose model has {name}={expected!r}"
        require(actual in (None, AUTO_BACKBONE, expected), message)
    require(settings.weights == "pretrained", f"expected either init_from or weights={settings.weights!r}")
    return replace(settings, backbone=parent.backbone, image_size=parent.image_size, resize=parent.resize)


@torch.no_grad()
def inherit_weights(
    network: Network, parent: Classifier, source: SourceImages, hardware: DeviceContext
) -> None:
    """Copy the backbone and the head's rows of the known classes, and fit the other rows to `source`."""
    require(
        parent.network.neck_width is None and parent.network.normalized_stage is None,
        f"init_from does not support the extra layers of a {parent.config.method} model",
    )
    network.backbone.load_state_dict(parent.network.backbone.state_dict())
    network.encoding.copy_(parent.network.encoding)
    parent_rows = {normalize_name(name): row for row, name in enumerate(parent.config.classes)}
    rows = torch.tensor([parent_rows.pop(normalize_name(name), -1) for name in source.classes])
    if dropped := [parent.config.classes[row] for row in parent_rows.values()]:
        log.warning(
            "The data lacks these classes of init_from, so the model will too: %s", format_names(dropped)
        )
    head = Head(parent.network.head.weight[rows], parent.network.head.bias[rows])
    if (rows < 0).any():
        features, labels = sample_features(network.to(hardware.device), source, hardware)
        head = fit_new_rows(features.cpu(), labels.cpu(), head, is_new=rows < 0)
    network.head.load_state_dict(head._asdict())
