"""The options that `promea train`, `promea sweep` and `promea styles` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tyro

from promea.cli.parsing import NameValuePairs, SourceOption, get_provided_options, parse_pairs, read_config
from promea.config.settings import RuntimeConfig, TrainConfig

# A mapping-valued setting has no flag of its own: it is filled from NAME=VALUE pairs.
HiddenMapping = tyro.conf.Suppress[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class SourceOptionsMixin:
    source: SourceOption = ()
    options: HiddenMapping = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(SourceOptionsMixin, TrainConfig):
    """What a training run computes."""

    augmentation: HiddenMapping = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TrainingCommand:
    training: TrainingOptions
    runtime: RuntimeConfig
    set: NameValuePairs = ()
    """The method's own options, such as alpha=0.3."""
    augmentation: NameValuePairs = ()
    """Changes to the base augmentation: min_area, jitter, hue, grey, flip."""
    config: Path | None = None
    """A TOML file of these options. The command line overrides it."""

    def merge_options(self, arguments: Sequence[str], *groups: object, **mappings: Any) -> dict[str, Any]:
        """Return the config file's settings, overridden by those in `arguments`.

        `groups` are a command's additional option dataclasses, and `mappings` its mapping-valued settings.
        """
        file_values = read_config(self.config) if self.config else {}
        values = dict(file_values)
        for group in (self.training, self.runtime, *groups):
            values |= get_provided_options(group, arguments)
        mappings |= {"options": parse_pairs(self.set), "augmentation": parse_pairs(self.augmentation)}
        for name, entries in mappings.items():
            file_entries = file_values.get(name, {})
            values[name] = file_entries | entries if isinstance(file_entries, dict) else file_entries
        return values
