"""Score a run's confidence, `assess`, `ood_score` and `adapt` on the labeled target domains of a dataset."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch.nn import functional

from promea.adaptation.assessment import summarize_predictions
from promea.adaptation.correction_selection import select_corrections
from promea.adaptation.head_corrections import AdaptationProblem, Labels
from promea.adaptation.target_images import load_calibrated_model, predict_images
from promea.config.settings import DEFAULT_TABLE_CONFIG, RuntimeConfig
from promea.data.domain import Domain
from promea.evaluation.evaluator import read_domains
from promea.models.classifier import Classifier
from promea.models.linear_heads import Head

BIN_COUNT = 15
LABELS_PER_CLASS, DRAW_COUNT = 5, 3


def score_domain(classifier: Classifier, domain: Domain) -> dict[str, object]:
    """Images of classes that the model lacks give the AUROC, and nothing else. Scores are in percent."""
    classes, paths = classifier.config.classes, [sample.path for sample in domain.samples]
    labels = domain.get_class_indices([*classes, *domain.find_unknown_classes(classes)])
    target = predict_images(classifier, paths, np.arange(len(paths)), RuntimeConfig())
    assert not target.errors, target.errors
    if (is_unknown := labels >= len(classes)).any():
        return {"auroc": round(100 * roc_auc_score(is_unknown, target.ood_scores), 1)}
    is_correct, bins = target.labels == labels, (BIN_COUNT * target.confidences).astype(int)
    assessment = summarize_predictions(target, classifier)
    scores = {
        "accuracy": is_correct.mean(),
        "balanced": balanced_accuracy_score(labels, target.labels),
        "calibration_error": np.abs(np.bincount(bins, target.confidences - is_correct)).sum() / len(labels),
        **score_adaptation(classifier, target.features, torch.from_numpy(labels)),
    }
    rounded = {name: round(100 * float(score), 2) for name, score in scores.items()}
    return rounded | {"estimate": assessment.estimated_accuracy, "interval": assessment.interval}


def score_adaptation(
    classifier: Classifier, features: torch.Tensor, labels: torch.Tensor
) -> dict[str, float]:
    """Return the balanced accuracy on the unlabeled images, with the true frequencies and with labels."""
    head, reference = classifier.network.head, classifier.reference
    parent = Head(head.weight.data, head.bias.data)
    problem = AdaptationProblem(parent, head.out_features, reference.features, reference.labels, features)

    def score_selection(rows: torch.Tensor, frequencies: torch.Tensor | None) -> float:
        selection = select_corrections(problem, Labels(rows, labels[rows]), frequencies)
        is_scored = torch.ones(len(labels), dtype=torch.bool).index_fill_(0, rows, False)
        predictions = functional.linear(features, *selection.head).argmax(1)
        return balanced_accuracy_score(labels[is_scored], predictions[is_scored])

    def draw_rows(seed: int) -> torch.Tensor:
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
        return torch.cat([order[labels[order] == label][:LABELS_PER_CLASS] for label in labels.unique()])

    return {
        "with_frequencies": score_selection(labels[:0], labels.bincount() / len(labels)),
        "with_labels": np.mean([score_selection(draw_rows(seed), None) for seed in range(DRAW_COUNT)]),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.new_domains", description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    options = parser.parse_args()
    classifier, _ = load_calibrated_model(options.run, None)
    for name, domain in read_domains(options.data, None, DEFAULT_TABLE_CONFIG, None).items():
        if name not in classifier.config.source_names:
            print(json.dumps({"target": name} | score_domain(classifier, domain)), flush=True)


if __name__ == "__main__":
    main()
