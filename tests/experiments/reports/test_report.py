import random
import shutil

import pytest
from scipy import stats

from promea import PromeaError, experiments
from promea.cli import main
from promea.experiments.reports.published_results import PACS_CLASSES
from promea.experiments.reports.sample_statistics import SampleStatistics
from promea.experiments.sweeps.studies import INGREDIENTS, LOSS_ABLATION
from tests.experiments.factories import write_result
from tests.support import start_python

PACS_DOMAIN_SIZES = {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929}


def read_table(out, title="Accuracy on unseen domains", **options):
    sections = experiments.report(out, **options).chapters[0].sections
    (section,) = [section for section in sections if section.title == title]
    return [dict(zip(section.header, row, strict=True)) for row in section.rows]


def read_column(out, name, title="Accuracy on unseen domains"):
    return [row[name] for row in read_table(out, title)]


def test_mean_std_and_paired_gain_match_scipy(tmp_path):
    scores = {"erm": [40, 44, 60, 62], "mad": [43, 49, 61, 69]}
    runs = [("art", 0), ("art", 1), ("photo", 0), ("photo", 1)]
    for method, values in scores.items():
        for (source, seed), accuracy in zip(runs, values, strict=True):
            write_result(tmp_path, method, source, seed, accuracy)
    erm, mad = read_table(tmp_path)
    assert (erm["art"], erm["Mean"], erm["Seeds"], erm["Views"]) == ("42.0 ± 2.8", "51.5 ± 2.1", "2", "9,600")
    low, high = stats.ttest_rel(scores["mad"], scores["erm"]).confidence_interval()
    assert (mad["Method"], mad["Gain over erm"]) == ("mad (approximation)", f"+4.0 [{low:+.1f}, {high:+.1f}]")
    run = next(run for run in experiments.report(tmp_path).to_dict()["runs"] if run["target_mean"] == 69)
    assert (run["method"], run["approximation"], run["source"], run["seed"]) == ("mad", True, "photo", 1)


@pytest.mark.parametrize("count", [2, 3, 12, 200])
def test_confidence_interval_matches_t_test(count):
    values = [random.Random(count * 1000 + index).gauss(3, 5) for index in range(count)]
    assert SampleStatistics(values).confidence_interval == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )


def test_incomplete_seed_is_excluded_from_mean(tmp_path):
    for source, seed, accuracy in [("art", 0, 40), ("photo", 0, 60), ("photo", 1, 90)]:
        write_result(tmp_path, "erm", source, seed, accuracy)
    write_result(tmp_path, "l2d", "photo", 0, 70)
    write_result(tmp_path, "l2d", "art", 0, 0, error="the loss became nan")
    erm, l2d = read_table(tmp_path)
    assert (erm["Mean"], erm["Seeds"], erm["Notes"]) == ("50.0", "1", "1 not in the mean")
    assert (l2d["Mean"], l2d["Pairs"], l2d["Notes"]) == ("-", "1", "1 failed, 1 not in the mean")
    assert read_column(tmp_path, "What happened", "Failed and collapsed runs") == [
        "failed: the loss became nan"
    ]


def test_collapsed_run_is_flagged_and_averaged(tmp_path):
    write_result(tmp_path, "erm", "art", 0, 50, source_accuracy=51)
    write_result(tmp_path, "erm", "art", 1, 70)
    assert [(row["Mean"], row["Notes"]) for row in read_table(tmp_path)] == [("60.0 ± 14.1", "1 collapsed")]


@pytest.mark.parametrize("overrides", [{"recipe": "paper"}, {"target_images": 9}, {"version": "b"}])
def test_different_recipes_and_images_get_separate_chapters(tmp_path, overrides):
    write_result(tmp_path, "erm", "art", 0, 40)
    write_result(tmp_path, "erm", "art", 1, 60, **overrides)
    assert len({chapter.title for chapter in experiments.report(tmp_path).chapters}) == 2


