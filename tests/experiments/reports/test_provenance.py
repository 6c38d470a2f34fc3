"""A report separates runs of different provenance, and states the provenance of each row."""

import csv
import json

import pytest

from bench.accuracy import summarize_runs
from promea import PromeaError, experiments
from promea.cli import main
from promea.experiments.sweeps.studies import INGREDIENTS, LOSS_ABLATION
from tests.experiments.factories import write_result
from tests.experiments.reports.test_report import read_column, read_table

# Two sets of arguments for `write_result`, and the labels that distinguish their rows.
VERSIONS = [
    ({"revision": 2}, {"revision": 1}, "revision=2", "revision=1"),
    ({"precision": "bf16"}, {"precision": "fp16"}, "precision=bf16", "precision=fp16"),
    ({}, {"excluded_duplicates": None}, "duplicates=excluded", "duplicates=included"),
    (
        {"settings": {"method_file": "a"}},
        {"settings": {"method_file": "b"}},
        "method_file=a",
        "method_file=b",
    ),
    ({"settings": {"weights": "a"}}, {"settings": {"weights": "b"}}, "weights=a", "weights=b"),
]


def get_sections(out, title):
    return [
        section for section in experiments.report(out).chapters[0].sections if section.title.startswith(title)
    ]


@pytest.mark.parametrize(("new", "old", "new_label", "old_label"), VERSIONS)
def test_versions_are_not_averaged(tmp_path, new, old, new_label, old_label):
    write_result(tmp_path, "promea", "art", 0, 40, **new)
    write_result(tmp_path, "promea", "art", 1, 60, **old)
    actual = {row["Method"]: row["Mean"] for row in read_table(tmp_path)}
    assert actual == {f"promea {new_label}": "40.0", f"promea {old_label}": "60.0"}


@pytest.mark.parametrize(("new", "old", "new_label", "old_label"), VERSIONS)
def test_sensitivity_curve_has_one_version(tmp_path, new, old, new_label, old_label):
    def write_runs(alphas, accuracy, version):
        for alpha in alphas:
            write_result(tmp_path, "promea", "art", 0, accuracy, changes={"options.alpha": alpha}, **version)

    write_runs([0.1, 0.2], 40, new)
    write_runs([0.6], 60, old)
    assert not get_sections(tmp_path, "Sensitivity")
    write_runs([0.7], 40, new)
    write_runs([0.1, 0.2], 60, old)
    actual = sorted((row["Method"], row["Mean"]) for row in read_table(tmp_path, "Sensitivity"))
    assert actual == sorted([(f"promea {new_label}", "40.0"), (f"promea {old_label}", "60.0")] * 3)


@pytest.mark.parametrize(
    ("title", "variants"), [("Loss ablation", LOSS_ABLATION), ("Ingredients", INGREDIENTS)]
)
def test_ablation_table_has_one_revision(tmp_path, title, variants):
    defaults = {f"options.{name}": None for variant in variants.values() for name in variant.options} | {
        "styles": []
    }
    for index, variant in enumerate(variants.values()):
        changes = {f"options.{name}": value for name, value in variant.options.items()}
        changes |= {"styles": list(variant.styles)} if variant.styles else {}
        for revision in [1] if index == 1 else [1, 2]:
            settings = defaults | changes
            write_result(
                tmp_path,
                variant.method,
                "art",
                0,
                revision,
                changes=changes,
                settings=settings,
                revision=revision,
            )
    means = {
        section.title.split()[-1]: [row[section.header.index("Mean")] for row in section.rows]
        for section in get_sections(tmp_path, title)
    }
    assert means == {"revision=1": ["1.0"] * len(variants), "revision=2": ["2.0"] * (len(variants) - 1)}


@pytest.mark.parametrize(
    ("version", "expected"),
    [({"revision": 2}, "+10.0"), ({"precision": "bf16"}, "-"), ({"excluded_duplicates": None}, "-")],
)
def test_baseline_has_same_precision_and_exclusions(tmp_path, version, expected):
    write_result(tmp_path, "erm", "art", 0, 40)
    write_result(tmp_path, "promea", "art", 0, 50, **version)
    assert read_column(tmp_path, "Gain over erm") == ["-", expected]


def test_failure_of_unknown_precision_joins_its_row(tmp_path):
    write_result(tmp_path, "erm", "art", 0, 0, error="cancelled", precision=None)
    write_result(tmp_path, "erm", "art", 1, 40)
    assert [(row["Method"], row["Notes"]) for row in read_table(tmp_path)] == [("erm", "1 failed")]


