import dataclasses
import json

import numpy as np
import pytest
import torch

import promea
from promea.cli import evaluate, main
from promea.data.loading.batch_decoding import decode_batch
from promea.engine.metrics import compute_confusion, compute_scores
from promea.evaluation.results import DomainScores, Evaluation


def format_report(labels, predicted, classes):
    pairs = np.array(labels), np.array(predicted), classes
    scores = DomainScores(
        **vars(compute_scores(*pairs)), confusion=compute_confusion(*pairs), gate_aligned=12.5
    )
    return evaluate._format_evaluation(Evaluation("photo", "mad", "gate", {"sketch": scores}))


def test_report_has_full_confusion_matrix_for_few_classes():
    text = format_report([0, 0, 0, 1], [0, 1, 2, 1], ["cat", "dog", "elk"])
    lines = [line.split() for line in text.splitlines()]
    assert lines[2:6] == [["cat", "dog", "elk"], ["cat", *"111"], ["dog", *"010"], ["elk", *"000"]]
    assert ["cat", "33.3"] in lines
    assert ["sketch", "4", "50.0", "66.7", "12.5"] in lines
    assert "mad (approximation) trained on photo" in text


@pytest.mark.parametrize("num_classes", [20, 1_000, 25_000])
def test_report_lists_least_accurate_classes_for_many_classes(num_classes):
    labels, predicted = [*range(num_classes), 7, 7], [*range(num_classes), 3, 3]
    text = format_report(labels, predicted, [f"class_{number}" for number in range(num_classes)])
    lines = [line.split() for line in text.splitlines()]
    assert len(lines) < 60
    assert max(map(len, text.splitlines())) <= 100
    assert ["class_7", "33.3"] in lines
    assert (["class_7", "class_3", "2"] in lines) == (num_classes > 20)


def test_json_confusion_and_gate_percentage_match_model_outputs(shapes, tiny_run, capsys):
    options = ["--json", "--alignment", "gate", "--precision", "fp32", "--device", "cpu"]
    assert main(["evaluate", str(tiny_run), str(shapes), *options]) == 0
    model = promea.load(tiny_run, device="cpu", precision="fp32")
    percentages = []
    for name, scores in json.loads(capsys.readouterr().out)["domains"].items():
        if name != "photo":
            paths = sorted((shapes / name).rglob("*.png"))
            pixels = decode_batch(paths, 32).pixels
            gated, always, off = (model(pixels, mode).detach() for mode in ("gate", "always", "off"))
            aligned = (gated - always).norm(dim=1) < (gated - off).norm(dim=1)
            assert scores["gate_aligned"] == pytest.approx(100 * aligned.double().mean().item())
            labels = np.array([model.classes.index(path.parent.name) for path in paths])
            assert scores["confusion"] == compute_confusion(
                labels, torch.argmax(gated, 1).numpy(), model.classes
            )
            percentages.append(scores["gate_aligned"])
    assert any(0 < share < 100 for share in percentages)


def test_evaluate_prints_json_or_table(run_cli, shapes, tiny_run):
    status, output, _ = run_cli("evaluate", tiny_run, shapes, "--json", "--alignment", "gate")
    result = json.loads(output)
    assert (status, result["source"], result["alignment"]) == (0, "photo", "gate")
    targets = [result["domains"][name]["accuracy"] for name in ("cartoon", "painting", "sketch")]
    assert result["target_mean"] == pytest.approx(sum(targets) / 3)
    last_line = run_cli("evaluate", tiny_run, shapes, "--alignment", "gate")[1].splitlines()[-1]
    assert last_line.endswith(f"{result['target_mean']:.1f}")


def test_unreadable_image_fails_unless_skip_bad_files(run_cli, writable_shapes, tiny_run):
    (writable_shapes / "sketch/star/0.png").write_bytes(b"")
    for extra_arguments, expected in (([], 1), (["--skip-bad-files"], 0)):
        status, _, errors = run_cli("evaluate", tiny_run, writable_shapes, *extra_arguments)
        assert status == expected
        assert "sketch/star/0.png" in errors


def test_json_has_documented_keys_in_order(run_cli, shapes, tiny_run):
    result = json.loads(run_cli("evaluate", tiny_run, shapes, "--json")[1])
    assert " ".join(result) == (
        "source method alignment domains unreadable other_sources unscored_classes target_mean adapted"
    )
    assert " ".join(result["domains"]["sketch"]) == (
        "images accuracy class_mean classes confusion gate_aligned majority_baseline "
        "excluded_duplicates excluded_unknown_classes"
    )
    evaluation = promea.evaluate(tiny_run, shapes)
    assert result == dataclasses.asdict(evaluation) | {"target_mean": evaluation.target_mean}
