"""The corrections and their selection, on Gaussian features whose target domain is shifted."""

import pytest
import torch
from torch.nn import functional

from promea.adaptation.correction_selection import EQUAL, GIVEN, NEW_CLASSES, select_corrections
from promea.adaptation.head_corrections import AdaptationProblem, Labels
from promea.models.linear_heads import Head

NO_LABELS = Labels(torch.empty(0, dtype=torch.int64), torch.empty(0, dtype=torch.int64))


def create_problem(target_counts, seed=0, shift=1.0, known_count=None):
    """The shift moves the target along the direction from class 1 to class 0."""
    torch.manual_seed(seed)
    known_count = known_count or len(target_counts)
    means = 5 * torch.eye(len(target_counts), 16) + 3
    source_labels = torch.arange(known_count).repeat_interleave(40)
    labels = torch.arange(len(target_counts)).repeat_interleave(torch.tensor(target_counts))
    source = means[source_labels] + torch.randn(len(source_labels), 16)
    target = means[labels] + torch.randn(len(labels), 16) + shift * (means[0] - means[1])
    head = Head(means[:known_count] / 4, -means[:known_count].square().sum(1) / 8)
    return AdaptationProblem(head, len(means), source, source_labels, target), labels


def take_labels(labels, count, classes=None):
    rows = torch.cat([(labels == index).nonzero()[:count, 0] for index in classes or labels.unique()])
    return Labels(rows, labels[rows])


def compute_accuracy(problem, head, labels):
    return (functional.linear(problem.features, *head).argmax(1) == labels).float().mean().item()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("counts", [(100, 100), (20, 180), (70, 70, 70)])
def test_labels_remove_a_bias_at_any_class_frequencies(counts, seed):
    problem, labels = create_problem(counts, seed)
    selection = select_corrections(problem, take_labels(labels, 5), None)
    assert compute_accuracy(problem, problem.head, labels) < 0.7
    assert compute_accuracy(problem, selection.head, labels) > 0.95
    assert selection.accuracy_before < 70 < selection.accuracy
    assert EQUAL not in selection.corrections or len(set(counts)) == 1


@pytest.mark.parametrize("counts", [(100, 100), (20, 180), (100, 100, 0)])
def test_given_frequencies_remove_a_bias_without_labels(counts):
    problem, labels = create_problem(counts)
    selection = select_corrections(problem, NO_LABELS, torch.tensor(counts) / sum(counts))
    assert (selection.corrections, selection.accuracy) == ((GIVEN,), None)
    assert compute_accuracy(problem, selection.head, labels) > 0.95


@pytest.mark.parametrize(
    ("counts", "frequencies", "labeled_classes"),
    [((20, 180), None, []), ((2, 2), torch.ones(2), []), ((100, 100), None, [1])],
    ids=["nothing is given", "too few images", "labels of one class"],
)
def test_head_is_unchanged_without_evidence(counts, frequencies, labeled_classes):
    problem, labels = create_problem(counts)
    given = take_labels(labels, 5, labeled_classes) if labeled_classes else NO_LABELS
    selection = select_corrections(problem, given, frequencies)
    assert selection.corrections == ()
    assert selection.head is problem.head


def test_labels_refute_wrong_frequencies():
    problem, labels = create_problem((150, 25, 25), shift=0.0)
    selection = select_corrections(problem, take_labels(labels, 8), torch.tensor([0.05, 0.9, 0.05]))
    assert GIVEN not in selection.corrections
    assert compute_accuracy(problem, selection.head, labels) > 0.95


def test_class_without_labels_is_still_predicted():
    problem, labels = create_problem((70, 70, 70))
    selection = select_corrections(problem, take_labels(labels, 5, [0, 1]), None)
    assert compute_accuracy(problem, selection.head, labels) > 0.95


@pytest.mark.parametrize("labeled_classes", [[0, 1, 2], [2]])
def test_new_class_is_learned(labeled_classes):
    problem, labels = create_problem((70, 70, 70), shift=0.0, known_count=2)
    selection = select_corrections(problem, take_labels(labels, 5, labeled_classes), None)
    assert selection.corrections[0] == NEW_CLASSES
    assert compute_accuracy(problem, selection.head, labels) > 0.9


@pytest.mark.parametrize("seed", range(12))
def test_any_small_problem_gives_a_finite_head(seed):
    generator = torch.Generator().manual_seed(seed)
    counts = torch.randint(1, 3 + 2 * seed, (3,), generator=generator).tolist()
    problem, labels = create_problem(counts, seed, known_count=2 + seed % 2)
    if seed % 3 == 0:
        problem.features[:] = problem.features[0].clone()
    rows = torch.randperm(len(labels), generator=generator)[: 1 + seed % 5]
    rows = torch.cat([rows, torch.tensor([len(labels) - 1])]).unique()
    head = select_corrections(problem, Labels(rows, labels[rows]), None).head
    assert head.weight.shape == (3, 16)
    assert head.weight.isfinite().all()
    assert head.bias.isfinite().all()
