"""Choose among the head's corrections by cross-validation on the target's labels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from promea.adaptation.head_corrections import AdaptationProblem, Labels
from promea.engine.calibration import fit_temperature
from promea.models.linear_heads import Head
from promea.utils.progress import create_progress_bar

FOLD_COUNT = 5
# Pseudo-labels of fewer images per class are no evidence.
MIN_IMAGES_PER_CLASS = 5
# A correction replaces a preferred one only if it leads by this many standard errors.
MIN_LEAD_STANDARD_ERRORS = 1.0
# The total variation distance up to which estimated class frequencies may be equal ones.
MAX_EQUAL_DISTANCE = 0.15
LABELS, NEW_CLASSES = "labels", "new classes"
GIVEN, EQUAL, ESTIMATED = (
    f"self-training with {x} class frequencies" for x in ("given", "equal", "estimated")
)

type Corrections = tuple[str, ...]


class Selection(NamedTuple):
    corrections: Corrections
    head: Head
    temperature: float | None = None
    """Fitted to the labels."""
    accuracy_before: float | None = None
    accuracy: float | None = None
    """Balanced, cross-validated, and in percent."""


@torch.no_grad()
def select_corrections(problem: AdaptationProblem, labels: Labels, frequencies: Tensor | None) -> Selection:
    """`frequencies` (C,) are the target's, if the user knows them."""
    candidates = _list_candidates(problem, labels, frequencies)
    if not len(labels.rows):
        corrections = next(iter(candidates))
        return Selection(corrections, candidates[corrections](labels))
    # Sorting by class makes the folds stratified.
    folds = labels.classes.argsort(stable=True).argsort() % FOLD_COUNT
    logits = {name: torch.empty(len(folds), problem.class_count) for name in candidates}
    with create_progress_bar("Cross-validating", len(candidates) * len(folds.unique()), "fits") as bar:
        for is_held_out in (folds == fold for fold in folds.unique()):
            training_labels = Labels(labels.rows[~is_held_out], labels.classes[~is_held_out])
            for name, fit_head in candidates.items():
                features = problem.features[labels.rows[is_held_out]]
                logits[name][is_held_out] = functional.linear(features, *fit_head(training_labels))
                bar.update()

    temperatures = {name: fit_temperature(x.softmax(1), labels.classes) for name, x in logits.items()}
    # The probability of the true class varies less between samples of labels than the accuracy does.
    weights = 1 / labels.classes.bincount()[labels.classes]
    targets = functional.one_hot(labels.classes, problem.class_count)
    losses = {
        name: weights * ((x / temperatures[name]).softmax(1) - targets).square().sum(1)
        for name, x in logits.items()
    }
    selected, *alternatives, unchanged = candidates
    for name in alternatives:
        leads = losses[selected] - losses[name]
        if leads.mean() > MIN_LEAD_STANDARD_ERRORS * leads.std(correction=0) / len(leads) ** 0.5:
            selected = name
    if len(labels.classes.unique()) < 2 or losses[selected].sum() >= losses[unchanged].sum():
        selected = unchanged

    def compute_accuracy(rows: Tensor) -> float:
        return round(100 * (weights @ (rows.argmax(1) == labels.classes).float() / weights.sum()).item(), 2)

    accuracy_before = compute_accuracy(functional.linear(problem.features[labels.rows], *problem.head))
    head = candidates[selected](labels)
    return Selection(
        selected, head, temperatures[selected], accuracy_before, compute_accuracy(logits[selected])
    )


def _list_candidates(
    problem: AdaptationProblem, labels: Labels, frequencies: Tensor | None
) -> dict[Corrections, Callable[[Labels], Head]]:
    """Return the candidates by preference. The last one changes nothing but for adding new classes."""
    base = (NEW_CLASSES,) if problem.class_count > len(problem.head.bias) else ()
    candidates: dict[Corrections, Callable[[Labels], Head]] = {}
    has_labels = len(labels.rows) > 0
    fit_head = problem.fit_labels if has_labels else problem.add_new_classes
    supervised = (*base, LABELS) if has_labels else base

    def create_self_training(target_frequencies: Tensor | None) -> Callable[[Labels], Head]:
        def train_head(labels: Labels) -> Head:
            head = fit_head(labels)
            estimate = (
                problem.estimate_frequencies(head) if target_frequencies is None else target_frequencies
            )
            return problem.self_train(head, labels, estimate)

        return train_head

    if len(problem.features) >= MIN_IMAGES_PER_CLASS * problem.class_count:
        if frequencies is not None:
            candidates[*supervised, GIVEN] = create_self_training(frequencies)
        elif has_labels:
            candidates[*supervised, ESTIMATED] = create_self_training(None)
            # A few labels cannot be relied on to refute equal frequencies, so the estimate must agree too.
            excess = problem.estimate_frequencies(fit_head(labels)) - 1 / problem.class_count
            if (
                len(labels.classes.unique()) == problem.class_count
                and excess.relu().sum() < MAX_EQUAL_DISTANCE
            ):
                candidates[*supervised, EQUAL] = create_self_training(torch.ones(problem.class_count))
    return candidates | {supervised: fit_head} | {base: problem.add_new_classes}
