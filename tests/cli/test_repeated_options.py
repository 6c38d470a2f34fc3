"""A repeated option accumulates or is rejected."""

import random

import pytest

from promea.cli.parsing import parse_command, parse_pairs, read_config
from promea.cli.predict import PredictCommand
from promea.cli.styles import StylesCommand
from promea.cli.sweep import SweepCommand
from promea.cli.train import TrainCommand
from promea.errors import PromeaError

LIST_OPTIONS = {
    "--set": ["alpha=0.1", "beta=-1", "mixing=cosine"],
    "--augmentation": ["hue=0", "grey=0"],
    "--methods": ["erm", "promea", "mixstyle"],
    "--sources": ["photo", "Real World"],
    "--seeds": ["2", "0", "1"],
    "--styles": ["sketch", "oil painting"],
    "--resources": ["time=60", "partition=gpu"],
}


def test_list_options_mean_the_same_however_they_are_split():
    generator, prefix = random.Random(0), ["data", "--out", "out"]
    expected = parse_command(
        SweepCommand, "sweep", [*prefix, *(x for name in LIST_OPTIONS for x in (name, *LIST_OPTIONS[name]))]
    )
    assert expected.design.seeds == (2, 0, 1)
    for _ in range(10):
        remaining, arguments = {name: list(values) for name, values in LIST_OPTIONS.items()}, []
        while names := [name for name, values in remaining.items() if values]:
            value = remaining[name := generator.choice(names)].pop(0)
            arguments += generator.choice([[name, value], [f"{name}={value}"]])
        assert parse_command(SweepCommand, "sweep", [*prefix, *arguments]) == expected


def test_other_repetitions_that_drop_nothing_are_accepted():
    command = parse_command(
        StylesCommand, "styles", ["data", "--set", "a=1", "--out", "file", "--set", "b=2", "--out=file"]
    )
    assert command.set == ("a=1", "b=2")
    arguments = "run --list a --skip-bad-files --list b --skip-bad-files -- --top-k=1 --top-k=2"
    command = parse_command(PredictCommand, "predict", arguments.split())
    assert (command.lists, command.paths) == (("a", "b"), ("--top-k=1", "--top-k=2"))
    command = parse_command(SweepCommand, "sweep", ["data", "--out", "out", "--grid", "a=1", "--grid", "b=2"])
    assert "a=1" in str(command.grid) and "b=2" in str(command.grid)


@pytest.mark.parametrize(
    "arguments",
    ["--config a --config b", "--image-size 32 --image_size=64", "--device cpu --device cuda", "--out b"],
)
@pytest.mark.parametrize(("command_type", "name"), [(TrainCommand, "train"), (SweepCommand, "sweep")])
def test_two_values_of_a_scalar_option_are_rejected(command_type, name, arguments):
    with pytest.raises(PromeaError, match=f"{arguments.split()[0]} takes one value"):
        parse_command(command_type, name, ["data", "--out", "a", *arguments.split()])


def test_two_values_of_one_name_are_rejected(tmp_path):
    with pytest.raises(PromeaError, match="min_area takes one value"):
        parse_pairs(["min-area=0.5", "min_area=0.6"])
    for section in ("", "[options]"):
        (tmp_path / "run.toml").write_text(f"{section}\nwarm-up = 1\nwarm_up = 2\n")
        with pytest.raises(PromeaError, match="warm_up takes one value"):
            read_config(tmp_path / "run.toml")
