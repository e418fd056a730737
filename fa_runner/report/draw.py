"""Drawing the charts, with one look for each rule."""

import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Bbox

from fa_runner.report.charts import Chart, Line, Panel
from fa_runner.report.rows import Spread
from fa_runner.report.text import typeset

# The palettes of Okabe and Ito and of Paul Tol. Not all colours are distinct to every eye,
# so each rule has its own marker too, and the rules that came later have hollow ones.
LOOKS = {
    "BP": ("#000000", "o", True),
    "FA": ("#0072B2", "s", True),
    "DFA": ("#D55E00", "^", True),
    "sDFA": ("#E69F00", "v", True),
    "DRTP": ("#009E73", "D", True),
    "noisyDFA": ("#CC79A7", "*", True),
    "uSF": ("#56B4E9", "<", True),
    "frSF": ("#332288", ">", True),
    "brSF": ("#44AA99", "p", True),
    "KP": ("#882255", "P", True),
    "WM": ("#999933", "h", True),
    "DKP": ("#AA4499", "X", True),
    "F3": ("#117733", "d", True),
    "NDFA": ("#661100", "^", False),
    "FDFA": ("#EE3377", "s", False),
    "PEPITA": ("#7755EE", "o", False),
    "local": ("#66AA00", "v", False),
    "predsim": ("#225555", "D", False),
    "AugLocal": ("#007766", "8", False),
    "PC": ("#0000CC", "P", False),
    "PCALM": ("#3377FF", "H", False),
    "ePC": ("#9988FF", "8", True),
    "EP": ("#00BBDD", "X", False),
    "DTP": ("#DD0000", "<", False),
    "FF": ("#FF88CC", ">", False),
    "CwComp": ("#885522", "p", False),
    "SoftHebb": ("#00CC44", "*", False),
    "NP": ("#CC00DD", "h", False),
    "MeZO": ("#666677", "d", False),
    "shallow": ("#999999", "x", True),
    "untrained": ("#BBBBBB", "_", True),
}
_OTHER_COLOURS = ("#CC6677", "#DDCC77", "#6699CC", "#997700", "#BBCC33")
_OTHER_MARKERS = ("+", "1", "2", "3", "4", "|")
_DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 4)))


def styles(modes: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """By label, from each label's mode. Lines of one rule differ in their dashes, then in size."""
    own = sorted(set(modes.values()) - set(LOOKS))
    colours = itertools.cycle(_OTHER_COLOURS)
    markers = itertools.cycle(_OTHER_MARKERS)
    looks = LOOKS | {mode: (next(colours), next(markers), True) for mode in own}
    counts = {mode: itertools.count() for mode in modes.values()}
    found = {}
    for label, mode in modes.items():
        colour, marker, filled = looks[mode]
        lap, dashes = divmod(next(counts[mode]), len(_DASHES))
        found[label] = {
            "color": colour,
            "marker": marker,
            "markerfacecolor": colour if filled else "white",
            "markersize": 4 + 2 * lap,
            "linestyle": _DASHES[dashes],
            "linewidth": 1.3 + 0.7 * lap,
        }
    return found


_PLAIN = FuncFormatter(lambda value, _: typeset(f"{value:g}"))
_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 7,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "pdf.fonttype": 42,
}
# In inches: a column of a two-column paper, and the text of a one-column paper.
_ONE_PANEL = 3.25
_SEVERAL_PANELS = 5.5
_MANY_POINTS = 10
# Where a point's name may stand, in printer's points from it. The nearest places come first.
_OFFSETS = sorted(
    itertools.product((*range(5, 200, 8), *range(-5, -200, -8)), range(-96, 97, 4)),
    key=lambda offset: math.hypot(offset[0], 1.3 * offset[1]),
)
_LETTER = 0.062  # a wide estimate of one letter of a legend


