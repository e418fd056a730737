"""What each figure shows, as plain numbers: curves, angles, and scores against a swept key."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fa_runner.report.captions import COUNTED, legend_of_marks, uncounted_memory
from fa_runner.report.comparison import Comparison
from fa_runner.report.layout import columns_of, swept_keys, varied
from fa_runner.report.names import RULE
from fa_runner.report.rows import Group, Spread, grouped
from fa_runner.report.words import value_in_words
from fa_runner.store.format import MODES

MOST_PANELS = 16
MOST_LINES = len(MODES)


@dataclass
class Line:
    mode: str
    label: str
    points: list[tuple[float, Spread]]
    apart: Spread | None = None  # at the value null, which has no place on the axis
    level: Spread | None = None  # for a rule on which the axis has no effect
    marks: dict[float | None, str] = field(default_factory=dict)  # the symbols at each place


@dataclass
class Panel:
    title: str
    y_label: str
    lines: list[Line]
    ticks: list[str] | None = None  # names for x = 0, 1, 2, …
    may_be_log: bool = False
    x_label: str | None = None  # in place of the chart's
    unset: str = "none"  # the name of the value null


@dataclass
class Chart:
    name: str
    caption: str
    x_label: str
    x_axis: Literal["count", "values", "amounts"] = "count"
    of_angles: bool = False
    of_points: bool = False  # each line is one point, with its name beside it
    panels: list[Panel] = field(default_factory=list)


class Panels:
    """Shares a comparison's rows out among panels, and names the lines within those."""

    def __init__(self, comparison: Comparison, on_axis: Sequence[str] = ()) -> None:
        """`on_axis` are the keys that change along a line."""
        self._comparison = comparison
        self.on_axis = on_axis
        self._marks = {row.group: row.marks for row in comparison.rows}
        # A sweep of one rule fits into one panel. That of several gets a panel for each value.
        swept = [key for key in swept_keys(comparison) if self._rules_with(key) > 1]
        self._keys = [key for key in (*comparison.task_keys, *swept) if key not in on_axis]
        others = comparison.other_keys
        self._of_lines = [RULE, *(key for key in others if key not in (*self._keys, *on_axis))]

    def _rules_with(self, key: str) -> int:
        return len({group.mode for group in self._comparison.groups if not group.ignores(key)})

    def of(
        self, chart: Chart, groups: list[Group], most: int = MOST_LINES
    ) -> Iterator[tuple[str, list[Group]]]:
        """The title and the groups of each panel. The caption says if any are left out."""
        names = self._comparison.names
        finished = [group for group in groups if group.finished]
        panels = [
            column
            for alike in grouped(finished, lambda group: group.metric)
            for column in columns_of(alike, self._keys)
        ]
        panels.sort(key=lambda members: names.order(members[0], self._keys))
        if len(panels) > MOST_PANELS or any(len(members) > most for members in panels):
            chart.caption += f" At most {MOST_PANELS} panels and {MOST_LINES} lines are drawn."
        for members in panels[:MOST_PANELS]:
            title = names.of(members[0], varied(self._keys, finished) or self._keys)
            yield title, sorted(members, key=finished.index)[:most]

    def label(self, group: Group) -> str:
        """A line of one row has the symbols of that row's marks."""
        name = self._comparison.names.of(group, self._of_lines)
        return name if self.on_axis else name + self.symbols(group)

    def symbols(self, group: Group) -> str:
        return "".join(mark.kind.symbol for mark in self._marks.get(group, ()))


_ROUNDING = 0.5  # degrees between two equal gradients in low precision


def charts(comparison: Comparison) -> list[Chart]:
    panels = Panels(comparison)
    kinds = (_learning_curves, _angles, _angle_by_depth, _probes, _by_cost)
    found = [kind(comparison.groups, panels) for kind in kinds]
    found += filter(_has_a_course, score_charts(comparison))
    for chart in found:
        chart.caption = f"{chart.caption} {legend_of_marks(comparison)}".strip()
        for panel in chart.panels:
            panel.lines = [line for line in panel.lines if line.points or line.level]
        chart.panels = [p for p in chart.panels if any(line.points for line in p.lines)]
    return [chart for chart in found if chart.panels]


def _has_a_course(chart: Chart) -> bool:
    lines = (line for panel in chart.panels for line in panel.lines)
    return any(len(line.points) + bool(line.apart) > 1 for line in lines)


def _over_time(panels: Panels, group: Group, key: str) -> Line:
    records = [r for run in group.finished for r in run.metrics if r.get(key) is not None]
    points = [
        (alike[0]["epoch"], spread)
        for alike in grouped(sorted(records, key=lambda r: r["epoch"]), lambda r: r["epoch"])
        if (spread := Spread.of(record[key] for record in alike))
    ]
    return Line(group.mode, panels.label(group), points)


