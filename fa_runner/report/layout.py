"""The table as a paper prints it: which cell holds what, and which is the best."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from fa_runner.errors import SetupError, suggestion
from fa_runner.report.captions import counted, differences, origins, rates, tuning
from fa_runner.report.comparison import Comparison
from fa_runner.report.groups import Group, follows, grouped
from fa_runner.report.markup import typeset
from fa_runner.report.names import display_name, order, title
from fa_runner.report.tables import NONE
from fa_runner.report.tuning import Row
from fa_runner.report.values import Value, choose_value, printed
from fa_runner.store.scoring import LOSS, Metric

_TASK = ("dataset.name", "model.name")
_HEADINGS = {"mode.name": "Rule", "dataset.name": "Data set", "data": "Data"}
_READERS = ("npz", "folder", "csv", "text")  # their data go by the name of the file


@dataclass(frozen=True)
class Layout:
    """What `fa-report` was asked for. None leaves the choice to the data."""

    rows: Sequence[str] | None = None
    columns: Sequence[str] | None = None
    value: str | None = None


@dataclass
class Cell:
    text: str = NONE
    best: bool = False
    incomplete: bool = False


@dataclass
class PaperTable:
    stubs: list[str]  # the headings of the keys that go down
    headings: list[tuple[str, ...]]  # for each column, from the top down
    rows: list[tuple[tuple[str, ...], list[Cell]]]
    caption: str


def lay_out(comparison: Comparison, layout: Layout) -> PaperTable:
    down, across = _axes(comparison, layout)
    value = choose_value(comparison, layout.value)
    lines, columns = (_arranged(comparison.rows, keys) for keys in (down, across))
    most = max(_seeds(row.group) for row in comparison.rows)
    cells = {id(row): _cell(row, value, most) for row in comparison.rows}
    for rivals in lines if "mode.name" in across else columns:
        _mark_best(rivals, value, cells)
    labels = list(dict.fromkeys(value(r)[1].label for r in comparison.rows if value(r)[0]))

    def heading(column: list[Row]) -> tuple[str, ...]:
        own = dict.fromkeys(value(row)[1].label for row in column if value(row)[0])
        names = [_named(column[0].group, key, alone=False) for key in across]
        return (*names, " or ".join(own)) if len(labels) > 1 or not names else tuple(names)

    def at(line: list[Row], column: list[Row]) -> Cell:
        both = set(map(id, line)) & set(map(id, column))
        return cells[both.pop()] if both else Cell()

    return PaperTable(
        [_HEADINGS.get(key, title(key)) for key in down],
        [heading(column) for column in columns],
        [
            (tuple(_named(line[0].group, key) for key in down), [at(line, c) for c in columns])
            for line in lines
        ],
        _caption(comparison, [*down, *across], labels, list(cells.values()), most),
    )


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
    if spread is None:
        return Cell() if group.finished else Cell(group.runs[0].status)
    incomplete = len(group.finished) < len(group.runs) or _seeds(group) < most
    return Cell(printed(spread, metric), incomplete=incomplete)


def _seeds(group: Group) -> int:
    return len({run.seed for run in group.finished})


def _mark_best(rows: list[Row], value: Value, cells: dict[int, Cell]) -> None:
    """Only scores of one metric on the same data compete. Ties are judged as printed."""
    scored = [(row, spread, metric) for row in rows for spread, metric in [value(row)] if spread]
    for rivals in grouped(scored, lambda entry: _contest(entry[0].group, entry[2])):
        best = max(rivals, key=lambda entry: entry[2].merit(entry[1].mean))[0]
        for row, _, _ in rivals if len(rivals) > 1 else ():
            cells[id(row)].best = cells[id(row)].text.split()[0] == cells[id(best)].text.split()[0]


def _contest(group: Group, metric: Metric) -> Hashable:
    is_loss = metric.name.endswith(f" {LOSS.name}")
    return group.settings["data"], metric, is_loss and group.finished[0].loss_units


def _caption(
    comparison: Comparison, shown: list[str], labels: list[str], cells: list[Cell], most: int
) -> str:
    groups = [row.group for row in comparison.rows]
    text = " or ".join(labels) or "no run finished"
    shared = [_named(groups[0], k) for k in _TASK if k not in shown and follows([], k, groups)]
    text = text[0].upper() + text[1:] + (f", {', '.join(shared)}" if shared else "")
    spread = "mean ± sample deviation over " * any("±" in cell.text for cell in cells)
    feedback = any(len(group.finished) > _seeds(group) for group in groups)
    text += f": {spread}{counted(most, 'seed')}{' and the seeds of the feedback' * feedback}."
    if any(cell.best for cell in cells):
        text += " The best mean is in bold."
    if any(cell.incomplete for cell in cells):
        text += " † Not every seed was run or finished."
    chosen = tuning(comparison)
    chosen = f"Learning rate{chosen[2:]}" if chosen.startswith(("lr ", "lr,")) else chosen
    settings = differences(comparison, shown), rates(comparison, shown)
    return typeset(" ".join(filter(None, [text, origins(comparison), *settings, chosen])))
