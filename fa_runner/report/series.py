"""What the figures show, as plain numbers."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from fa_runner.report.comparison import Comparison, title
from fa_runner.report.groups import Group, Spread, grouped

MOST_PANELS, MOST_LINES = 16, 28
_PANEL_KEYS = ("dataset.name", "model.name", "data")


@dataclass
class Line:
    mode: str
    label: str
    points: list[tuple[float, Spread]]


@dataclass
class Panel:
    title: str
    y_label: str
    lines: list[Line]


@dataclass
class Chart:
    name: str
    caption: str
    x_label: str
    panels: list[Panel] = field(default_factory=list)
    is_sweep: bool = False


def charts(comparison: Comparison) -> list[Chart]:
    sweeps = [_sweep(comparison, key) for key in comparison.columns]
    found = [_learning_curves(comparison), _angles(comparison), *sweeps]
    for chart in found:
        for panel in chart.panels:
            panel.lines = [line for line in panel.lines if line.points]
        chart.panels = [panel for panel in chart.panels if panel.lines]
    return [chart for chart in found if chart.panels]


def _by_task(
    groups: list[Group], chart: Chart, most: int = MOST_LINES
) -> Iterator[tuple[str, list[Group]]]:
    tasks = grouped(
        (g for g in groups if g.finished), lambda g: tuple(map(g.settings.get, _PANEL_KEYS))
    )
    if len(tasks) > MOST_PANELS or any(len(members) > most for members in tasks):
        chart.caption += f" Only the first {MOST_PANELS} panels and {MOST_LINES} lines are drawn."
    for members in tasks[:MOST_PANELS]:
        settings = members[0].settings
        yield f"{settings['dataset.name']}, {settings['model.name']}", members[:most]


def _over_time(comparison: Comparison, group: Group, key: str) -> Line:
    records = [r for run in group.finished for r in run.metrics if r.get(key) is not None]
    points = []
    for alike in grouped(records, lambda record: record["epoch"]):
        if spread := Spread.of(record[key] for record in alike):
            points.append((alike[0]["epoch"], spread))
    return Line(group.mode, comparison.label(group, _PANEL_KEYS), points)


def _measure(groups: list[Group], split: str) -> tuple[str, str]:
    if groups[0].is_regression:
        return f"{split}/loss", f"{split} loss"
    return f"{split}/accuracy", f"{split} accuracy (%)"


def _learning_curves(comparison: Comparison) -> Chart:
    chart = Chart("curves", "Learning curves. Bands are ± one deviation over seeds.", "epoch")
    for task, groups in _by_task([row.group for row in comparison.rows], chart):
        for key, label in (("train/loss", "training loss"), _measure(groups, "test")):
            chart.panels.append(
                Panel(task, label, [_over_time(comparison, g, key) for g in groups])
            )
    return chart


def _angles(comparison: Comparison) -> Chart:
    caption = "The angle between each hidden layer's gradient and backprop's; 90° is chance."
    chart = Chart("angles", caption, "epoch")
    tasks = list(_by_task([row.group for row in comparison.rows], chart))
    for task, groups in tasks:
        results = [group.finished[0].result for group in groups]
        layers = list(
            {n: None for r in results for n in r["angles"] if n not in r["output_layers"]}
        )
        room = max(1, MOST_PANELS // len(tasks))
        if len(layers) > room:
            chart.caption += f" {room} of the {len(layers)} layers of {task} are drawn."
            layers = [layers[round(i * (len(layers) - 1) / max(1, room - 1))] for i in range(room)]
        for layer in layers:
            lines = [_over_time(comparison, g, f"angle/gradient/{layer}") for g in groups]
            chart.panels.append(Panel(f"{task}: {layer}", "angle (°)", lines))
    return chart


def _sweep(comparison: Comparison, key: str) -> Chart:
    # A tuned key is shown on the validation set, so that nobody picks it by the test score.
    tuned = key in comparison.tuned
    split = "val" if tuned else "test"
    groups = [g for row in comparison.rows for g in (row.rivals if tuned else [row.group])]
    groups = [g for g in groups if type(g.settings.get(key)) in (int, float) and g.score(split)]
    chart = Chart(f"score-by-{key}", f"The {split} score against {key}.", title(key), is_sweep=True)

    def label(group: Group) -> str:
        return comparison.label(group, (key, *_PANEL_KEYS))

    for task, members in _by_task(groups, chart, most=len(groups)):
        lines = []
        for alike in grouped(members, label):
            points = [
                _best_at(same, key, split) for same in grouped(alike, lambda g: g.settings[key])
            ]
            if len(points) > 1:
                lines.append(
                    Line(alike[0].mode, label(alike[0]), sorted(points, key=lambda p: p[0]))
                )
        chart.panels.append(Panel(task, _measure(members, split)[1], lines[:MOST_LINES]))
    return chart


def _best_at(groups: list[Group], key: str, split: str) -> tuple[float, Spread]:
    """There are several only where other keys are tuned too."""
    scores = [score for group in groups if (score := group.score(split))]
    best = min if groups[0].is_regression else max
    return groups[0].settings[key], best(scores, key=lambda score: score.mean)
