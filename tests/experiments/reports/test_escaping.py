"""Markup characters in method, domain and class names are escaped in every format."""

import base64
import csv
import random
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from promea import experiments
from promea.cli import main
from promea.experiments.reports.latex import escape_latex
from promea.experiments.reports.markdown import escape_markdown
from tests.experiments.factories import write_result

NAMES = ["<b>", "a_b%", "=1+1", "$x$", "a|b", "_\\frac{", "[a](b)", "&amp;", "犬"]


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def parse_markdown(markdown):
    return ParsedHtml(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    data = {"classes": [*NAMES, "two\nlines\x1b\udc80"], "domains": dict.fromkeys(NAMES, 5)}
    for method in ("erm", *(f"{name}.py" for name in NAMES)):
        write_result(directory, method, "$x$", 0, 50, curve=[40, 50], **data)
    experiments.report(directory, directory / "report")
    return directory / "report"


def test_html_and_figures_escape_names(report_directory):
    page = ParsedHtml((report_directory / "report.html").read_text())
    assert set(NAMES) <= set(page.texts) and not page.tags & {"b", "script", "link"}
    images = [link.removeprefix("data:image/svg+xml;base64,") for link in page.links if link[0] != "#"]
    assert len(images) == 3
    for image in images:
        texts = set(ElementTree.fromstring(base64.b64decode(image, validate=True)).itertext())
        assert {f"{name}.py" for name in NAMES} <= texts


def test_markdown_escapes_names(report_directory):
    page = parse_markdown((report_directory / "report.md").read_text())
    assert {f"Class: {name}" for name in NAMES} <= set(page.texts) and not page.tags & {"b", "a", "em"}


def test_latex_escapes_names(report_directory):
    text = (report_directory / "table-toys-quick-accuracy.tex").read_text()
    assert all(
        f"{cell}.py &" in text for cell in (r"\textless{}b\textgreater{}", r"a\_b\%", r"\$x\$", "=1+1")
    )


def test_csv_escapes_formulas(report_directory):
    for name in ("summary.csv", "runs.csv", "classes.csv"):
        with (report_directory / name).open(newline="") as file:
            cells = {cell for row in csv.reader(file) for cell in row}
        assert "'=1+1.py" in cells and not any(cell.startswith("=") for cell in cells)
    assert {"<b>", "a_b%", "'=1+1"} <= cells


def test_terminal_escapes_control_characters(report_directory, capsys):
    assert main(["report", str(report_directory.parent), "--no-files"]) == 0
    stdout = capsys.readouterr().out
    assert all(name in stdout for name in NAMES) and r"two\nlines\x1b\udc80" in stdout


def test_random_names_are_escaped():
    generator = random.Random(0)
    for _ in range(300):
        name = "".join(generator.choices("ab1_*`\\|<>[]()!&#;~$%^{}:/-", k=generator.randint(1, 8)))
        cells = parse_markdown(f"| {escape_markdown(name)} | x |\n|---|---|").texts
        assert [cell for cell in cells if cell.strip()] == [name, "x"]
        unescaped = re.sub(r"\\text[a-z]+\{\}|\\[&%$#_{}]|\{[\[*]?\}", "", escape_latex(name))
        assert not set(unescaped) & set("\\&%$#_{}~^<>|[")
