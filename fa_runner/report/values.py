"""What the cells of the paper's table can hold, and how their numbers are printed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fa_runner.errors import SetupError, suggestion
from fa_runner.report.comparison import Comparison
from fa_runner.report.rows import Row, Spread, grouped
from fa_runner.report.tables import ANGLES, decimals_for, metrics_of
from fa_runner.report.text import amount, typeset
from fa_runner.report.words import value_in_words
from fa_runner.store.format import COST_UNITS, COSTS, F1, PROJECTION, R2, Metric
from fa_runner.store.runs import need_r2

RATE = Metric("learning rate", higher_is_better=False)  # of which none is the best
_PROJECTED = Metric("projection on backprop's gradient", True, digits=".2f")
_SPLITS = {"test": "test", "val": "validation"}
_METRICS = {R2.name: "R²", F1.name: "F1"}
Value = Callable[[Row], tuple[Spread | None, Metric]]  # the metric's name is for the reader


def choose_value(comparison: Comparison, name: str | None) -> Value:
    def figure(split: str, metric: Metric) -> Value:
        named = replace(metric, name=f"{_SPLITS[split]} {_METRICS.get(metric.name, metric.name)}")
        return lambda row: (row.group.figure(f"{split}_{metric.name}"), named)

    def angle(kind: str) -> Value:
        metric = Metric(f"{kind} angle to backprop", False, "°", ".1f")
        return lambda row: (row.group.angle(kind), metric)

    def difference(row: Row) -> tuple[Spread | None, Metric]:
        metric = row.group.metric
        other = comparison.names.rule(comparison.baseline)
        other = other.lower() if other == "Backprop" else other
        name = f"difference from {other} in test {metric.name}"
        return row.versus_baseline, replace(metric, name=name)

    def cost(key: str) -> Value:
        def of_row(row: Row) -> tuple[Spread | None, Metric]:
            return Spread.of(
                [row.group.cost[key] / COST_UNITS[key]] if key in row.group.cost else []
            ), COSTS[key]

        return of_row

    if name is None:
        runs = [run for row in comparison.rows for run in row.group.finished]
        by_data = grouped(runs, lambda run: run.settings["data"])
        by_r2 = {alike[0].settings["data"] for alike in by_data if need_r2(alike)}
        return lambda row: figure(
            "test", R2 if row.group.settings["data"] in by_r2 else row.group.metric
        )(row)
    metrics = metrics_of(comparison).values()
    values = {f"{split}_{m.name}": figure(split, m) for m in metrics for split in _SPLITS}
    values |= {f"{kind}_angle": angle(kind) for kind in ANGLES} | {
        comparison.difference_name: difference
    }
    values[PROJECTION] = lambda row: (row.group.angle(PROJECTION), _PROJECTED)
    values |= {key: cost(key) for key in COSTS}
    values["lr"] = lambda row: (Spread.of([row.group.settings.get("lr")]), RATE)
    if name not in values:
        raise SetupError(f"Unknown --value '{name}'. {suggestion(name, values)}")
    is_withheld = name == comparison.difference_name and not all(
        row.competes for row in comparison.rows
    )
    if not (is_withheld or any(values[name](row)[0] for row in comparison.rows)):
        raise SetupError(f"No run has a {name}.")
    return values[name]


def printed(spread: Spread, metric: Metric, column: Sequence[Spread]) -> str:
    """All of a `column` get as many decimals as the one that needs most. Rates stay exact."""
    if metric is RATE:
        return value_in_words("lr", spread.mean)
    digits = metric.digits
    needed = [count for other in column if (count := _decimals(other, metric)) is not None]
    if _decimals(spread, metric) is not None:
        digits = f".{max(needed)}f"
    if metric in COSTS.values():
        return f"{spread.mean:,{digits}}"
    deviation = "" if spread.deviation is None else f" ± {spread.deviation:{digits}}"
    return typeset(f"{spread.mean:z{digits}}{deviation}")


def _decimals(spread: Spread, metric: Metric) -> int | None:
    """None if the metric fixes them, or if the number needs an exponent."""
    size = max(abs(spread.mean), spread.deviation or 0)
    if metric in COSTS.values():
        return None if "e" in amount(size) else len(amount(size).partition(".")[2])
    if not metric.digits.endswith("g") or (size and not 1e-4 <= size < 1e6):
        return None
    return decimals_for(size, metric.digits) if size else 0
