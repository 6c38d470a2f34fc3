"""A grid has one row, whose point is selected on source validation for each source and seed."""

import pytest

from promea import PromeaError, experiments
from promea.cli import main
from tests.experiments.factories import write_result
from tests.experiments.reports.test_report import read_table

GRID = ("options.alpha",)
# By alpha and source: the source validation accuracy and the target accuracy.
SCORES = {
    0.3: {"art": (90, 50), "photo": (90, 60)},
    0.1: {"art": (95, 40), "photo": (80, 61)},
    0.6: {"art": (70, 77), "photo": (90, 78)},
}


@pytest.fixture
def sweep_directory(tmp_path):
    for source in ("art", "photo"):
        write_result(tmp_path, "erm", source, 0, 30)
        for alpha, by_source in SCORES.items():
            changes = {} if alpha == 0.3 else {"options.alpha": alpha}
            validation, target = by_source[source]
            write_result(
                tmp_path, "promea", source, 0, target, changes=changes, source_accuracy=validation, grid=GRID
            )
    return tmp_path


def test_each_source_selects_its_point_and_ties_keep_the_default(sweep_directory):
    _, row = read_table(sweep_directory)
    assert (row["Method"], row["art"], row["photo"], row["Gain over erm"][:5]) == (
        "promea",
        "40.0",
        "60.0",
        "+20.0",
    )
    points = read_table(sweep_directory, "Grid selection")
    assert [(x["Point"], x["art"], x["Selected"]) for x in points] == [
        ("alpha=0.3", "90.0", "1 of 2"),
        ("alpha=0.1", "95.0", "1 of 2"),
        ("alpha=0.6", "70.0", "0 of 2"),
    ]
    content = experiments.report(sweep_directory).to_dict()
    assert len(content["summary"]) == 4
    assert [(x["mean"], x["changes"], x["selected_on"]) for x in content["selected"]] == [(50, {}, "source")]


def test_terminal_shows_no_target_score_of_an_unselected_point(sweep_directory, capsys):
    assert main(["report", str(sweep_directory), "--no-files"]) == 0
    stdout = capsys.readouterr().out
    assert "60.0" in stdout and "77.0" not in stdout


def test_selection_on_the_target_is_labeled_an_oracle(sweep_directory):
    _, row = read_table(sweep_directory, oracle=True)
    assert (row["Method"], row["Mean"]) == ("promea (oracle)", "77.5")
    experiments.report(sweep_directory, out := sweep_directory / "report", oracle=True)
    text = (out / "table-toys-quick-oracle-accuracy.tex").read_text()
    assert "ProMEA (oracle)" in text and "the target domains (oracle)" in text


def test_rows_outside_the_grid_stay_separate(sweep_directory):
    write_result(sweep_directory, "promea", "art", 0, 99, changes={"options.alpha": 0.9}, source_accuracy=99)
    assert [row["Method"] for row in read_table(sweep_directory)] == ["erm", "promea", "promea alpha=0.9"]


def test_failed_point_is_not_selected(sweep_directory):
    write_result(sweep_directory, "promea", "art", 0, 0, changes={"options.alpha": 9}, grid=GRID, error="nan")
    _, row = read_table(sweep_directory)
    assert (row["Mean"], row["Notes"]) == ("50.0", "2 missing from the grid")


def test_baseline_is_selected_on_its_own_grid(tmp_path):
    for rate, (erm, l2d) in {0.01: ((90, 40), (80, 70)), 0.1: ((80, 45), (90, 50))}.items():
        for method, (validation, target) in {"erm": erm, "l2d": l2d}.items():
            options = {"changes": {"learning_rate": rate}, "grid": ("learning_rate",)}
            write_result(tmp_path, method, "art", 0, target, source_accuracy=validation, **options)
    assert [(x["Method"], x["Gain over erm"]) for x in read_table(tmp_path)] == [
        ("erm", "-"),
        ("l2d", "+10.0"),
    ]
    assert [x["Gain over l2d"] for x in read_table(tmp_path, baseline="l2d")] == ["-10.0", "-"]
    with pytest.raises(PromeaError, match="baseline='mad' has no run"):
        experiments.report(tmp_path, baseline="mad")
