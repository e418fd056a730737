"""The figures of a comparison: learning curves and angles here, and scores in `sweeps`."""

from fa_runner.report.charts import MOST_PANELS, Chart, Line, Panel, legend
from fa_runner.report.comparison import Comparison
from fa_runner.report.groups import Group, Spread, grouped
from fa_runner.report.sweeps import score_charts

_ROUNDING = 0.5  # degrees between two equal gradients in low precision


def charts(comparison: Comparison) -> list[Chart]:
    found = [_learning_curves(comparison), _angles(comparison), _angle_by_depth(comparison)]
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
    """One name can be a hidden layer of a deep net and the output of a shallow one."""
    result = group.finished[0].result
    return [layer for layer in result["angles"] if layer not in result["output_layers"]]


def _unlike_backprop(comparison: Comparison) -> list[Group]:
    """Backprop would be a flat line at 0°."""
    groups = [row.group for row in comparison.rows]
    return [
        group
        for group in groups
        if (angle := group.angle("gradient")) and (group.mode != "BP" or angle.mean > _ROUNDING)
    ]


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
