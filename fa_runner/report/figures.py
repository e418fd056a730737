"""Drawing the charts."""

import io
import itertools
import math
import warnings
import zlib
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from fa_runner.report.series import Chart, Panel

# The palettes of Okabe and Ito and of Paul Tol. No fourteen colours are distinct to every eye,
# so the lines have markers too.
_LOOKS = {
    "BP": ("#000000", "o"),
    "FA": ("#0072B2", "s"),
    "DFA": ("#D55E00", "^"),
    "sDFA": ("#E69F00", "v"),
    "DRTP": ("#009E73", "D"),
    "shallow": ("#999999", "x"),
    "noisyDFA": ("#CC79A7", "*"),
    "uSF": ("#56B4E9", "<"),
    "frSF": ("#332288", ">"),
    "brSF": ("#44AA99", "p"),
    "KP": ("#882255", "P"),
    "WM": ("#999933", "h"),
    "DKP": ("#AA4499", "X"),
    "F3": ("#117733", "d"),
}
_OTHER_COLOURS = ("#CC6677", "#DDCC77", "#661100", "#6699CC")
_DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 4)))
_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "pdf.fonttype": 42,
}


def render(chart: Chart) -> dict[str, bytes]:
    """The chart's file by its suffix."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = _draw(chart)
        files = {}
        for suffix in ("png", "pdf"):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=suffix, dpi=130)
            figure.set_layout_engine("none")  # the second format can keep the first one's
            files[suffix] = buffer.getvalue()
    return files


def _draw(chart: Chart) -> Figure:
    columns = min(len(chart.panels), 4 if len(chart.panels) > 4 else 2)
    rows = math.ceil(len(chart.panels) / columns)
    labels = {line.label: line.mode for panel in chart.panels for line in panel.lines}
    legend_width = 0.7 + 0.07 * min(60, max(map(len, labels)))
    size = (3.9 * columns + legend_width, max(2.9 * rows, 0.19 * len(labels) + 0.3))
    figure = Figure(size, layout="constrained")
    dashes = {mode: itertools.cycle(_DASHES) for mode in labels.values()}
    styles = {label: _style(mode, next(dashes[mode])) for label, mode in labels.items()}
    handles = {}
    for index, panel in enumerate(chart.panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        for line in panel.lines:
            xs, means = [x for x, _ in line.points], [s.mean for _, s in line.points]
            style = styles[line.label]
            (handles[line.label],) = axes.plot(xs, means, markevery=max(1, len(xs) // 8), **style)
            bands = [
                (s.mean - (s.deviation or 0), s.mean + (s.deviation or 0)) for _, s in line.points
            ]
            lows, highs = zip(*bands, strict=True)
            axes.fill_between(xs, lows, highs, color=style["color"], alpha=0.18, linewidth=0)
        _label(axes, chart, panel)
    names = [label[:60] for label in handles]
    figure.legend(list(handles.values()), names, loc="outside right upper", frameon=False)
    return figure


def _style(mode: str, dashes: Any) -> dict[str, Any]:
    other = _OTHER_COLOURS[zlib.crc32(mode.encode()) % len(_OTHER_COLOURS)]
    colour, marker = _LOOKS.get(mode, (other, "+"))
    return {
        "color": colour,
        "marker": marker,
        "markersize": 3.5,
        "linestyle": dashes,
        "linewidth": 1.3,
    }


def _label(axes: Axes, chart: Chart, panel: Panel) -> None:
    axes.set(title=panel.title[:70], xlabel=chart.x_label, ylabel=panel.y_label)
    axes.grid(alpha=0.25)
    plain = FuncFormatter(lambda value, _: f"{value:g}")
    xs = sorted({x for line in panel.lines for x, _ in line.points})
    means = [spread.mean for line in panel.lines for _, spread in line.points]
    if chart.is_sweep:
        if xs[0] > 0 and xs[-1] >= 8 * xs[0]:
            axes.set_xscale("log")
        axes.set_xticks(xs[:: math.ceil(len(xs) / 7)])
        axes.xaxis.set_major_formatter(plain)
        axes.xaxis.set_minor_locator(NullLocator())
    if panel.y_label.endswith("loss") and min(means) > 0 and max(means) > 100 * min(means):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(plain)
        axes.yaxis.set_minor_locator(NullLocator())
    if chart.name == "angles":
        axes.axhline(90, color="#999999", linewidth=0.8, linestyle=":")
        axes.set_ylim(-3, max(100, max(means) + 5))
