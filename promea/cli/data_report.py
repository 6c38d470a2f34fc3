"""The text and JSON output of `promea data check`."""

import json
import sys
from collections.abc import Iterator, Sequence

from promea.cli.text_tables import format_table
from promea.data.check import DataReport, DomainReport
from promea.data.class_names import normalize_name

# Limits of the text report. The JSON report has every item.
_MAX_LISTED_ITEMS = 5
_MAX_LISTED_CLASSES = 100
_MAX_LISTED_ISSUES = 20


def print_report(report: DataReport, as_json: bool) -> None:
    text = json.dumps(report.to_dict(), indent=2) if as_json else "\n".join(_format_report(report))
    # File names need not be valid in the terminal's encoding, or in any.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _format_report(report: DataReport) -> Iterator[str]:
    readable = {name: domain for name, domain in report.domains.items() if not domain.error}
    header = ["domain", "images", "classes", "train", "val", "test", "unassigned", "bad", "split"]
    rows = [
        [name, d.images, len(d.classes), *d.splits.values(), len(d.bad_files), d.split_origin]
        for name, d in readable.items()
    ]
    yield from [report.path, "", *format_table(header, rows), ""]
    class_names = {normalize_name(name): name for d in reversed(readable.values()) for name in d.classes}
    counts = [{normalize_name(name): count for name, count in d.classes.items()} for d in readable.values()]
    rows = [[class_names[key], *(column.get(key, 0) for column in counts)] for key in sorted(class_names)]
    yield from format_table(["class", *readable], rows[:_MAX_LISTED_CLASSES])
    if len(rows) > _MAX_LISTED_CLASSES:
        yield f"... and {len(rows) - _MAX_LISTED_CLASSES:,} more classes (see --json)"

    for name, domain in report.domains.items():
        if findings := list(_format_findings(domain)):
            yield f"\n{name}"
            yield from (f"  {line}" for line in findings)
    yield from ["", *report.warnings]
    yield from _format_items("Empty directories", report.empty_folders)
    yield from _format_items("Ignored files", report.ignored_files)
    if report.label_issues is not None:
        lines = [f"{x.path}: {x.label}, but looks like {x.suggested_label}" for x in report.label_issues]
        yield from (
            _format_items("Probably wrong labels", lines, _MAX_LISTED_ISSUES)
            if lines
            else ["No label seems wrong."]
        )
    yield "Every image can be read." if report.ok else "Some of the data cannot be read: see above."


def _format_findings(domain: DomainReport) -> Iterator[str]:
    yield from filter(None, [domain.error, domain.not_a_source, *domain.warnings])
    yield from _format_items("Bad files", list(domain.bad_files.values()), limit=len(domain.bad_files))
    sections = {
        "Classes that only other domains have (--class-map matches names)": domain.missing_classes,
        "Groups of duplicates (identical, re-encoded or resized)": _format_groups(domain.duplicates),
        "Of those, in several classes": _format_groups(domain.conflicting_duplicates),
        "Validation images that duplicate a training image and are dropped": domain.validation_twins,
        "Test images that duplicate a training image": domain.test_twins,
    }
    for title, items in sections.items():
        yield from _format_items(title, items)
    if domain.shared_with_other_domains:
        yield f"Images that are also in another domain: {domain.shared_with_other_domains:,}"


def _format_groups(groups: list[list[str]]) -> list[str]:
    return [" = ".join(group[:3]) for group in groups]


def _format_items(title: str, items: Sequence[str], limit: int = _MAX_LISTED_ITEMS) -> Iterator[str]:
    if items:
        yield f"{title}: {len(items):,}"
        yield from (f"  {item}" for item in items[:limit])
    if len(items) > limit:
        yield f"  ... and {len(items) - limit:,} more (see --json)"
