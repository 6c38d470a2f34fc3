"""promea styles"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from promea.cli.parsing import DataArgument, NameValuePairs, parse_command, parse_pairs
from promea.cli.process_setup import prepare_process
from promea.cli.training_options import SourceOptionsMixin
from promea.config.settings import RuntimeConfig, StyleConfig
from promea.utils.progress import log


@dataclass(frozen=True, kw_only=True)
class StyleOptions(SourceOptionsMixin, StyleConfig):
    """What `promea styles` computes."""


@dataclass(frozen=True)
class StylesCommand:
    data: DataArgument
    out: Annotated[Path, tyro.conf.arg(metavar="FILE")]
    """The file to write, for `promea train --prepared-styles FILE`."""
    prompts: StyleOptions
    runtime: RuntimeConfig
    set: NameValuePairs = ()
    """Options of the prompts, such as style_count=12."""


def main(arguments: Sequence[str]) -> None:
    command = parse_command(StylesCommand, "styles", arguments)
    config = dataclasses.replace(command.prompts, options=parse_pairs(command.set))

    prepare_process()
    from promea.prompts.style_export import export_styles

    export_styles(command.data, command.out, config, command.runtime)
    log.info("The styles are in %s", command.out)
