import json
import shutil
from dataclasses import replace

import pytest

from promea import PromeaError, experiments
from promea.cli import main
from promea.cli.parsing import parse_list_pairs
from promea.config.settings import TrainConfig
from promea.data.source_domain import find_source
from promea.engine.resolved_config import resolve_config
from promea.experiments.sweeps.config import SweepConfig
from promea.experiments.sweeps.planner import Planner
from promea.experiments.sweeps.studies import INGREDIENTS, STUDIES, MethodVariant
from tests.experiments.factories import write_method_file
from tests.support import write_styles

PHOTO = SweepConfig(sources=("photo",))


def list_planned_names(data, tmp_path, **settings):
    pending = experiments.sweep(
        data, tmp_path / "out", dry_run=True, **{"source": "photo"} | settings
    ).pending
    assert not (tmp_path / "out").exists()
    return [directory.name for directory in pending]


def test_studies_share_identical_runs(shapes, tmp_path):
    default_names = list_planned_names(shapes, tmp_path, methods=["erm", "promea"])
    ablation = list_planned_names(shapes, tmp_path, study="loss-ablation", seeds=[0])
    sensitivity = list_planned_names(shapes, tmp_path, study="sensitivity", seeds=[0])
    assert len(set(ablation)) == 5 and set(default_names) < set(ablation)
    assert len(set(sensitivity)) == 10 and set(ablation) & set(sensitivity) == set(default_names)
    assert (
        list_planned_names(shapes, tmp_path, study="stability", methods=["erm", "promea"], seeds=[0])
        == default_names
    )
    assert len(list_planned_names(shapes, tmp_path, study="alignment")) == 6
    assert len(STUDIES["comparison"].variants) == 15 + 1


def test_ingredient_variants_change_only_their_options(shapes):
    runs = Planner(shapes, None).plan_runs(list(INGREDIENTS.values()), TrainConfig(), PHOTO, [0])
    for variant, run in zip(INGREDIENTS.values(), runs, strict=True):
        styles = {"styles": list(variant.styles)} if variant.styles else {}
        assert (
            run.description.changes
            == {f"options.{name}": value for name, value in variant.options.items()} | styles
        )


def test_explicit_default_gives_same_run(shapes, tmp_path):
    explicit = {"learning_rate": 0.004, "options": {"alpha": 0.3}, "augmentation": {"flip": 0.5}}
    assert list_planned_names(shapes, tmp_path, source="Photo", **explicit) == list_planned_names(
        shapes, tmp_path
    )


def test_both_openai_clip_names_give_same_run(shapes, tmp_path):
    names = ["vit_base_patch32_clip_224.openai", "vit_base_patch32_clip_quickgelu_224.openai"]
    first, second = (list_planned_names(shapes, tmp_path, methods=["erm"], backbone=name) for name in names)
    assert first == second


def test_option_applies_only_to_methods_that_have_it(shapes):
    grid = {"alpha": [0.1, 0.3], "image-size": [32, 224], "flip": [0]}
    runs = Planner(shapes, None).plan_runs(
        [MethodVariant("erm"), MethodVariant("promea")],
        TrainConfig(styles=("ink",)),
        replace(PHOTO, grid=grid),
        [0],
    )
    changes = [(run.description.method, sorted(run.description.changes)) for run in runs]
    assert changes[:2] == [("erm", ["augmentation.flip", "image_size"]), ("erm", ["augmentation.flip"])]
    assert len(changes) == 6 and changes[-1] == ("promea", ["augmentation.flip", "styles"])


def test_run_hash_depends_on_file_content_not_path(writable_shapes, tmp_path):
    def get_name(data=writable_shapes, directory=tmp_path):
        return list_planned_names(data, tmp_path, methods=[str(directory / "custom.py")])[0]

    write_method_file(tmp_path / "custom.py")
    (moved := tmp_path / "moved").mkdir()
    shutil.copy(tmp_path / "custom.py", moved)
    names = [get_name()]
    assert get_name(shutil.copytree(writable_shapes, moved / "other name"), moved) == names[0]
    write_method_file(tmp_path / "custom.py", "self.different = True")
    names.append(get_name())
    for domain in ("photo", "sketch"):
        image = next((writable_shapes / domain / "star").iterdir())
        image.rename(writable_shapes / domain / "tree" / f"moved{image.suffix}")
        names.append(get_name())
    assert len(set(names)) == 4


