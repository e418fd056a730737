"""The full table of a comparison, as text and as Markdown, LaTeX and CSV."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from fa_runner.report.captions import STACKED, caption, notes
from fa_runner.report.comparison import Comparison
from fa_runner.report.names import DATA, RULE
from fa_runner.report.rows import Group, Row, Spread
from fa_runner.report.text import (
    amount,
    for_latex,
    for_markdown,
    latex_tabular,
    markdown_table,
    one_line,
    title,
)
from fa_runner.store.format import ACCURACY, COST_UNITS, COSTS, LOSS, PROJECTION, Metric

Table = tuple[list[str], list[list[Any]]]
NONE = "–"
ANGLES = ("gradient", "delta", "weight", "preconditioned")


def metrics_of(comparison: Comparison) -> dict[str, Metric]:
    groups = [row.group for row in comparison.rows if row.group.finished]
    return {metric.name: metric for group in groups for metric in group.scoring.metrics}


def heading_of(split: str, metric: Metric) -> str:
    return one_line(f"{split} {'%' if metric == ACCURACY else metric.label}")


def aligned(spread: Spread, digits: str) -> str:
    """A format that gives the mean and its deviation the same number of decimals."""
    if not digits.endswith("g") or not 1e-4 <= abs(spread.mean) < 1e6:
        return digits
    return f".{decimals_for(abs(spread.mean), digits)}f"


def decimals_for(size: float, digits: str) -> int:
    """Those with which a number of this size has the significant digits of a format like ".3g"."""
    significant = int(digits.strip(".g") or 6)
    return max(0, significant - 1 - math.floor(math.log10(size)))


def text_table(comparison: Comparison) -> Table:
    measured: dict[str, Callable[[Row], str]] = {
        "n": _count,
        "remarks": lambda row: _remarks(row) or NONE,
    }
    for split in ("test", "val"):
        for metric in metrics_of(comparison).values():
            measured[heading_of(split, metric)] = partial(_metric, split, metric.name)
    measured |= {
        one_line(f"vs {comparison.baseline} (95%)"): _difference,
        "angle °": lambda row: _spread(row.group.angle("gradient"), ".1f"),
        "δ angle °": lambda row: _spread(row.group.angle("delta"), ".1f", alone=True),
        "K-FAC angle °": lambda row: _spread(row.group.angle("preconditioned"), ".1f", alone=True),
        PROJECTION: lambda row: _spread(row.group.angle(PROJECTION), "z.2f"),
        "s/epoch": _seconds,
        "MFLOP": partial(_cost, "flops"),
        "step MB": partial(_cost, "step_bytes"),
        "waits for": lambda row: row.group.cost.get("waits_for", NONE),
    }
    columns = {
        title(key): [_key_cell(comparison, group, key) for group in comparison.groups]
        for key in comparison.columns
    }
    for name, cell in measured.items():
        cells = [cell(row) for row in comparison.rows]
        if set(cells) != {NONE}:
            columns[name] = cells
    return list(columns), [list(cells) for cells in zip(*columns.values(), strict=True)]


def data_table(comparison: Comparison) -> Table:
    keys = list(dict.fromkeys(["mode.name", "dataset.name", "model.name", *comparison.columns]))
    figures = ("test_accuracy", "test_loss", "val_accuracy", "val_loss")
    figures_by_metric = (f"{s}_{name}" for name in metrics_of(comparison) for s in ("test", "val"))
    added = [key for key in figures_by_metric if key not in figures]
    records = []
    for row in comparison.rows:
        group = row.group
        gap = row.versus_baseline
        record: dict[str, Any] = {
            title(key): _given_name(comparison, group, key)
            or (group.shown(key) if key == "data" else group.settings.get(key))
            for key in keys
        }
        statuses = Counter(run.status for run in group.runs)
        record |= {"n": statuses["finished"]}
        record |= {status: statuses[status] for status in ("diverged", "failed", "interrupted")}
        for key in (*figures, "seconds_per_epoch", "peak_memory_mb"):
            record |= _fields(key, group.figure(key))
        for kind in ANGLES:
            record |= _fields(f"{kind}_angle", group.angle(kind))
        name = comparison.difference_name
        record |= {name: gap and gap.mean, f"{name}_ci95": gap and gap.half_width}
        # Later columns come last, for programs that count.
        record["trials"] = row.trials or None
        for key in added:
            record |= _fields(key, group.figure(key))
        record |= {key: group.cost.get(key) for key in (*COSTS, "waits_for")}
        record |= {"remarks": _remarks(row), "stacked": group.stack}
        record |= _fields(PROJECTION, group.angle(PROJECTION))
        records.append(record | {"runs": " ".join(run.folder.name for run in group.finished)})
    return list(records[0]), [list(record.values()) for record in records]


def markdown(comparison: Comparison) -> str:
    header, rows = text_table(comparison)
    cells = [list(map(for_markdown, cells)) for cells in (header, *rows)]
    return markdown_table(cells, f"|{'---|' * len(header)}", caption(comparison), notes(comparison))


def latex(comparison: Comparison) -> str:
    header, rows = text_table(comparison)
    lines = [" & ".join(map(for_latex, cells)) + r" \\" for cells in (header, *rows)]
    alignment = "l" * len(comparison.columns) + "r" * (len(header) - len(comparison.columns))
    remarks = (r"Needs \usepackage{booktabs}.", caption(comparison), *notes(comparison))
    tabular = latex_tabular(alignment, lines[:1], lines[1:])
    return "".join(f"% {text}\n" for text in remarks) + tabular + "\n"


def comma_separated(comparison: Comparison) -> str:
    def inert(cell: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell

    header, rows = data_table(comparison)
    text = io.StringIO()
    csv.writer(text).writerows([inert(cell) for cell in cells] for cells in (header, *rows))
    return text.getvalue()


def _fields(name: str, spread: Spread | None) -> dict[str, float | None]:
    if spread is None:
        return {name: None, f"{name}_std": None}
    return {name: spread.mean, f"{name}_std": spread.deviation}


def _metric(split: str, name: str, row: Row) -> str:
    """The score on both splits, and the test value of every other metric but the loss."""
    group = row.group
    metric = next((metric for metric in group.scoring.metrics if metric.name == name), None)
    if metric is None or (metric != group.metric and (split == "val" or name == LOSS.name)):
        return NONE
    return _spread(group.figure(f"{split}_{name}"), metric.digits, alone=split == "val")


def _key_cell(comparison: Comparison, group: Group, key: str) -> str:
    shown = "zero-shot" if key == RULE and group.is_zero_shot else group.shown(key)
    return one_line(_given_name(comparison, group, key) or shown) or NONE


def _given_name(comparison: Comparison, group: Group, key: str) -> str | None:
    """From --rename, or that of data in memory, which is no csv or npz file."""
    renamed = comparison.names.new_name(group, key)
    if not renamed and key in (DATA, "data") and group.has_data_in_memory:
        return comparison.names.value(group, DATA)
    return renamed


def _seconds(row: Row) -> str:
    if row.group.is_untrained:
        return NONE
    seconds = _spread(row.group.figure("seconds_per_epoch"), ".2f", alone=True)
    return seconds + STACKED if row.group.stack > 1 else seconds


def _cost(key: str, row: Row) -> str:
    return amount(row.group.cost[key] / COST_UNITS[key]) if key in row.group.cost else NONE


def _spread(spread: Spread | None, digits: str, alone: bool = False) -> str:
    if spread is None:
        return NONE
    digits = aligned(spread, digits)
    mean = f"{spread.mean:{digits}}"
    return mean if alone or spread.deviation is None else f"{mean} ± {spread.deviation:{digits}}"


def _difference(row: Row) -> str:
    gap = row.versus_baseline
    if gap is None:
        return NONE
    digits = aligned(row.group.score("test") or gap, row.group.metric.digits)
    return f"{gap.mean:+z{digits}}" + (
        "" if gap.half_width is None else f" ± {gap.half_width:{digits}}"
    )


def _remarks(row: Row) -> str:
    return ", ".join(mark.text for mark in row.marks)


def _count(row: Row) -> str:
    others = Counter(run.status for run in row.group.runs if run.status != "finished")
    listed = ", ".join(f"{count} {status}" for status, count in others.items())
    return f"{len(row.group.finished)} ({listed})" if others else str(len(row.group.finished))
