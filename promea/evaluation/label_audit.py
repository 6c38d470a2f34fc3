"""Find probably wrong labels: those that a cross-validated probe of pretrained features contradicts.

In each domain, a logistic regression on the features of CLIP ViT-B/32 and DINOv2-S is cross-validated in five
folds. An image is listed if another class is at least four times as probable as its label. Classes with fewer
than five images are skipped, and images times classes may be at most 100 million.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import normalize
from torch import Tensor

from promea.config.settings import RuntimeConfig, TableConfig
from promea.data.check import LabelIssue
from promea.data.domain import Domain
from promea.data.loading.pixel_formats import MIN_BIT_DEPTH
from promea.errors import format_names, require
from promea.evaluation.evaluator import read_domains
from promea.methods.plus.backbone_selection import CLIP, DINOV2
from promea.models.classifier import Classifier, ModelConfig
from promea.models.network import create_network
from promea.ops.augment import encode
from promea.runtime.device import DeviceContext, create_device_context
from promea.serving.inference import Inference
from promea.utils.progress import create_progress_bar, log

BACKBONES = (CLIP, DINOV2)
IMAGE_SIZE = 224
FOLD_COUNT = 5
# For features of unit norm. A weaker penalty would let the probe memorize wrong labels of similar images.
PENALTY = 0.33
# A label is reported if another class is this many times as probable.
MIN_ODDS = 4.0
MAX_IMAGES_TIMES_CLASSES = 100_000_000


class _FeatureExtractor(Inference):
    def compute_outputs(self, pixels: Tensor) -> Tensor:
        network = self.classifier.network
        inputs = encode(pixels, network.encoding, dtype=self.hardware.dtype, channels_last=True)
        return network.extract_features(inputs)


def audit_dataset(
    data: str | Path, class_map: Path | None, table: TableConfig, runtime: RuntimeConfig
) -> list[LabelIssue]:
    """Audit each domain on its own. The most certain issue is first, and unreadable images are skipped."""
    domains = read_domains(data, class_map, table, None).values()
    for domain in domains:
        size = f"{len(domain.samples):,} images of {len(domain.classes):,} classes"
        message = f"{domain.name!r} has {size}; the audit supports a product of {MAX_IMAGES_TIMES_CLASSES:,}"
        require(len(domain.samples) * len(domain.classes) <= MAX_IMAGES_TIMES_CLASSES, message)
    hardware = create_device_context(runtime)
    with torch.random.fork_rng(devices=[]):
        extractors = [_create_extractor(name, hardware) for name in BACKBONES]
    issues = (issue for domain in domains for issue in _audit_domain(domain, extractors, runtime))
    return sorted(issues, key=lambda issue: -issue.odds)


def compute_label_odds(features: Sequence[np.ndarray], labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's most probable label, and the ratio of its probability to the given label's.

    `features` has one matrix (N, D) per backbone. Every class needs `FOLD_COUNT` images.
    """
    inputs = normalize(np.hstack([normalize(x - x.mean(0)) for x in features]))
    classes, indices = np.unique(labels, return_inverse=True)
    probe = LogisticRegression(alpha=PENALTY, class_weight="balanced", max_iter=1000)
    folds = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0)
    probabilities = cross_val_predict(probe, inputs, indices, cv=folds, method="predict_proba")
    given_probabilities = probabilities[np.arange(len(indices)), indices]
    return classes[probabilities.argmax(1)], probabilities.max(1) / given_probabilities


def _create_extractor(name: str, hardware: DeviceContext) -> _FeatureExtractor:
    config = ModelConfig((), name, IMAGE_SIZE, "", "", "off", MIN_BIT_DEPTH)
    return _FeatureExtractor(
        Classifier(config, create_network(name, 1, IMAGE_SIZE, "pretrained"), None), hardware
    )


def _audit_domain(
    domain: Domain, extractors: Sequence[_FeatureExtractor], runtime: RuntimeConfig
) -> Iterator[LabelIssue]:
    paths, labels = [sample.path for sample in domain.samples], domain.get_class_indices(domain.classes)
    is_audited = np.ones(len(paths), bool)
    features = [np.empty((len(paths), x.classifier.network.head.in_features), np.float32) for x in extractors]
    with create_progress_bar(f"Auditing {domain.name}", len(extractors) * len(paths), "passes") as bar:
        for extractor, matrix in zip(extractors, features, strict=True):
            offset = 0
            with closing(extractor.predict_files(paths, runtime.decoder, len(paths))) as results:
                for batch, rows in results:
                    matrix[offset : offset + len(rows)] = rows.cpu().numpy()
                    is_audited[[offset + index for index in batch.errors]] = False
                    offset += len(rows)
                    bar.update(len(rows))
    is_large = np.bincount(labels[is_audited], minlength=len(domain.classes)) >= FOLD_COUNT
    if small_classes := [domain.classes[index] for index in np.flatnonzero(~is_large)]:
        log.warning(
            f"Classes of {domain.name!r} with under {FOLD_COUNT} images are not audited: "
            f"{format_names(small_classes, 5)}"
        )
    if is_large.sum() < 2:
        return
    indices = np.flatnonzero(is_audited & is_large[labels])
    suggestions, odds = compute_label_odds([matrix[indices] for matrix in features], labels[indices])
    for index, suggestion, ratio in zip(indices, suggestions, odds.tolist(), strict=True):
        if ratio >= MIN_ODDS:
            names = domain.classes[labels[index]], domain.classes[suggestion]
            yield LabelIssue(paths[index], *names, domain.name, round(ratio, 1))
