"""What each figure shows, as plain numbers: curves, angles, and scores against a swept key."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fa_runner.report.captions import COUNTED, legend_of_marks, named
from fa_runner.report.comparison import Comparison
from fa_runner.report.rows import Group, Spread, grouped
from fa_runner.report.text import display_name, title

MOST_PANELS, MOST_LINES = 16, 28
TASK_KEYS = ("dataset.name", "model.name", "data")


@dataclass
class Line:
    mode: str
    label: str
    points: list[tuple[float, Spread]]
    apart: Spread | None = None  # at the value null, which has no place on the axis


@dataclass
class Panel:
    title: str
    y_label: str
    lines: list[Line]
    ticks: list[str] | None = None  # names for x = 0, 1, 2, …
    may_be_log: bool = False
    x_label: str | None = None  # in place of the chart's


@dataclass
class Chart:
    name: str
    caption: str
    x_label: str
    x_axis: Literal["count", "values", "amounts"] = "count"
    of_angles: bool = False
    panels: list[Panel] = field(default_factory=list)

    def tasks(
        self, groups: list[Group], keys: tuple[str, ...] = TASK_KEYS, most: int = MOST_LINES
    ) -> Iterator[tuple[str, list[Group]]]:
        """The title and the groups of each panel. The caption says if any are left out."""
        tasks = grouped(
            (group for group in groups if group.finished),
            lambda group: (group.metric, *map(group.settings.get, keys)),
        )
        if len(tasks) > MOST_PANELS or any(len(members) > most for members in tasks):
            self.caption += f" At most {MOST_PANELS} panels and {MOST_LINES} lines are drawn."
        for members in tasks[:MOST_PANELS]:
            names = [display_name(k, members[0].settings[k]) for k in keys if k != "data"]
            yield ", ".join(names), members[:most]


def legend(comparison: Comparison, group: Group, *leaving_out: str) -> str:
    """A line of one row has the symbols of that row's marks."""
    rows = [] if leaving_out else [row for row in comparison.rows if row.group is group]
    symbols = "".join(mark.kind.symbol for row in rows for mark in row.marks)
    return named(comparison, group, *TASK_KEYS, *leaving_out) + symbols


_ROUNDING = 0.5  # degrees between two equal gradients in low precision


def charts(comparison: Comparison) -> list[Chart]:
    found = [_learning_curves(comparison), _angles(comparison), _angle_by_depth(comparison)]
    found += [_probes(comparison), _by_cost(comparison)]
    for chart in found:
        chart.caption = f"{chart.caption} {legend_of_marks(comparison)}".strip()
    found += score_charts(comparison)
    for chart in found:
        for panel in chart.panels:
            panel.lines = [line for line in panel.lines if line.points]
        chart.panels = [panel for panel in chart.panels if panel.lines]
    return [chart for chart in found if chart.panels]


def _over_time(comparison: Comparison, group: Group, key: str) -> Line:
    records = [r for run in group.finished for r in run.metrics if r.get(key) is not None]
    points = [
        (alike[0]["epoch"], spread)
        for alike in grouped(sorted(records, key=lambda r: r["epoch"]), lambda r: r["epoch"])
        if (spread := Spread.of(record[key] for record in alike))
    ]
    return Line(group.mode, legend(comparison, group), points)


def _learning_curves(comparison: Comparison) -> Chart:
    chart = Chart("curves", "Learning curves. Bands are ± one deviation over seeds.", "epoch")
    for task, groups in chart.tasks([row.group for row in comparison.rows]):
        score = groups[0].metric
        for key, label, falls in (
            ("train/loss", "training loss", True),
            (f"test/{score.name}", f"test {score.label}", not score.higher_is_better),
        ):
            lines = [_over_time(comparison, group, key) for group in groups]
            chart.panels.append(Panel(task, label, lines, may_be_log=falls))
    return chart


def _hidden_layers(group: Group) -> list[str]:
    """This group's hidden layers. The same name may be the output layer of another group."""
    result = group.finished[0].result
    return [layer for layer in result["angles"] if layer not in result["output_layers"]]


