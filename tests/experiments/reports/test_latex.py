"""The tables for a paper, and their compilation."""

import re
import shutil
import subprocess

import pytest

from promea import PromeaError, experiments
from promea.cli import main
from promea.experiments.reports.method_names import PUBLISHED_NAMES, get_citation_key
from promea.methods.registry import METHODS
from tests.experiments.factories import write_result

requires_latex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext"
)
ACCURACIES = {"erm": 50, "mad": 45, "promea": 60, "a_b%<[.py": 55}
FOLDS = ("art+photo", "art+sketch", "photo+sketch")


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    for method, accuracy in ACCURACIES.items():
        modes = {"gate": 0, "off": -1} if method == "promea" else None
        for index, source in enumerate(("art", "photo", *FOLDS)):
            for seed in (0, 1):
                score = accuracy + seed + index
                write_result(directory, method, source, seed, score, modes=modes, curve=[9, score])
    for alpha in (0, 0.001, 0.1):
        write_result(directory, "promea", "art", 0, 58, changes={"options.alpha": alpha})
    assert main(["report", str(directory), "--names", "a_b%<[.py=Ours & co", "art=Paintings"]) == 0
    return directory / "report"


def compile_document(directory, name):
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", name]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    return subprocess.check_output(["pdftotext", "-layout", f"{name}.pdf", "-"], cwd=directory, text=True)


def test_table_has_ranks_names_and_no_bookkeeping(report_directory):
    text = (report_directory / "table-toys-quick-leave-one-domain-out-accuracy.tex").read_text()
    assert (
        r"\multicolumn{3}{c}{Target}" in text
        and r"\label{tab:toys-quick-leave-one-domain-out-accuracy}" in text
    )
    assert r"Method & Paintings & Photo & Sketch & Mean & Gain over ERM \\" in text
    assert r"ProMEA~\cite{promea:promea} & \textbf{64.5} $\pm$ 0.7 &" in text
    assert r"Ours \& co & \underline{59.5}" in text and "$-$5.0" in text
    assert r"MAD\textsuperscript{\dag}" in text and "gate for ProMEA" in text
    assert not re.search("Seeds|Pairs|Copies|Views|Notes|sweep", text)
    assert r"{c}{Source}" in (report_directory / "table-toys-quick-accuracy.tex").read_text()
    assert r"{c}{From Paintings}" in (report_directory / "table-toys-quick-pivot.tex").read_text()


def test_bibliography_has_every_cited_method(report_directory):
    assert set(METHODS) <= set(PUBLISHED_NAMES)
    keys = re.findall(r"@\w+\{(.*),", (report_directory / "references.bib").read_text())
    assert set(keys) == set(map(get_citation_key, PUBLISHED_NAMES)) - {None}


def test_unknown_name_is_rejected(report_directory):
    with pytest.raises(PromeaError, match="names has 'cartoon'"):
        experiments.report(report_directory.parent, names={"cartoon": "Cartoons"})


@requires_latex
@pytest.mark.parametrize("preamble", ["", r"\usepackage{booktabs,graphicx}"])
def test_tables_compile_with_input_alone(report_directory, tmp_path, preamble):
    inputs = "".join(rf"\input{{{path}}}\clearpage" for path in sorted(report_directory.glob("table-*.tex")))
    source = rf"\documentclass[twocolumn]{{article}}{preamble}\begin{{document}}{inputs}\end{{document}}"
    (tmp_path / "paper.tex").write_text(source)
    text = compile_document(tmp_path, "paper")
    assert "Ours & co" in text and "\N{MINUS SIGN}5.0" in text


@requires_latex
def test_report_compiles_with_figures_and_citations(report_directory, tmp_path):
    directory = shutil.copytree(report_directory, tmp_path / "report")
    compile_document(directory, "report")
    subprocess.run(["bibtex", "report"], cwd=directory, check=True, capture_output=True)
    text = compile_document(directory, "report")
    assert "Statistical Learning Theory" in text and "Target accuracy (%)" in text