def test_every_output_states_excluded_duplicates(tmp_path):
    write_result(tmp_path, "erm", "art", 0, 40, excluded_duplicates=3)
    write_result(tmp_path, "erm", "art", 1, 40, excluded_duplicates=4)
    write_result(tmp_path, "l2d", "art", 0, 50, excluded_duplicates=None)
    assert read_column(tmp_path, "Copies") == ["6 to 8", "not excluded"]
    assert read_table(tmp_path, "Excluded copies of training images") == [
        {"Source": "art", "art": "-", "photo": "3 to 4", "sketch": "3 to 4"}
    ]
    content = experiments.report(tmp_path, out := tmp_path / "report").to_dict()
    assert {run["excluded_duplicates"] for run in content["runs"]} == {6, 8, None}
    assert "Copies of training images are not excluded" in (out / "table-toys-quick-accuracy.tex").read_text()
    for name in ("report.md", "report.html"):
        assert all(text in (out / name).read_text() for text in ("6 to 8", "may be too high"))
    for name, expected in (("runs.csv", {"3", "4", ""}), ("summary.csv", {"8", ""})):
        rows = csv.DictReader((out / name).read_text().splitlines())
        assert {row["excluded_duplicates"] for row in rows} == expected


def test_alignment_option_selects_stored_scores(tmp_path, capsys):
    write_result(tmp_path, "erm", "art", 0, 40)
    write_result(tmp_path, "promea", "art", 0, 50, modes={"blend": 0, "off": -2, "gate": -3})
    assert read_column(tmp_path, "Alignment") == ["off", "blend"]
    assert main(["report", str(tmp_path), "--alignment", "gate", "--json"]) == 0
    content = json.loads(capsys.readouterr().out)
    assert [(row["alignment"], row["mean"], row["gain_over_erm"]) for row in content["summary"]] == [
        ("off", 40, None),
        ("gate", 47, 7),
    ]
    assert {run["domains"]["photo"]["accuracy"] for run in content["runs"]} == {40, 47}
    markdown = (tmp_path / "report" / "report.md").read_text()
    assert "| promea | gate | 47.0 | 47.0 |" in markdown and "| promea | blend (default) | 50.0" in markdown
    assert "| promea | gate | art | 95.0 | 47.0 | 47.0 |" in markdown
    with pytest.raises(PromeaError, match="available: 'blend', 'gate', 'off'"):
        experiments.report(tmp_path, alignment="selective")


def test_sensitivity_has_a_curve_for_each_source(tmp_path):
    for source, accuracy in (("art", 40), ("photo", 60)):
        for alpha in (1, 2, 3):
            write_result(tmp_path, "promea", source, 0, accuracy + alpha, changes={"options.alpha": alpha})
    (panel,) = get_sections(tmp_path, "Sensitivity")[0].figures.values()
    actual = {series.label: [sample.mean for sample in series.y] for series in panel.series}
    assert actual == {"Source: art": [41, 42, 43], "Source: photo": [61, 62, 63]}


@pytest.mark.parametrize(
    ("epochs", "steps", "axis", "expected"),
    [(75, None, "epochs", [25, 50, 75]), (75, 3, "steps", [1, 2, 3]), (0, None, "views", [99, 198, 297])],
)
def test_stability_axis_is_unit_of_recipe(tmp_path, epochs, steps, axis, expected):
    settings = {"recipe.epochs": epochs, "steps": steps}
    write_result(tmp_path, "erm", "art", 0, 40, curve=[10, 20, 30], settings=settings)
    panels = get_sections(tmp_path, "Stability")[0].figures.values()
    assert [(panel.x_label, panel.series[0].x) for panel in panels] == [(axis.capitalize(), expected)] * 2


@pytest.mark.parametrize(
    ("recipe", "expected"), [("quick", "stydesty (approximation)"), ("paper", "stydesty")]
)
def test_stydesty_is_approximation_outside_paper_recipes(tmp_path, recipe, expected):
    write_result(tmp_path, "stydesty", "art", 0, 40, recipe=recipe)
    (row,) = experiments.report(tmp_path).to_dict()["summary"]
    assert (row["label"], row["approximation"]) == (expected, recipe == "quick")


def test_accuracy_page_uses_latest_revision(tmp_path):
    for source in ("art", "photo", "sketch"):
        write_result(tmp_path, "promea", source, 0, 40, recipe="standard")
        write_result(tmp_path, "promea", source, 0, 50, revision=2)
    choices = summarize_runs(experiments.report(tmp_path).results.values())
    assert [(choice.length, choice.accuracy) for choice in choices] == [("quick", 50)]