def test_prepared_styles_directory_needs_file_per_source(shapes, tmp_path):
    write_styles(tmp_path / "photo.safetensors")
    planner, settings = Planner(shapes, None), TrainConfig(prepared_styles=tmp_path)
    erm, promea = planner.plan_runs([MethodVariant("erm"), MethodVariant("promea")], settings, PHOTO, [0])
    assert promea.settings.prepared_styles == tmp_path / "photo.safetensors"
    assert str(tmp_path) not in json.dumps(promea.description.to_dict()) and not erm.description.changes
    with pytest.raises(PromeaError, match=r"sketch\.safetensors' does not exist"):
        planner.plan_runs([MethodVariant("promea")], settings, SweepConfig(sources=("sketch",)), [0])


def test_grid_values_are_parsed_as_typed_lists():
    pairs = ["a=1,0.5", "b=gate,off", "a=1e-3", 'c=["ink","oil"],["chalk"]', "d=.5,true"]
    expected = {
        "a": [1, 0.5, 0.001],
        "b": ["gate", "off"],
        "c": [["ink", "oil"], ["chalk"]],
        "d": [0.5, True],
    }
    assert parse_list_pairs(pairs) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--methods ern", "unknown method 'ern'"),
        ("--sources moon", "has no domain 'moon'"),
        ("--source photo --sources sketch", "not both"),
        ("--grid alhpa=1,2", "'alhpa' is no setting"),
        ("--methods erm --set alpha=1", "'alpha' is no setting"),
        ("--grid alpha=-1", "invalid option alpha=-1"),
        ("--grid steps=a,b", "must be int"),
        ("--grid seed=1,2", "use --seeds"),
        ("--grid device=cpu,cuda", "'device' is no setting"),
        ("--grid alpha=", "needs a list of values"),
        ("--study sensitivity --methods l2d", "study 'sensitivity' has no method 'l2d'"),
        ("--target-images 0", "1 or more"),
        ("--workers 0", "1 or more"),
        ("--resources time=5", "requires --launcher slurm or ray"),
        ("--weights /absent/weights.pt", "weights='/absent/weights.pt' does not exist"),
        ("--device cuda:99", "there is no device"),
    ],
)
def test_invalid_option_is_rejected_before_any_run(shapes, tmp_path, capsys, arguments, message):
    assert main(["sweep", str(shapes), "--out", str(tmp_path), *arguments.split()]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_single_domain_dataset_is_rejected(shapes, tmp_path):
    with pytest.raises(PromeaError, match="has only 'photo'"):
        experiments.sweep(shapes / "photo", tmp_path)


def test_planned_identity_equals_training_identity(shapes):
    variants = [MethodVariant("erm"), MethodVariant("promea", {"alpha": 0.1})]
    runs = Planner(shapes, None).plan_runs(
        variants, TrainConfig(), replace(PHOTO, grid={"split_seed": [0, 1]}), [0, 5]
    )
    assert len(runs) == 8 and not any(run.description.grid for run in runs)
    for run in runs:
        assert run.identity == resolve_config(run.settings, find_source(shapes, run.settings)).identity


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (TrainConfig(recipe="paper"), 10 / 75),
        (TrainConfig(recipe="paper", options={"warm_up": 0.5}), 0.5),
        (TrainConfig(recipe="quick"), None),
    ],
)
def test_sensitivity_study_uses_paper_warm_up_by_default(shapes, settings, expected):
    runs = Planner(shapes, None).plan_runs(STUDIES["sensitivity"].variants[1:], settings, PHOTO, [0])
    assert [run.description.settings["options.warm_up"] for run in runs] == [expected] * 7 + [0.1, 0.6]