def test_different_settings_get_separate_rows_and_baselines(tmp_path):
    small = {"image_size": 64}
    write_result(tmp_path, "erm", "art", 0, 40)
    write_result(tmp_path, "erm", "art", 0, 30, changes=small)
    write_result(tmp_path, "promea", "art", 0, 35, changes=small | {"options.alpha": 0.1})
    write_result(tmp_path, "promea", "art", 0, 35, changes={"learning_rate": 0.1})
    for seed, content in enumerate(("sha256:aaaaaaaa1", "sha256:bbbbbbbb2")):
        directory = write_result(tmp_path, "custom.py", "art", seed, 41, settings={"method_file": content})
    shutil.copytree(directory, tmp_path / "copy")
    assert {row["Method"]: row["Gain over erm"] for row in read_table(tmp_path)} == {
        "erm": "-",
        "erm image_size=64": "-",
        "promea learning_rate=0.1": "-",
        "promea image_size=64 alpha=0.1": "+5.0",
        "custom.py method_file=sha256:aaaaaaaa": "+1.0",
        "custom.py method_file=sha256:bbbbbbbb": "-",
    }


def test_per_source_settings_share_one_row(tmp_path):
    for index, source in enumerate(("art", "photo")):
        settings = {"recipe.views": index, "prepared_styles": f"sha256:{index}"}
        write_result(
            tmp_path, "promea", source, 0, 50, changes={"prepared_styles": "styles"}, settings=settings
        )
    assert read_column(tmp_path, "Mean") == ["50.0"]


def test_published_results_appear_only_for_pacs(tmp_path):
    others = {
        "small": {"domains": dict.fromkeys(PACS_DOMAIN_SIZES, 36)},
        "shapes": {"classes": ("star", "tree")},
    }
    for name, overrides in (others | {"pacs": {}}).items():
        for method in ("erm", "l2d", "promea"):
            data = {"domains": PACS_DOMAIN_SIZES, "classes": sorted(PACS_CLASSES)} | overrides
            write_result(tmp_path / name, method, "photo", 0, 10, **data)
    assert read_column(tmp_path / "pacs", "Published") == ["33.6 / 41.0", "52.3", "-"]
    assert read_column(tmp_path / "pacs", "Mean") == ["10.0"] * 3
    assert not any("Published" in read_table(tmp_path / name)[0] for name in others)


def test_zero_shot_row_replaces_hint(tmp_path):
    def has_hint():
        notes = experiments.report(tmp_path).chapters[0].sections[0].notes
        return "--methods zero-shot-clip" in " ".join(notes)

    write_result(tmp_path, "erm", "art", 1, 40)
    write_result(tmp_path, "erm", "art", 2, 50)
    assert has_hint()
    write_result(tmp_path, "zero-shot-clip", "art", 0, 90)
    row = read_table(tmp_path)[1]
    assert (row["Mean"], row["Gain over erm"], row["Notes"]) == ("90.0", "+45.0", "no training")
    assert not has_hint()


def test_study_tables_use_only_common_runs(tmp_path):
    modes = {"blend": 0, "off": -2, "gate": -3}
    write_result(tmp_path, "erm", "art", 0, 40, curve=[10, 50, 44, 40])
    write_result(tmp_path, "promea", "photo", 0, 99, modes=modes)
    ablation = [variant.options for variant in LOSS_ABLATION.values()]
    for index, options in enumerate([*ablation, {"warm_up": 0.6}, {"warm_up": 0.1}]):
        changes = {f"options.{name}": value for name, value in options.items()}
        write_result(tmp_path, "promea", "art", 0, 41 + index, changes=changes, modes=modes)
    assert read_column(tmp_path, "Method") == ["erm", "promea"] and len(read_table(tmp_path, "Variants")) == 5
    assert read_column(tmp_path, "Gain over erm", "Loss ablation") == ["-", "+1.0", "+2.0", "+3.0", "+4.0"]
    assert [(row["Value"], row["Mean"]) for row in read_table(tmp_path, "Sensitivity")] == [
        ("0.1", "46.0"),
        ("0.3333 (default)", "44.0"),
        ("0.6", "45.0"),
    ]
    alignment = {row["Alignment"]: row["Mean"] for row in read_table(tmp_path, "Alignment")}
    assert alignment == {"off": "69.5", "gate": "68.5", "blend (default)": "71.5"}
    (curve,) = read_table(tmp_path, "Stability")
    assert (curve["Last"], curve["Best"], curve["Swing"]) == ("40.0", "50.0", "2.8")


