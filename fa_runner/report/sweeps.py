"""The figures of a score against a swept number or size."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from fa_runner.report.charts import MOST_LINES, TASK_KEYS, Chart, Line, Panel, legend
from fa_runner.report.comparison import Comparison
from fa_runner.report.groups import Group, Spread, grouped
from fa_runner.report.names import title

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
    chart = Chart("score-by-parameters", caption, "parameters", "values")
    groups = [row.group for row in comparison.rows if row.group.figure("parameters")]
    by_model = [key for key in comparison.naming if key.startswith("model.")]
    # An option that leaves the size as it is, such as dropout, keeps its own line.
    sizing = [key for key in by_model if _changes_size(key, by_model, groups)]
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
    """There are several only where other keys are tuned too."""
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
