"""Rewrite reference/cli.md from each command's `--help`."""

import os
import re
import subprocess
import sys
from pathlib import Path

from promea.cli import COMMANDS

PAGE = Path(__file__).parent / "reference" / "cli.md"


def format_command(name: str) -> str:
    command = [sys.executable, "-m", "promea", *name.split(), "--help"]
    text = subprocess.check_output(command, encoding="utf-8", env=os.environ | {"COLUMNS": "110"})
    lines = (re.sub("[╭╮╰╯│─]", "", line).rstrip() for line in text.splitlines())
    return "\n".join([f"## promea {name}", "", "```text", *lines, "```"])


if __name__ == "__main__":
    blocks = ["# Commands", "<!-- results:start -->", *map(format_command, COMMANDS), "<!-- results:end -->"]
    PAGE.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