def _unlike_backprop(comparison: Comparison) -> list[Group]:
    """The groups that have angles worth drawing. Backprop's would be a flat line at 0°."""
    groups = [row.group for row in comparison.rows]
    angles = ((group, angle.mean) for group in groups if (angle := group.angle("gradient")))
    return [group for group, mean in angles if group.mode != "BP" or mean > _ROUNDING]


def _angles(comparison: Comparison) -> Chart:
    caption = "The angle between each hidden layer's gradient and backprop's; 90° is chance."
    chart = Chart("angles", caption, "epoch", of_angles=True)
    tasks = list(chart.tasks(_unlike_backprop(comparison)))
    for task, groups in tasks:
        layers = list(dict.fromkeys(layer for group in groups for layer in _hidden_layers(group)))
        room = max(1, MOST_PANELS // len(tasks))
        if len(layers) > room:
            chart.caption += f" {room} of the {len(layers)} layers of {task} are drawn."
            layers = [layers[round(i * (len(layers) - 1) / max(1, room - 1))] for i in range(room)]
        for layer in layers:
            having = [group for group in groups if layer in _hidden_layers(group)]
            lines = [_over_time(comparison, g, f"angle/gradient/{layer}") for g in having]
            chart.panels.append(Panel(f"{task}: {layer}", "angle to backprop (°)", lines))
    return chart


def _angle_by_depth(comparison: Comparison) -> Chart:
    caption = "The angle to backprop's gradient at the end of training, layer by layer."
    chart = Chart("angle-by-depth", caption, "hidden layer, from the input", of_angles=True)
    for task, groups in chart.tasks(_unlike_backprop(comparison)):
        lines = []
        for group in groups:
            angles = [run.result["angles"] for run in group.finished]
            points: list[tuple[float, Spread]] = [
                (depth, spread)
                for depth, layer in enumerate(_hidden_layers(group), start=1)
                if (spread := Spread.of(a.get(layer, {}).get("gradient") for a in angles))
            ]
            lines.append(Line(group.mode, legend(comparison, group), points))
        if any(len(line.points) > 1 for line in lines):
            chart.panels.append(Panel(task, "angle to backprop (°)", lines))
    return chart


_PROBED = {
    "score": "linear probe's score",
    "rank": "effective rank",
    "dead": "share of dead units",
    "cka": "CKA with backprop",
}


def _probes(comparison: Comparison) -> Chart:
    chart = Chart("probes", "What each tap holds, on the test set.", "tap, from the input")
    probed = [row.group for row in comparison.rows if any(r.probes for r in row.group.finished)]
    for task, groups in chart.tasks(probed):
        for key, label in _PROBED.items():
            lines = []
            for group in groups:
                runs = [run.probes for run in group.finished if run.probes]
                points: list[tuple[float, Spread]] = [
                    (depth, spread)
                    for depth, tap in enumerate(runs[0], start=1)
                    if (spread := Spread.of(taps.get(tap, {}).get(key) for taps in runs))
                ]
                lines.append(Line(group.mode, legend(comparison, group), points))
            chart.panels.append(Panel(task, label, lines))
    has_floor = any(group.mode == "shallow" for group in probed)
    chart.caption += " Shallow's layers are untrained, and are the floor." * has_floor
    return chart


def _by_cost(comparison: Comparison) -> Chart:
    caption = "The test score against cost. Memory is a batch's activations and the rule's own."
    chart = Chart("score-by-cost", f"{caption} {COUNTED}", "", "amounts")

    def memory(group: Group) -> float:
        activations = group.cost["activation_bytes"] * group.settings["batch_size"]
        return activations + group.cost["rule_bytes"]

    counted = [row.group for row in comparison.rows if row.group.cost]
    axes: dict[str, Callable[[Group], float]] = {
        "FLOPs per sample": lambda group: group.cost["flops"],
        "memory (bytes)": memory,
    }
    for task, groups in chart.tasks(counted):
        for label, place in axes.items() if len(groups) > 1 else ():
            scored = ((group, score) for group in groups if (score := group.score("test")))
            lines = [
                Line(g.mode, legend(comparison, g), [(place(g), score)]) for g, score in scored
            ]
            metric = groups[0].metric
            falls = not metric.higher_is_better
            chart.panels.append(Panel(task, f"test {metric.label}", lines, None, falls, label))
    return chart


Place = Callable[[Group], float | None]


def score_charts(comparison: Comparison) -> list[Chart]:
    return [*(_by_key(comparison, key) for key in comparison.columns), _by_parameters(comparison)]


def _by_key(comparison: Comparison, key: str) -> Chart:
    # A tuned key is shown on the validation set, so that nobody picks it by the test score.
    if key in comparison.tuned:
        split = "val"
        groups = [rival.on(row.shared_seeds) for row in comparison.rows for rival in row.rivals]
    else:
        split, groups = "test", [row.group for row in comparison.rows]
    groups = [g for g in groups if _has_place(g.settings.get(key, "")) and g.score(split)]
    chart = Chart(f"score-by-{key}", f"The {split} score against {key}.", title(key), "values")
    for task, members in chart.tasks(groups, most=len(groups)):
        values = {group.settings[key] for group in members}
        # Lists of sizes stand side by side, from the smallest to the largest.
        lists = sorted((v for v in values if isinstance(v, str)), key=_size)
        if lists and len(lists) < len(values - {None}):
            continue
        places: dict[Any, Any] = {v: lists.index(v) if v in lists else v for v in values}
        place = {group: places[group.settings[key]] for group in members}.get
        lines = _lines(comparison, members, [key], place, split)
        label = f"{split} {members[0].metric.label}"
        falls = not members[0].metric.higher_is_better
        chart.panels.append(Panel(task, label, lines, list(map(_short, lists)) or None, falls))
    return chart


def _by_parameters(comparison: Comparison) -> Chart:
    caption = "The test score against the size of the model."
    chart = Chart("score-by-parameters", caption, "parameters", "amounts")
    groups = [row.group for row in comparison.rows if row.group.figure("parameters")]
    by_model = [key for key in comparison.naming if key.startswith("model.")]
    # An option that leaves the size as it is, such as dropout, keeps its own line.
    sizing = [key for key in by_model if _changes_size(key, by_model, groups)]
    if {"model.width", "model.depth"} <= set(sizing):
        sizing.remove("model.width")  # so that each width has a line
    keys = tuple(key for key in TASK_KEYS if key != "model.name")
    for task, members in chart.tasks(groups, keys, most=len(groups)):
        lines = _lines(comparison, members, sizing, _parameters, "test")
        chart.panels.append(Panel(task, f"test {members[0].metric.label}", lines))
    return chart


def _parameters(group: Group) -> float:
    return next(r.result["parameters"] for r in group.finished if r.result.get("parameters"))


def _changes_size(key: str, keys: list[str], groups: list[Group]) -> bool:
    others = ["data", *(other for other in keys if other != key)]
    alike = grouped(groups, lambda group: tuple(map(group.settings.get, others)))
    return any(len(set(map(_parameters, members))) > 1 for members in alike)


def _lines(
    comparison: Comparison, groups: list[Group], swept: Sequence[str], place: Place, split: str
) -> list[Line]:
    lines = []
    for alike in grouped(groups, lambda group: legend(comparison, group, *swept)):
        scores = {place(same[0]): _best(same, split) for same in grouped(alike, place)}
        if len(scores) > 1:
            points = sorted(
                ((x, s) for x, s in scores.items() if x is not None), key=lambda p: p[0]
            )
            label = legend(comparison, alike[0], *swept)
            lines.append(Line(alike[0].mode, label, points, scores.get(None)))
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


def _short(text: str) -> str:
    sizes = json.loads(text)
    if len(sizes) > 1 and len(set(sizes)) == 1:
        return f"{len(sizes)}×{sizes[0]}"
    return "-".join(map(str, sizes)) or "none"
