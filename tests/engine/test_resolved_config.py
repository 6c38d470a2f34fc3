import dataclasses
import shutil

import pytest
import torch

import promea
from promea.config.recipes import Recipe
from promea.config.settings import TableConfig, TrainConfig, parse_config
from promea.data.source_domain import find_source
from promea.engine.resolved_config import resolve_config
from promea.engine.run_directory import RunDirectory
from promea.formats.run import RecipeRecord, SettingsRecord

SETTINGS = {"source": "photo", "method": "erm", "backbone": "test_resnet", "weights": "random", "steps": 1}


def resolve_settings(data, **changes):
    settings = parse_config(TrainConfig, SETTINGS | changes, "setting")
    return resolve_config(settings, find_source(data, settings))


def compute_run_hash(data, **changes):
    return resolve_settings(data, **changes).identity.compute_hash()


def test_every_setting_is_recorded_or_explicitly_excluded():
    excluded = {*TableConfig.__dataclass_fields__, "class_map", "skip_bad_files", "tensorboard"}
    recorded = set(SettingsRecord.__struct_fields__) - {"method_file", "module"}
    assert set(TrainConfig.__dataclass_fields__) - excluded == recorded
    assert set(Recipe.__dataclass_fields__) == set(RecipeRecord.__struct_fields__)


def test_hash_changes_with_each_setting_that_affects_the_model(shapes):
    variants = [
        {},
        {"seed": 1},
        {"split_seed": 1},
        {"source": "sketch"},
        {"recipe": "quick"},
        {"augmentation": {"flip": 0}},
        {"method": "mixstyle"},
        {"method": "promea"},
        {"method": "promea", "options": {"alpha": 0.1}},
    ]
    assert len({compute_run_hash(shapes, **changes) for changes in variants}) == len(variants)


def test_hash_ignores_paths_and_explicit_defaults(shapes, writable_shapes, tmp_path):
    (tmp_path / "first.pt").write_bytes(b"weights")
    shutil.copy(tmp_path / "first.pt", tmp_path / "second.pt")
    expected = compute_run_hash(shapes, weights=tmp_path / "first.pt")
    defaults = {"image_size": 224, "augmentation": {"flip": 0.5}, "tensorboard": True}
    assert compute_run_hash(writable_shapes, weights=tmp_path / "second.pt", **defaults) == expected
    (tmp_path / "second.pt").write_bytes(b"other weights")
    assert compute_run_hash(shapes, weights=tmp_path / "second.pt") != expected


def test_run_json_stores_the_hash(shapes, tmp_path):
    promea.train(shapes, tmp_path, **SETTINGS, image_size=32)
    record = RunDirectory(tmp_path).read_record()
    assert record.id == record.compute_hash() == compute_run_hash(shapes, image_size=32)


def test_resolving_rounds_to_the_patch_size_without_using_the_rng(shapes):
    rng_state = torch.get_rng_state()
    config = resolve_settings(shapes, backbone="vit_small_patch14_dinov2", image_size=45)
    assert (config.recipe.image_size, config.identity.settings.image_size) == (42, 45)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(("value", "expected"), [(1, 1.0), ("auto", "auto"), (None, None)])
def test_option_accepts_each_member_of_a_union(value, expected):
    options_type = dataclasses.make_dataclass("Options", [("weight", float | str | None)])
    actual = parse_config(options_type, {"weight": value}, "option").weight
    assert (actual, type(actual)) == (expected, type(expected))
