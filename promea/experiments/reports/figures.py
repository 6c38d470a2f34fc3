"""Render a report's figures. pyplot is not used, so the host's matplotlib backend is unchanged."""

import io
import math
import warnings

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from promea.experiments.reports.document import DotPlot, LinePlot, escape_unprintable

RC_PARAMS = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "0.92",
    "axes.axisbelow": True,
    # The browser renders the text, so it has glyphs for every script and is selectable.
    "svg.fonttype": "none",
    "svg.hashsalt": "promea",
    "pdf.fonttype": 42,
}
METADATA_WITHOUT_DATE = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
LINE_STYLES = ("-", ":", "-.")
COLUMN_WIDTH_INCHES = 3.3
MAX_LABEL_LENGTH = 32
# An axis is logarithmic if its positive values span this ratio.
MIN_LOG_RATIO = 50


def render_figure(plot: DotPlot | LinePlot, name: str) -> dict[str, bytes]:
    """Return the files `name`.svg and `name`.pdf. Equal plots give equal bytes."""
    files = {}
    with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = _draw_dot_plot(plot) if isinstance(plot, DotPlot) else _draw_line_plot(plot)
        for extension, metadata in METADATA_WITHOUT_DATE.items():
            figure.savefig(buffer := io.BytesIO(), format=extension, metadata=metadata)
            figure.set_layout_engine("none")
            files[f"{name}.{extension}"] = buffer.getvalue()
    return files


def _draw_dot_plot(plot: DotPlot) -> Figure:
    figure = Figure(figsize=(COLUMN_WIDTH_INCHES, 0.7 + 0.2 * len(plot.samples)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="0.3", linewidth=0.8)
    for y, (_, sample) in enumerate(plot.samples):
        axes.plot(sample.values, [y] * len(sample.values), "|", color="0.55")
        if interval := sample.confidence_interval:
            axes.plot(interval, [y, y], color="C0", linewidth=2)
        if sample.mean is not None:
            axes.plot(sample.mean, y, "o", color="C0", markersize=4)
    axes.set_yticks(range(len(plot.samples)), [_format_label(label) for label, _ in plot.samples])
    axes.set(ylim=(len(plot.samples) - 0.5, -0.5))
    figure.supxlabel(_format_label(plot.x_label, 2 * MAX_LABEL_LENGTH), fontsize="medium")
    return figure


def _draw_line_plot(plot: LinePlot) -> Figure:
    """Draw each series as a line through its means, in a band of one standard deviation."""
    labels = [_format_label(series.label) for series in plot.series]
    column_count = 1 if max(map(len, labels)) > MAX_LABEL_LENGTH // 2 + 4 else 2
    height = 2.1 + 0.17 * math.ceil((len(labels) + 1) / column_count)
    figure = Figure(figsize=(COLUMN_WIDTH_INCHES, height), layout="constrained")
    axes, handles = figure.subplots(), []
    for index, series in enumerate(plot.series):
        style_index, color_index = divmod(index, 10)
        style, color = LINE_STYLES[style_index % len(LINE_STYLES)], f"C{color_index}"
        means = np.array([sample.mean for sample in series.y], float)  # None becomes NaN
        stds = np.array([sample.std or 0 for sample in series.y])
        axes.fill_between(series.x, means - stds, means + stds, color=color, alpha=0.15, linewidth=0)
        handles += axes.plot(series.x, means, marker=".", color=color, linestyle=style)
        if series.baseline is not None:
            axes.axhline(series.baseline, color=color, linestyle="--", linewidth=0.8)
    if any(series.baseline is not None for series in plot.series):
        handles.append(Line2D([], [], color="0.3", linestyle="--", linewidth=0.8))
        labels.append(_format_label(plot.baseline_label))
    xs = sorted({x for series in plot.series for x in series.x})
    positive = [x for x in xs if x > 0]
    if len(xs) < 10 and positive and positive[-1] >= MIN_LOG_RATIO * positive[0]:
        axes.set_xscale("symlog", linthresh=positive[0], linscale=0.5)
        axes.set_xticks(xs, [f"{x:g}" for x in xs])
        axes.autoscale_view()
    axes.set(xlabel=_format_label(plot.x_label), ylabel=plot.y_label)
    figure.legend(handles, labels, loc="outside upper center", ncols=column_count, frameon=False)
    return figure


def _format_label(text: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    text, half_length = escape_unprintable(text), max_length // 2
    return text if len(text) <= max_length else f"{text[:half_length]}…{text[-half_length:]}"