def test_directory_without_valid_results_raises_with_advice(tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "run.json").write_text("{}")
    for directory in (tmp_path, tmp_path / "run"):
        with pytest.raises(PromeaError, match=r"promea evaluate .*run DATA"):
            experiments.report(directory)
    directory = write_result(tmp_path, "erm", "art", 0, 40)
    assert main(["report", str(tmp_path), "--no-files"]) == 0
    assert "Not in the report: 'run'" in capsys.readouterr().err
    assert read_column(directory, "Mean") == ["40.0"]
    (directory / "result.json").write_text('{"format": 1}')
    with pytest.raises(PromeaError, match="is corrupt"):
        experiments.report(tmp_path)


def test_report_replaces_only_report_files(tmp_path):
    write_result(tmp_path, "erm", "art", 0, 40)
    l2d_directory = write_result(tmp_path, "l2d", "art", 0, 50)
    experiments.report(tmp_path, out := tmp_path / "report")
    assert (out / "figure-toys-quick-accuracy-gain.svg").exists()
    shutil.rmtree(l2d_directory)
    experiments.report(tmp_path, out)
    assert (
        not (out / "figure-toys-quick-accuracy-gain.svg").exists()
        and "l2d" not in (out / "report.md").read_text()
    )

    (tmp_path / "report.tex").write_text("my paper")
    with pytest.raises(PromeaError, match="no report wrote"):
        experiments.report(tmp_path, tmp_path)
    assert (tmp_path / "report.tex").read_text() == "my paper"


@pytest.mark.parametrize(
    "name", ["report.md", "report.tex", "runs.csv", "figure-toys-quick-accuracy-gain.svg"]
)
def test_edited_report_file_prevents_all_writes(tmp_path, name):
    write_result(tmp_path, "erm", "art", 0, 40)
    write_result(tmp_path, "l2d", "art", 0, 50)
    experiments.report(tmp_path, out := tmp_path / "report")
    (out / name).write_bytes((out / name).read_bytes() + b"my note")
    expected = {path: path.read_bytes() for path in out.iterdir()}
    write_result(tmp_path, "mad", "art", 0, 60)
    with pytest.raises(PromeaError, match=name):
        experiments.report(tmp_path, out)
    assert {path: path.read_bytes() for path in out.iterdir()} == expected


def test_obsolete_figure_is_deleted_only_if_unedited(tmp_path):
    write_result(tmp_path, "erm", "art", 0, 40)
    l2d_directory = write_result(tmp_path, "l2d", "art", 0, 50)
    experiments.report(tmp_path, out := tmp_path / "report")
    shutil.copy2(out / "figure-toys-quick-accuracy-gain.pdf", out / "paper-figure.pdf")
    (out / "figure-toys-quick-accuracy-gain.svg").write_text("my drawing")
    shutil.rmtree(l2d_directory)
    experiments.report(tmp_path, out)
    assert sorted(path.name for path in out.glob("*figure*")) == [
        "figure-toys-quick-accuracy-gain.svg",
        "paper-figure.pdf",
    ]


def test_reporting_imports_no_torch(tmp_path):
    write_result(tmp_path, "erm", "art", 0, 40)
    code = "import sys; from promea.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    process = start_python(code, "report", tmp_path)
    stdout, stderr = process.communicate()
    assert process.returncode == 0 and "40.0" in stdout, stderr


def test_ingredients_are_compared_with_default_promea_plus(tmp_path):
    styles = list(INGREDIENTS.values())[-1].styles
    template = {"options.template": "an image of a"}
    runs = [({}, 70), ({"options.pull": 0.0}, 66), (template | {"styles": list(styles)}, 69), (template, 1)]
    for source, offset in (("art", 0), ("photo", 4)):
        write_result(tmp_path, "erm", source, 0, 50 + offset)
        for changes, accuracy in runs:
            write_result(
                tmp_path,
                "promea-plus",
                source,
                0,
                accuracy + offset,
                changes=changes,
                source_accuracy=accuracy + 20,
            )
    rows = read_table(tmp_path, "Ingredients of promea-plus")
    assert [(row["Variant"][:16], row["Mean"], row["Held-out"]) for row in rows] == [
        ("promea-plus", "72.0", "90.0"),
        ("without the pull", "68.0", "86.0"),
        ("control: no word", "71.0", "89.0"),
        ("erm", "52.0", "95.0"),
    ]
    assert [row["Change from promea-plus"][:4] for row in rows] == ["-", "-4.0", "-1.0", "-20."]
