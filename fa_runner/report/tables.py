"""A comparison as text for people and as numbers for programs, in each file format."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from fa_runner.report.comparison import Comparison, Row, shown, title
from fa_runner.report.groups import Spread

Table = tuple[list[str], list[list[Any]]]
NONE = "–"
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "°": r"$^\circ$",
    "δ": r"$\delta$",
    NONE: "--",
}


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def text_table(comparison: Comparison) -> Table:
    regression = {row.group.is_regression for row in comparison.rows if row.group.finished}
    unit = "% or loss" if len(regression) > 1 else "loss" if True in regression else "%"
    measured: dict[str, Callable[[Row], str]] = {
        "n": _count,
        f"test {unit}": lambda row: _spread(row.group.score("test"), _digits(row)),
        f"val {unit}": lambda row: _spread(row.group.score("val"), _digits(row), alone=True),
        "vs BP (95%)": _difference,
        "angle °": lambda row: _spread(row.group.angle("gradient"), ".1f"),
        "δ angle °": lambda row: _spread(row.group.angle("delta"), ".1f", alone=True),
        "K-FAC angle °": lambda row: _spread(row.group.angle("preconditioned"), ".1f", alone=True),
        "s/epoch": lambda row: _spread(row.group.figure("seconds_per_epoch"), ".2f", alone=True),
        "MB": lambda row: _spread(row.group.figure("peak_memory_mb"), ".0f", alone=True),
    }
    columns = {
        title(key): [one_line(shown(r.group, key)) for r in comparison.rows]
        for key in comparison.columns
    }
    for name, cell in measured.items():
        cells = [cell(row) for row in comparison.rows]
        if set(cells) != {NONE}:
            columns[name] = cells
    return list(columns), [list(cells) for cells in zip(*columns.values(), strict=True)]


def data_table(comparison: Comparison) -> Table:
    keys = list(dict.fromkeys(["mode.name", "dataset.name", "model.name", *comparison.columns]))
    records = []
    for row in comparison.rows:
        group, gap = row.group, row.versus_backprop
        record: dict[str, Any] = {
            title(key): shown(group, key) if key == "data" else group.settings.get(key)
            for key in keys
        }
        statuses = Counter(run.status for run in group.runs)
        record |= {"n": statuses["finished"]}
        record |= {status: statuses[status] for status in ("diverged", "failed", "interrupted")}
        scores = ("test_accuracy", "test_loss", "val_accuracy", "val_loss")
        spreads = {
            key: group.figure(key) for key in (*scores, "seconds_per_epoch", "peak_memory_mb")
        }
        spreads |= {
            f"{k}_angle": group.angle(k) for k in ("gradient", "delta", "weight", "preconditioned")
        }
        for name, spread in spreads.items():
            record |= {name: spread and spread.mean, f"{name}_std": spread and spread.deviation}
        records.append(record | {"vs_bp": gap and gap.mean, "vs_bp_ci95": gap and gap.half_width})
    return list(records[0]), [list(record.values()) for record in records]


def caption(comparison: Comparison) -> str:
    groups = [row.group for row in comparison.rows]
    shared = [key for key in ("dataset.name", "model.name") if key not in comparison.columns]
    sources = {group.runs[0].result["data"]["source"] for group in groups}
    about = [groups[0].settings[key] for key in shared] + [
        f"data: {s}" for s in sources if len(sources) == 1
    ]
    text = f"{', '.join(about)}. " if about else ""
    text += "Mean ± sample deviation over n seeds; angles to backprop are means over hidden layers."
    if any(len(row.rivals) > 1 for row in comparison.rows):
        text += f" {', '.join(map(title, comparison.tuned))} chosen on the validation set."
    return one_line(text)


def notes(comparison: Comparison) -> list[str]:
    failures = [f"{r.folder.name} {r.status}: {r.result['error']}" for r in comparison.unfinished]
    return [one_line(note) for note in (*comparison.warnings, *failures)]


def markdown(comparison: Comparison) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|~$&#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    header, rows = text_table(comparison)
    lines = [f"| {' | '.join(map(escaped, cells))} |" for cells in (header, *rows)]
    lines.insert(1, f"|{'---|' * len(header)}")
    remarks = [f"- {escaped(note)}" for note in notes(comparison)]
    return "\n".join(
        [*lines, "", escaped(caption(comparison)), *([""] if remarks else []), *remarks, ""]
    )


def latex(comparison: Comparison) -> str:
    header, rows = text_table(comparison)
    lines = [
        " & ".join("".join(_LATEX.get(c, c) for c in cell) for cell in cells) + r" \\"
        for cells in (header, *rows)
    ]
    alignment = "l" * len(comparison.columns) + "r" * (len(header) - len(comparison.columns))
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}.",
            *(f"% {text}" for text in (caption(comparison), *notes(comparison))),
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", lines[0], r"\midrule", *lines[1:], r"\bottomrule"),
            "\\end{tabular}\n",
        ]
    )


def comma_separated(comparison: Comparison) -> str:
    def inert(cell: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell

    header, rows = data_table(comparison)
    text = io.StringIO()
    csv.writer(text).writerows([inert(cell) for cell in cells] for cells in (header, *rows))
    return text.getvalue()


def _digits(row: Row) -> str:
    return ".3g" if row.group.is_regression else ".2f"


def _spread(spread: Spread | None, digits: str, alone: bool = False) -> str:
    if spread is None:
        return NONE
    mean = f"{spread.mean:{digits}}"
    return mean if alone or spread.deviation is None else f"{mean} ± {spread.deviation:{digits}}"


def _difference(row: Row) -> str:
    gap, digits = row.versus_backprop, _digits(row)
    if gap is None:
        return NONE
    return f"{gap.mean:+{digits}}" + (
        "" if gap.half_width is None else f" ± {gap.half_width:{digits}}"
    )


def _count(row: Row) -> str:
    others = Counter(run.status for run in row.group.runs if run.status != "finished")
    listed = ", ".join(f"{count} {status}" for status, count in others.items())
    return f"{len(row.group.finished)} ({listed})" if others else str(len(row.group.finished))