def _learning_curves(every: list[Group], panels: Panels) -> Chart:
    chart = Chart("curves", "Learning curves. Bands are ± one deviation over seeds.", "epoch")
    for task, groups in panels.of(chart, every):
        score = groups[0].metric
        for key, label, falls in (
            ("train/loss", "training loss", True),
            (f"test/{score.name}", f"test {score.label}", not score.higher_is_better),
        ):
            lines = [_over_time(panels, group, key) for group in groups]
            chart.panels.append(Panel(task, label, lines, may_be_log=falls))
    return chart


def _hidden_layers(group: Group) -> list[str]:
    """This group's hidden layers. The same name may be the output layer of another group."""
    result = group.finished[0].result
    return [layer for layer in result["angles"] if layer not in result["output_layers"]]


def _unlike_backprop(groups: list[Group]) -> list[Group]:
    """The groups that have angles worth drawing. Backprop's would be a flat line at 0°."""
    angles = ((group, angle.mean) for group in groups if (angle := group.angle("gradient")))
    return [group for group, mean in angles if group.mode != "BP" or mean > _ROUNDING]


def _angles(every: list[Group], panels: Panels) -> Chart:
    caption = "The angle between each hidden layer's gradient and backprop's; 90° is chance."
    chart = Chart("angles", caption, "epoch", of_angles=True)
    tasks = list(panels.of(chart, _unlike_backprop(every)))
    for task, groups in tasks:
        layers = list(dict.fromkeys(layer for group in groups for layer in _hidden_layers(group)))
        room = max(1, MOST_PANELS // len(tasks))
        if len(layers) > room:
            chart.caption = f"{caption} Of a deep network, {room} evenly spaced layers are drawn."
            layers = [layers[round(i * (len(layers) - 1) / max(1, room - 1))] for i in range(room)]
        for layer in layers:
            having = [group for group in groups if layer in _hidden_layers(group)]
            lines = [_over_time(panels, g, f"angle/gradient/{layer}") for g in having]
            chart.panels.append(Panel(f"{task}: {layer}", "angle (°)", lines))
    return chart


def _angle_by_depth(every: list[Group], panels: Panels) -> Chart:
    caption = "The angle to backprop's gradient at the end of training, layer by layer."
    chart = Chart("angle-by-depth", caption, "hidden layer, from the input", of_angles=True)
    for task, groups in panels.of(chart, _unlike_backprop(every)):
        lines = []
        for group in groups:
            angles = [run.result["angles"] for run in group.finished]
            points: list[tuple[float, Spread]] = [
                (depth, spread)
                for depth, layer in enumerate(_hidden_layers(group), start=1)
                if (spread := Spread.of(a.get(layer, {}).get("gradient") for a in angles))
            ]
            lines.append(Line(group.mode, panels.label(group), points))
        if any(len(line.points) > 1 for line in lines):
            chart.panels.append(Panel(task, "angle to backprop (°)", lines))
    return chart


_PROBED = {
    "score": "linear probe's score",
    "rank": "effective rank",
    "dead": "share of dead units",
    "cka": "CKA with backprop",
}


def _probes(every: list[Group], panels: Panels) -> Chart:
    chart = Chart("probes", "What each tap holds, on the test set.", "tap, from the input")
    probed = [group for group in every if any(run.probes for run in group.finished)]
    for task, groups in panels.of(chart, probed):
        for key, label in _PROBED.items():
            lines = []
            for group in groups:
                runs = [run.probes for run in group.finished if run.probes]
                points: list[tuple[float, Spread]] = [
                    (depth, spread)
                    for depth, tap in enumerate(runs[0], start=1)
                    if (spread := Spread.of(taps.get(tap, {}).get(key) for taps in runs))
                ]
                lines.append(Line(group.mode, panels.label(group), points))
            chart.panels.append(Panel(task, label, lines))
    has_floor = any(group.mode == "shallow" for group in probed)
    if has_floor:
        chart.caption += " Shallow's layers are untrained, and are the floor."
    return chart


def _by_cost(every: list[Group], panels: Panels) -> Chart:
    caption = f"The test score against cost. {COUNTED} {uncounted_memory(every)}"
    chart = Chart("score-by-cost", caption.strip(), "", "amounts", of_points=True)
    axes = {"FLOPs per sample": "flops", "memory of a step (bytes)": "step_bytes"}
    for task, groups in panels.of(chart, [group for group in every if group.cost]):
        for label, key in axes.items():
            counted = [group for group in groups if key in group.cost]
            if len(counted) < 2:
                continue
            scored = ((group, score) for group in counted if (score := group.score("test")))
            lines = [Line(g.mode, panels.label(g), [(g.cost[key], score)]) for g, score in scored]
            metric = groups[0].metric
            falls = not metric.higher_is_better
            chart.panels.append(Panel(task, f"test {metric.label}", lines, None, falls, label))
    return chart


Place = Callable[[Group], float | None]


def score_charts(comparison: Comparison) -> list[Chart]:
    keys = [*comparison.naming, *comparison.tuned]
    return [*(_by_key(comparison, key) for key in keys), _by_parameters(comparison)]


def _by_key(comparison: Comparison, key: str) -> Chart:
    # A tuned key is shown on the validation set, so that nobody picks it by the test score.
    if key in comparison.tuned:
        split = "val"
        name = "validation"
        groups = [rival.on(row.shared_seeds) for row in comparison.rows for rival in row.rivals]
    else:
        split = "test"
        name = "test"
        groups = comparison.groups
    groups = [g for g in groups if g.score(split)]
    groups = [g for g in groups if g.ignores(key) or _has_place(g.settings.get(key, ""))]
    words = comparison.names.key(key)
    chart = Chart(f"score-by-{key}", f"The {name} score against the {words}.", words, "values")
    panels = Panels(comparison, [key])
    for task, members in panels.of(chart, groups, most=len(groups)):
        heeding = [group for group in members if not group.ignores(key)]
        values = {group.settings[key] for group in heeding}
        # Lists of sizes stand side by side, from the smallest to the largest.
        lists = sorted((value for value in values if isinstance(value, str)), key=_size)
        if lists and len(lists) < len(values - {None}):
            continue
        places: dict[Any, Any] = {v: lists.index(v) if v in lists else v for v in values}
        place = {group: places[group.settings[key]] for group in heeding}.get
        metric = members[0].metric
        panel = Panel(task, f"{name} {metric.label}", _lines(panels, members, place, split))
        panel.ticks = [value_in_words(key, value) for value in lists] or None
        panel.may_be_log = not metric.higher_is_better
        panel.unset = value_in_words(key, None)
        chart.panels.append(panel)
    if any(line.level for panel in chart.panels for line in panel.lines):
        chart.caption += " A level line without markers is a rule on which that has no effect."
    return chart


def _by_parameters(comparison: Comparison) -> Chart:
    caption = "The test score against the size of the model."
    chart = Chart("score-by-parameters", caption, "parameters", "amounts")
    groups = [group for group in comparison.groups if group.figure("parameters")]
    by_model = [key for key in comparison.naming if key.startswith("model.")]
    # An option that leaves the size as it is, such as dropout, keeps its own line.
    sizing = [key for key in by_model if _changes_size(key, by_model, groups)]
    if {"model.width", "model.depth"} <= set(sizing):
        sizing.remove("model.width")  # so that each width has a line
    panels = Panels(comparison, sizing)
    for task, members in panels.of(chart, groups, most=len(groups)) if sizing else ():
        lines = _lines(panels, members, _parameters, "test")
        chart.panels.append(Panel(task, f"test {members[0].metric.label}", lines))
    return chart


def _parameters(group: Group) -> float:
    return next(r.result["parameters"] for r in group.finished if r.result.get("parameters"))


def _changes_size(key: str, keys: list[str], groups: list[Group]) -> bool:
    others = ["data", *(other for other in keys if other != key)]
    alike = grouped(groups, lambda group: tuple(map(group.settings.get, others)))
    return any(len(set(map(_parameters, members))) > 1 for members in alike)


def _lines(panels: Panels, groups: list[Group], place: Place, split: str) -> list[Line]:
    """`place` is None for the value null, and for a rule that has no such value."""
    lines = []
    for alike in grouped(groups, panels.label):
        scores = {place(same[0]): _best(same, split) for same in grouped(alike, place)}
        line = Line(alike[0].mode, panels.label(alike[0]), [])
        line.marks = {place(group): panels.symbols(group) for group in alike}
        if any(map(alike[0].ignores, panels.on_axis)) and None in scores:
            line.level = scores[None]
            line.label += line.marks.pop(None)
        else:
            placed = ((x, score) for x, score in scores.items() if x is not None)
            line.points = sorted(placed, key=lambda point: point[0])
            line.apart = scores.get(None)
        lines.append(line)
    return lines[:MOST_LINES]


def _best(groups: list[Group], split: str) -> Spread:
    """The best score among groups that differ in another tuned key."""
    scores = [score for group in groups if (score := group.score(split))]
    return max(scores, key=lambda score: groups[0].metric.merit(score.mean))


def _has_place(value: Any) -> bool:
    is_sizes = isinstance(value, str) and re.fullmatch(r"\[(\d+(,\d+)*)?\]", value)
    return value is None or type(value) in (int, float) or bool(is_sizes)


def _size(text: str) -> tuple[int, int]:
    sizes = json.loads(text)
    return sum(sizes), len(sizes)