def render(chart: Chart) -> dict[str, bytes]:
    """The chart's file by its suffix."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = _draw(chart)
        files = {}
        for suffix in ("png", "pdf"):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=suffix, dpi=200)
            files[suffix] = buffer.getvalue()
    return files


def load_backends() -> None:
    """The first figure takes a second longer than any other."""
    figure = Figure((1, 1))
    figure.text(0, 0, "0")
    with matplotlib.rc_context(_STYLE):
        for suffix in ("png", "pdf"):
            figure.savefig(io.BytesIO(), format=suffix)


def _grid(chart: Chart, width: float) -> tuple[int, float]:
    """How many panels stand side by side, and how high each is."""
    if chart.of_points and any(len(panel.lines) > _MANY_POINTS for panel in chart.panels):
        return 1, 3.3  # their names need room
    count = len(chart.panels)
    has_pairs = chart.of_points or chart.name == "curves"
    columns = min(count, 2 if count <= 6 or has_pairs else 3)
    return columns, min(2.3, 0.5 + 0.55 * width / columns)


def _draw(chart: Chart) -> Figure:
    width = _SEVERAL_PANELS if len(chart.panels) > 1 else _ONE_PANEL
    columns, panel_height = _grid(chart, width)
    rows = math.ceil(len(chart.panels) / columns)
    labels = {line.label: line.mode for panel in chart.panels for line in panel.lines}
    names = [textwrap.fill(label[:120], int(width / _LETTER) - 9) for label in labels]
    longest = max(len(line) for name in names for line in name.splitlines())
    across = max(1, min(len(names), int(width / (_LETTER * longest + 0.45))))
    legend_lines = 0 if chart.of_points else sum(name.count("\n") + 1 for name in names) / across
    height = rows * panel_height + 0.15 * math.ceil(legend_lines) + 0.15
    figure = Figure((width, height), layout="constrained")
    by_label = styles(labels)
    handles = {}
    for index, panel in enumerate(chart.panels):
        first = figure.axes[0] if chart.of_angles and index else None
        axes = figure.add_subplot(rows, columns, index + 1, sharey=first)
        letters = int((width / columns - 0.5) / _LETTER)
        texts = (panel.title[:90], panel.x_label or chart.x_label, panel.y_label)
        title, x_label, y_label = (textwrap.fill(text, letters) for text in texts)
        axes.set(title=title, xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.25)
        null_at = _x_axis(axes, chart, panel)
        _y_axis(axes, chart, panel)
        shade = min(0.18, 1.2 / len(panel.lines))  # many bands would hide their lines
        for line in panel.lines:
            handles[line.label] = _plot(axes, chart, line, by_label[line.label], shade, null_at)
    if not chart.of_points:
        # A legend is filled column by column, but read row by row.
        order = sorted(range(len(names)), key=lambda index: index % across)
        shown = [handles[list(labels)[index]] for index in order]
        names = [names[index] for index in order]
        figure.legend(
            shown, names, loc="outside lower center", ncols=across, frameon=False, columnspacing=1
        )
    figure.draw_without_rendering()
    if any([_separate_ticks(axes) for axes in figure.axes]):  # noqa: C419
        figure.draw_without_rendering()
    figure.set_layout_engine("none")  # both formats keep this one
    if chart.of_points:
        for axes, panel in zip(figure.axes, chart.panels, strict=True):
            _name_points(axes, panel, by_label)
    return figure


def _name_points(axes: Axes, panel: Panel, by_label: Mapping[str, Mapping[str, Any]]) -> None:
    """Each name takes the nearest place that is free, and a line leads to one that lies far off."""
    points = [(x, spread.mean) for line in panel.lines for x, spread in line.points]
    pixels = axes.transData.transform(points)
    unit = axes.figure.dpi / 72
    taken = [Bbox([at, at]).padded(3 * unit) for at in pixels]
    frame = axes.get_window_extent()
    for line, point, (x, y) in zip(panel.lines, points, pixels, strict=True):
        colour = by_label[line.label]["color"]
        text = axes.text(*point, line.label[:60], fontsize=6.5, va="center", color=colour)
        size = text.get_window_extent()
        for dx, dy in _OFFSETS:
            left = x + dx * unit - (size.width if dx < 0 else 0)
            box = Bbox.from_bounds(left, y + dy * unit - size.height / 2, size.width, size.height)
            is_inside = frame.contains(box.x0, box.y0) and frame.contains(box.x1, box.y1)
            if is_inside and not box.count_overlaps(taken):
                break
        else:
            dx, dy = _OFFSETS[0]
        taken.append(box.padded(0.5 * unit))
        end = axes.transData.inverted().transform((x + dx * unit, y + dy * unit))
        text.set(position=end, ha="right" if dx < 0 else "left")
        if math.hypot(dx, dy) > 8:
            leader = Line2D(*zip(point, end, strict=True), color=colour, linewidth=0.4, alpha=0.6)
            axes.add_artist(leader)


def _separate_ticks(axes: Axes) -> bool:
    """Turns x labels that collide, and hides those that still do. True if any has changed."""
    labels = [label for label in axes.get_xticklabels() if label.get_text()]
    boxes = [label.get_window_extent().padded(1.5) for label in labels]
    if not any(a.overlaps(b) for a, b in itertools.pairwise(boxes)):
        return False
    last = -math.inf
    for label, box in zip(labels, boxes, strict=True):
        middle = (box.x0 + box.x1) / 2
        label.set(rotation=90, visible=middle - last > 1.1 * box.height)
        last = middle if label.get_visible() else last
    return True


def _plot(
    axes: Axes, chart: Chart, line: Line, style: dict[str, Any], shade: float, null_at: float
) -> Any:
    if line.level:
        axes.axhspan(*_band(axes, line.level), color=style["color"], alpha=shade, linewidth=0)
        without_marker: dict[str, Any] = style | {"marker": ""}
        return axes.axhline(line.level.mean, **without_marker)
    xs = [x for x, _ in line.points]
    means = [spread.mean for _, spread in line.points]
    every = max(1, len(xs) // 8) if chart.x_label == "epoch" else 1
    if chart.name == "probes" and line.mode == "shallow":
        style = style | {"linestyle": "--"}
    if chart.of_points:  # where many rules stand on backprop's point
        style = style | {"linestyle": "none", "zorder": 2 + (line.mode == "BP")}
    (handle,) = axes.plot(xs, means, markevery=every, **style)
    lows, highs = zip(*(_band(axes, spread) for _, spread in line.points), strict=True)
    axes.fill_between(xs, lows, highs, color=style["color"], alpha=shade, linewidth=0)
    if len(xs) == 1:
        axes.vlines(xs, lows, highs, color=style["color"], alpha=0.4)
    if line.apart:
        axes.plot([null_at], [line.apart.mean], **style)
        axes.vlines(null_at, *_band(axes, line.apart), color=style["color"], alpha=0.4)
    for x, spread in (*line.points, (None, line.apart)):
        if spread and (symbols := line.marks.get(x)):
            point = (null_at if x is None else x, spread.mean)
            axes.annotate(symbols, point, (3, 3), textcoords="offset points", color=style["color"])
    return handle


def _band(axes: Axes, spread: Spread) -> tuple[float, float]:
    """A log axis has no room for 0, so there a band stops at the lowest seed."""
    low, high = (spread.mean + sign * (spread.deviation or 0) for sign in (-1, 1))
    if axes.get_yscale() == "log":
        low = max(low, spread.least if spread.least > 0 else spread.mean)
    return low, high


def _x_axis(axes: Axes, chart: Chart, panel: Panel) -> float:
    """Gives the place of null: one step beyond the last value."""
    xs = sorted({x for line in panel.lines for x, _ in line.points})
    if chart.x_axis == "count":
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1, steps=[1, 2, 5]))
        return xs[-1]
    null_at = xs[-1] + ((xs[-1] - xs[0]) / 4 or abs(xs[-1]) or 1)
    ticks = xs
    if not panel.ticks and xs[0] > 0 and xs[-1] >= 8 * xs[0]:
        axes.set_xscale("log")
        null_at = xs[-1] * (xs[-1] / xs[0]) ** 0.25
    axes.xaxis.set_minor_locator(NullLocator())
    if not panel.ticks and (len(xs) > 7 or chart.x_axis == "amounts"):
        # Such values are no grid, so round ones are easier to read.
        steps = (1,) if xs[-1] > 100 * xs[0] else (1, 2, 5)
        locator = LogLocator(subs=steps) if axes.get_xscale() == "log" else MaxNLocator(5)
        ticks = [x for x in locator.tick_values(xs[0], xs[-1]) if xs[0] <= x <= xs[-1]] or xs
    number = EngFormatter(sep="") if chart.x_axis == "amounts" else _PLAIN
    names = [panel.ticks[int(x)] if panel.ticks else number(x) for x in ticks]
    if any(line.apart for line in panel.lines):
        ticks = [*ticks, null_at]
        names = [*names, panel.unset]
    axes.set_xticks(ticks, names)
    return null_at


def _y_axis(axes: Axes, chart: Chart, panel: Panel) -> None:
    spreads = [spread for line in panel.lines for _, spread in line.points]
    spreads += [spread for line in panel.lines for spread in (line.apart, line.level) if spread]
    means = [spread.mean for spread in spreads]
    widest = 5 if chart.name == "curves" else 100  # a first epoch's loss would flatten the rest
    if panel.may_be_log and min(means) > 0 and max(means) > widest * min(means):
        axes.set_yscale("log")
        if max(means) <= 100 * min(means):
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(_PLAIN)
        axes.yaxis.set_minor_locator(NullLocator())
    if chart.of_points:
        axes.margins(0.12)
    if chart.of_angles:
        axes.axhline(90, color="#999999", linewidth=0.8, linestyle=":")
