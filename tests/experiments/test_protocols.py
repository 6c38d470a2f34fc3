"""Sweeps with several sources, and with a grid for one method."""

import json
import shutil

import pytest

import promea
from promea import PromeaError, experiments
from promea.cli import main
from promea.experiments.sweeps.results import read_result
from tests.support import read_weights, to_cli_arguments


@pytest.fixture
def settings(tiny_settings):
    return {name: value for name, value in tiny_settings.items() if name != "source"}


def test_fold_equals_training_without_its_target(writable_shapes, settings, launched_jobs, tmp_path, capsys):
    data, out = writable_shapes, tmp_path / "sweep"
    options = {"methods": ["mixstyle"], "protocol": "leave-one-domain-out", "curves": True}
    results = {
        path: read_result(path) for path in experiments.sweep(data, out, **options, **settings).finished
    }
    domains = sorted(path.name for path in data.iterdir() if path.is_dir())
    assert [result.target_names for result in results.values()] == [[name] for name in domains]
    directory, result = next(iter(results.items()))
    assert [*result.get_target_scores()] == [*result.target_curve.points[0].accuracy] == domains[:1]
    section = experiments.report(out).chapters[0].sections[0]
    assert section.header[2:6] == domains and ("Target", 4) in section.spans

    assert main(["evaluate", str(directory), str(data), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert [scores["source"], *scores["other_sources"]] == domains[1:]
    assert scores["target_mean"] == pytest.approx(result.compute_target_mean(), abs=1e-3)
    assert [scores["domains"][name]["images"] for name in domains] == [36, 6, 6, 6]

    shutil.rmtree(data / domains[0])
    sources = [word for name in reversed(domains[1:]) for word in ("--source", name)]
    arguments = [*sources, str(data), "--out", str(tmp_path / "run"), "--method", "mixstyle"]
    assert main(["train", *arguments, *to_cli_arguments(settings)]) == 0
    assert read_weights(tmp_path / "run") == read_weights(directory)


def test_batch_has_the_domain_of_each_image(shapes, settings, tmp_path):
    (method := tmp_path / "method.py").write_text(
        "from promea.methods.erm import Erm as Base\n"
        "class Checked(Base):\n"
        "    def recall(self, pixels, indices):\n"
        "        self.expected = self.task.source.domains[indices].tolist()\n"
        "        return {}\n"
        "    def loss(self, batch):\n"
        "        assert batch.domains.tolist() == self.expected and set(self.expected) == {0, 1}\n"
        "        return super().loss(batch)\n"
    )
    model = promea.train(shapes, tmp_path / "run", source=["sketch", "photo"], method=method, **settings)
    assert model.classifier.config.source_names == ("photo", "sketch")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["photo"]}, "requires --protocol"),
        ({"protocol": "leave-one-domain-out", "sources": ["photo"]}, "--targets"),
        ({"protocol": "leave-one-domain-out", "source": "photo"}, "--targets"),
        ({"protocol": "leave-one-domain-out", "targets": ["x-ray"]}, "no domain 'x-ray'"),
        ({"grid": {"fact": {"strength": [1]}}}, "a table for 'fact'"),
        ({"grid": {"erm": {"alpha": [1]}}}, "'alpha' is no setting"),
    ],
)
def test_invalid_design_is_rejected(shapes, settings, tmp_path, options, message):
    with pytest.raises(PromeaError, match=message):
        experiments.sweep(shapes, tmp_path, dry_run=True, **options, **settings)


def test_method_grid_reuses_and_marks_a_finished_run(shapes, tiny_settings, launched_jobs, tmp_path):
    arguments = ["sweep", str(shapes), "--out", str(tmp_path), "--methods", "erm", "mixstyle"]
    arguments += to_cli_arguments(tiny_settings)
    assert main(arguments) == 0
    assert main([*arguments, "--grid", "mixstyle:alpha=0.1,0.3", "mixstyle:weight_decay=0,0.0005"]) == 0
    assert [job.run.description.method for job in launched_jobs] == ["erm"] + ["mixstyle"] * 4
    (comparison,) = experiments.report(tmp_path).comparisons
    assert [(row.label, len(row.candidates)) for row in comparison.selected_rows] == [
        ("erm", 0),
        ("mixstyle", 4),
    ]
