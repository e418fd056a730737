"""The table for a paper: what its cells hold, which is best, and its LaTeX and Markdown."""

import itertools
import math
import re
import textwrap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from fa_runner.errors import SetupError, suggestion
from fa_runner.report.captions import (
    COUNTED,
    counted,
    differences,
    edges,
    legend_of_marks,
    origins,
    output_rates,
    projections,
    rates,
    regression_loss,
    tuning,
)
from fa_runner.report.comparison import Comparison
from fa_runner.report.rows import Group, Row, Spread, follows, grouped
from fa_runner.report.tables import ANGLES, NONE, metrics_of
from fa_runner.report.text import (
    amount,
    display_name,
    for_latex,
    for_markdown,
    latex_tabular,
    markdown_table,
    order,
    title,
    typeset,
)
from fa_runner.store.format import COST_UNITS, COSTS, F1, LOSS, R2, Metric
from fa_runner.store.runs import need_r2

_LEAST_SEEDS = 3  # with two, a t-test cannot tell even gaps of ten points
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
        metric, other = row.group.metric, display_name("mode.name", comparison.baseline)
        other = other.lower() if comparison.baseline == "BP" else other
        name = f"difference from {other} in test {metric.name}"
        return row.versus_baseline, replace(metric, name=name)

    def cost(key: str) -> Value:
        def of_row(row: Row) -> tuple[Spread | None, Metric]:
            return Spread.of(
                [row.group.cost[key] / COST_UNITS[key]] if row.group.cost else []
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
    values |= {key: cost(key) for key in COSTS}
    if name not in values:
        raise SetupError(f"Unknown --value '{name}'. {suggestion(name, values)}")
    is_withheld = name == comparison.difference_name and not all(
        row.competes for row in comparison.rows
    )
    if not (is_withheld or any(values[name](row)[0] for row in comparison.rows)):
        raise SetupError(f"No run has a {name}.")
    return values[name]


def printed(spread: Spread, metric: Metric) -> str:
    if metric in COSTS.values():
        return amount(spread.mean)
    digits = _aligned(spread, metric.digits)
    deviation = "" if spread.deviation is None else f" ± {spread.deviation:{digits}}"
    return typeset(f"{spread.mean:z{digits}}{deviation}")


def _aligned(spread: Spread, digits: str) -> str:
    """A format that gives the mean and its deviation the same number of decimals."""
    if not digits.endswith("g") or not 1e-4 <= abs(spread.mean) < 1e6:
        return digits
    significant = int(digits.strip(".g") or 6)
    return f".{max(0, significant - 1 - math.floor(math.log10(abs(spread.mean))))}f"


_TASK = ("dataset.name", "model.name")
_HEADINGS = {"mode.name": "Rule", "dataset.name": "Data set", "data": "Data"}
_READERS = ("npz", "folder", "csv", "text")  # their data go by the name of the file


@dataclass(frozen=True)
class Layout:
    """What `fa-report` was asked for. None leaves the choice to the data."""

    rows: Sequence[str] | None = None
    columns: Sequence[str] | None = None
    values: Sequence[str] | None = None


@dataclass
class Cell:
    text: str = NONE
    best: bool = False  # or not to be told from it
    was_tested: bool = False
    incomplete: bool = False
    marks: str = ""  # the symbols of its row's marks

    @property
    def symbols(self) -> str:
        return f"†{self.marks}" if self.incomplete else self.marks


@dataclass
class PaperTable:
    stubs: list[str]  # the headings of the keys that go down
    headings: list[tuple[str, ...]]  # for each column, from the top down
    rows: list[tuple[tuple[str, ...], list[Cell]]]
    caption: str

    @property
    def header(self) -> list[str]:
        """The headings in one line."""
        return [*self.stubs, *(", ".join(filter(None, parts)) for parts in self.headings)]


def lay_out(comparison: Comparison, layout: Layout) -> PaperTable:
    down, across = _axes(comparison, layout)
    asked: Sequence[str | None] = layout.values or (None,)
    by_name = {name: choose_value(comparison, name) for name in asked}
    values = list(by_name.values())
    lines, columns = (_arranged(comparison.rows, keys) for keys in (down, across))
    most = max(_seeds(row.group) for row in comparison.rows)
    cells = {v: {id(row): _cell(row, v, most) for row in comparison.rows} for v in values}
    # The baseline has no difference, so the best of the other rules would pass for the best.
    ranked = [value for name, value in by_name.items() if name != comparison.difference_name]
    for value, rivals in itertools.product(ranked, lines if "mode.name" in across else columns):
        _mark_best(rivals, value, cells[value])
    labels = [_labels(comparison.rows, value) for value in values]

    def heading(column: list[Row], value: Value) -> tuple[str, ...]:
        names = [_named(column[0].group, key, alone=False) for key in across]
        is_labelled = sum(map(len, labels)) > 1 or not names
        return (*names, " or ".join(_labels(column, value))) if is_labelled else tuple(names)

    def at(line: list[Row], column: list[Row], value: Value) -> Cell:
        both = set(map(id, line)) & set(map(id, column))
        return cells[value][both.pop()] if both else Cell()

    places = list(itertools.product(columns, values))
    every = [cell for own in cells.values() for cell in own.values()]
    return PaperTable(
        [_HEADINGS.get(key, title(key)) for key in down],
        [heading(*place) for place in places],
        [
            (tuple(_named(line[0].group, key) for key in down), [at(line, *p) for p in places])
            for line in lines
        ],
        _caption(comparison, [*down, *across], labels, every, most),
    )


def _labels(rows: list[Row], value: Value) -> list[str]:
    return list(dict.fromkeys(value(row)[1].label for row in rows if value(row)[0]))


def _axes(comparison: Comparison, layout: Layout) -> tuple[list[str], list[str]]:
    """Every key that tells rows apart goes down or across, so that no cell has two of them."""
    keys = [key for key in (*_TASK, *comparison.columns) if key not in comparison.tuned]
    down, across = (_known(asked or [], keys) for asked in (layout.rows, layout.columns))
    if twice := set(down) & set(across):
        raise SetupError(f"{title(twice.pop())} cannot be in both --rows and --columns.")
    given = [*down, *across]
    always = ["mode.name", *(key for key in ("preconditioner.name", *_TASK) if key in keys)]
    for key in (*always, *comparison.telling_apart([*given, *always])):
        if key in given:
            continue
        if (layout.rows is None) != (layout.columns is None):
            if key in comparison.columns:
                (down if layout.rows is None else across).append(key)
        elif key.partition(".")[0] in ("dataset", "model", "data") and not given:
            across.append(key)
        elif key in comparison.columns:
            down.append(key)
    # Runs with no validation set have a row for each value of a key that others tune.
    groups = [row.group for row in comparison.rows]
    down += [key for key in comparison.tuned if not follows([*down, *across], key, groups)]
    # Data that differ under one name are told apart beneath that name.
    if not given:
        across.sort(key=lambda key: key.startswith("model"))
    return down, across


def _known(asked: Sequence[str], keys: list[str]) -> list[str]:
    by_title = {title(key): key for key in keys} | {key: key for key in keys}
    for name in asked:
        if name not in by_title:
            hint = suggestion(name, dict.fromkeys(map(title, keys)))
            raise SetupError(f"'{name}' is tuned, or is the same in all rows. {hint}")
    return list(dict.fromkeys(by_title[name] for name in asked))


def _arranged(rows: list[Row], keys: list[str]) -> list[list[Row]]:
    by_keys = sorted(rows, key=lambda row: [order(k, row.group.settings.get(k)) for k in keys])
    return grouped(by_keys, lambda row: tuple(map(row.group.settings.get, keys)))


def _named(group: Group, key: str, alone: bool = True) -> str:
    """`alone` is for a cell under the key's own heading."""
    text = group.shown(key)
    if key == "dataset.name" and (path := group.runs[0].result["config"]["dataset"].get("path")):
        return PurePath(path).stem if text in _READERS else text
    if key == "model.name" and "model._weights_" in group.settings:
        return PurePath(group.settings["model.arch"]).name
    if key.endswith(".name"):
        return display_name(key, text)
    if key == "data":
        return f"data {group.settings[key][:6]}"
    if alone or not text:
        return typeset(text) or NONE
    return f"{title(key).partition('.')[2] or title(key)} = {typeset(text)}"


def _cell(row: Row, value: Value, most: int) -> Cell:
    spread, metric = value(row)
    group = row.group
    marks = "".join(mark.kind.symbol for mark in row.marks)
    if spread is None:
        return Cell(marks=marks) if group.finished else Cell(group.runs[0].status)
    incomplete = len(group.finished) < len(group.runs) or _seeds(group) < most
    incomplete &= metric not in COSTS.values()
    return Cell(printed(spread, metric), incomplete=incomplete, marks=marks)


def _seeds(group: Group) -> int:
    return len({run.seed for run in group.finished})


def _mark_best(rows: list[Row], value: Value, cells: dict[int, Cell]) -> None:
    """Only scores of one metric on the same data compete. Ties are judged as printed."""
    rows = [row for row in rows if row.competes]
    scored = [(row, spread, metric) for row in rows for spread, metric in [value(row)] if spread]
    for rivals in grouped(scored, lambda entry: _contest(entry[0].group, entry[2])):
        rivals.sort(key=lambda entry: entry[2].merit(entry[1].mean), reverse=True)
        (winner, best, _), above_are_alike = rivals[0], True
        for row, spread, _ in rivals if len(rivals) > 1 else ():
            cell, gap = cells[id(row)], spread.minus(best)
            cell.best = cell.text.split()[0] == cells[id(winner)].text.split()[0]
            if gap and len(gap.by_seed) >= _LEAST_SEEDS and row is not winner:
                cell.best |= abs(gap.mean) <= (gap.half_width or 0)
                cell.was_tested = True
            # Or a noisy row would stand in bold below a plain one that is better.
            cell.best = above_are_alike = above_are_alike and cell.best


def _contest(group: Group, metric: Metric) -> Hashable:
    is_loss = metric.name.endswith(f" {LOSS.name}")
    return group.settings["data"], metric, is_loss and group.finished[0].loss_units


def _caption(
    comparison: Comparison, shown: list[str], labels: list[list[str]], cells: list[Cell], most: int
) -> str:
    """`labels` has those of each value that is shown."""
    groups = [row.group for row in comparison.rows]
    text = ", ".join(map(" or ".join, labels)) or "no run finished"
    if not any(labels) and any(group.finished for group in groups):
        text = "no rows can be compared"
    shared = [_named(groups[0], k) for k in _TASK if k not in shown and follows([], k, groups)]
    text = text[0].upper() + text[1:] + (f", {', '.join(shared)}" if shared else "")
    spread = "mean ± sample deviation over " * any("±" in cell.text for cell in cells)
    feedback = any(len(group.finished) > _seeds(group) for group in groups)
    text += f": {spread}{counted(most, 'seed')}{' and the seeds of the feedback' * feedback}."
    costs = [any(metric.label in own for metric in COSTS.values()) for own in labels]
    if any(costs):
        text = f"{text.partition(': ')[0]}. {COUNTED}" if all(costs) else f"{text} {COUNTED}"
    if any(label.endswith(f" {LOSS.name}") for own in labels for label in own):
        text = f"{text} {regression_loss(comparison)}".strip()
    if any(cell.was_tested for cell in cells):
        text += (
            " Bold marks the best mean, and each next one for as long as a two-sided t-test at "
            "the 5% level, paired by seed, cannot tell it from the best."
        )
    elif any(cell.best for cell in cells):
        text += " The best is in bold" + ("." if all(costs) else "; a test needs three seeds.")
    if any(cell.incomplete for cell in cells):
        text += " † Not every seed was run or finished."
    sentences = [text, legend_of_marks(comparison)]
    sentences += [origins(comparison), projections(comparison), differences(comparison, shown)]
    if not all(costs):  # which no rate changes
        chosen = tuning(comparison)
        chosen = f"Learning rate{chosen[2:]}" if chosen.startswith(("lr ", "lr,")) else chosen
        sentences += [rates(comparison, shown), chosen, edges(comparison), output_rates(comparison)]
    return typeset(" ".join(filter(None, sentences)))


# LaTeX lets \@nodocument be \relax once a document has begun.
_OPENING = r"""% \input this file, with \usepackage{booktabs}, or compile it alone to see it.
\expandafter\ifx\csname @nodocument\endcsname\relax \def\faRunnerEnd{}\else
  \documentclass{article}\usepackage{booktabs}\usepackage[landscape,margin=1cm]{geometry}
  \pagestyle{empty}\def\faRunnerEnd{\end{document}}\begin{document}\fi"""


def latex(table: PaperTable, notes: list[str], name: str) -> str:
    """Its label is tab:<name>."""

    def cell(cell: Cell) -> str:
        text = for_latex(cell.text)
        text = rf"\textbf{{\boldmath {text}}}" if cell.best else text
        symbols = for_latex(cell.symbols)
        # One symbol fits between two columns, and leaves the figures in line.
        return text + (rf"\rlap{{{symbols}}}" if len(cell.symbols) == 1 else symbols)

    body = [_line([*map(for_latex, names), *map(cell, cells)]) for names, cells in table.rows]
    label = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-") or "comparison"
    columns = "l" * len(table.stubs) + "c" * len(table.headings)
    lines = [_OPENING, *(f"% {note}" for note in notes), r"\begin{table}[t]", r"\centering"]
    lines += [rf"\caption{{{for_latex(table.caption)}}}", rf"\label{{tab:{label}}}", r"\smallskip"]
    lines += [latex_tabular(columns, _headings(table), body), r"\end{table}", "\\faRunnerEnd\n"]
    return "\n".join(lines)


def _headings(table: PaperTable) -> Iterator[str]:
    """Neighbouring columns share what they have in common above the last line."""
    for depth in range(1, len(table.headings[0])):
        cells, rules, start = [""] * len(table.stubs), [], len(table.stubs) + 1
        for shared, columns in itertools.groupby(heading[:depth] for heading in table.headings):
            count = len(list(columns))
            cells.append(rf"\multicolumn{{{count}}}{{c}}{{{for_latex(shared[-1])}}}")
            rules.append(rf"\cmidrule(lr){{{start}-{start + count - 1}}}")
            start += count
        yield _line(cells)
        yield "".join(rules)
    last = [*table.stubs, *(heading[-1] for heading in table.headings)]
    lines: Iterable[Sequence[str]] = [last]
    # The headings of costs are wrapped, or a few columns would not fit on a page.
    if len(table.headings) > 1 and any(cost.label in last for cost in COSTS.values()):
        wrapped = (textwrap.wrap(text, 12, break_long_words=False) for text in last)
        lines = itertools.zip_longest(*wrapped, fillvalue="")
    yield from (_line([*map(for_latex, line)]) for line in lines)


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def markdown(table: PaperTable, notes: list[str]) -> str:
    def cell(cell: Cell) -> str:
        text = for_markdown(cell.text)
        return (f"**{text}**" if cell.best else text) + cell.symbols

    rows = [[*map(for_markdown, names), *map(cell, cells)] for names, cells in table.rows]
    rule = f"|{':--|' * len(table.stubs)}{'--:|' * len(table.headings)}"
    return markdown_table([[*map(for_markdown, table.header)], *rows], rule, table.caption, notes)
