"""The table for a paper: what its cells hold, which are bold, and its caption."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from fa_runner.report import captions
from fa_runner.report.comparison import Comparison
from fa_runner.report.layout import Layout, axes, columns_of, swept_keys, varied
from fa_runner.report.names import DATA, MODEL, RULE, place_of
from fa_runner.report.protocol import protocol
from fa_runner.report.rows import Group, Row, Spread, grouped
from fa_runner.report.tables import NONE
from fa_runner.report.values import RATE, Value, choose_value, printed
from fa_runner.report.words import capitalised
from fa_runner.store.format import COSTS, LOSS, PROJECTION, Metric

_LEAST_SEEDS = 3  # with two, a t-test cannot tell even gaps of ten points
# Each rule may have its own optimizer and regularisers, but these have to be the same for bold.
_SAME_FOR_RIVALS = ("epochs", "init_digest", "precision")
_OF_TRAINED_LAYERS = ("epochs", "model.lora", "model.lora_targets")
_REGULARISERS = ("model.dropout", "model.input_dropout")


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


Place = tuple[int, int]  # the numbers of a line and a column
Entry = tuple[Spread, Metric, Cell]


@dataclass
class PaperTable:
    stubs: list[str]  # the headings of the keys that go down
    headings: list[tuple[str, ...]]  # for each column, from the top down
    short_headings: list[str]  # the same in one line
    rows: list[tuple[tuple[str, ...], list[Cell]]]
    caption: str

    @property
    def header(self) -> list[str]:
        return [*self.stubs, *self.short_headings]


def lay_out(comparison: Comparison, layout: Layout) -> PaperTable:
    down, across = axes(comparison, layout)
    names = comparison.names
    row_of = {row.group: row for row in comparison.rows}
    asked: Sequence[str | None] = layout.values or (None,)
    by_name = {name: choose_value(comparison, name) for name in asked}
    values = list(by_name.values())
    lines, columns = (_arranged(comparison, keys) for keys in (down, across))
    most = max(map(_seeds, comparison.groups))

    placed: dict[Place, Row] = {}  # a row may stand in several columns
    for (y, line), (x, column) in itertools.product(enumerate(lines), enumerate(columns)):
        for group in set(line) & set(column):
            placed[y, x] = row_of[group]
    cells = {v: {place: _cell(placed, place, v, most) for place in placed} for v in values}
    for name, value in by_name.items():
        # The baseline has no difference, so the best of the other rules would pass for the best.
        if name not in (comparison.difference_name, "lr", PROJECTION):
            for places in _rivals(comparison, placed, down, across):
                entries = [(placed[place], cells[value][place]) for place in places]
                if name and name.endswith("_angle"):  # backprop is what they are measured from
                    entries = [(row, cell) for row, cell in entries if row.group.mode != "BP"]
                _mark_best(entries, value, comparison.tuned)

    labels = [_labels(comparison.rows, value) for value in values]
    headings = []
    short_headings = []
    kept: list[tuple[int, Value]] = []
    for x, column in enumerate(columns):
        having = [value for value in values if any(value(row_of[group])[0] for group in column)]
        kept += [(x, value) for value in having or values[:1]]
    for x, value in kept:
        column = columns[x]
        label = " or ".join(_labels([row_of[group] for group in column], value))
        last = [label] if sum(map(len, labels)) > 1 or not across else []
        levels = (level for key in across for level in _levels(comparison, column[0], key))
        headings.append((*levels, *last))
        short = ", ".join(filter(None, [names.of(column[0], across), *last]))
        is_named = not across or across[0] in (RULE, DATA, MODEL)
        short_headings.append(short if is_named else capitalised(short))
    body = []
    for y, line in enumerate(lines):
        stubs = [NONE if line[0].ignores(key) else names.value(line[0], key) for key in down]
        own = [cells[v].get((y, x), Cell()) for x, v in kept]
        body.append((tuple(stubs), own))

    every = [cell for own in cells.values() for cell in own.values()]
    shown = [*down, *across, *(["lr"] if "lr" in by_name else [])]
    caption = _caption(comparison, shown, labels, every, most, len(placed) > len(row_of))
    over_stubs = [capitalised(names.key(key)) for key in down]
    return PaperTable(over_stubs, headings, short_headings, body, caption)


def _labels(rows: list[Row], value: Value) -> list[str]:
    return list(dict.fromkeys(value(row)[1].label for row in rows if value(row)[0]))


def _arranged(comparison: Comparison, keys: list[str]) -> list[list[Group]]:
    """The groups of each line, or of each column. Variants of a rule do not share a line."""
    if RULE in keys:
        found = grouped(comparison.groups, lambda group: place_of(group, keys))
    else:
        found = columns_of(comparison.groups, keys)
    return sorted(found, key=lambda groups: comparison.names.order(groups[0], keys))


def _levels(comparison: Comparison, group: Group, key: str) -> list[str]:
    """A setting's name stands above its values."""
    value = NONE if group.ignores(key) else comparison.names.value(group, key)
    if key in (RULE, DATA, MODEL):
        return [value]
    return [capitalised(comparison.names.key(key)), value]


def _cell(placed: dict[Place, Row], place: Place, value: Value, most: int) -> Cell:
    row = placed[place]
    spread, metric = value(row)
    group = row.group
    marks = "".join(mark.kind.symbol for mark in row.marks)
    if spread is None:
        return Cell(marks=marks) if group.finished else Cell(group.runs[0].status)
    lacks_seed = len(group.finished) < len(group.runs) or _seeds(group) < most
    is_measured = metric not in (*COSTS.values(), RATE)
    figures = (value(other) for (_, x), other in placed.items() if x == place[1])
    column = [figure for figure, kind in figures if figure and kind == metric]
    return Cell(printed(spread, metric, column), incomplete=lacks_seed and is_measured, marks=marks)


def _seeds(group: Group) -> int:
    return len({run.seed for run in group.finished})


def _rivals(
    comparison: Comparison, placed: dict[Place, Row], down: list[str], across: list[str]
) -> list[list[Place]]:
    """The places that share a task and the swept settings. Of one rule, the settings compete."""
    task = comparison.task_keys
    if not varied([RULE], comparison.groups):
        return grouped(placed, lambda place: place_of(placed[place].group, task))
    side, beside_rule = (0, across) if RULE in across else (1, down)
    keys = [key for key in (*task, *swept_keys(comparison)) if key in beside_rule]
    return grouped(placed, lambda place: (place[side], place_of(placed[place].group, keys)))


def _mark_best(entries: list[tuple[Row, Cell]], value: Value, tuned: list[str]) -> None:
    """Shallow and the untrained row are rivals at any rank of LoRA, and the latter at any length.

    So they may be in several contests, and are bold only if each of these makes them so.
    """
    scored: dict[Group, Entry] = {}
    for row, cell in entries:
        spread, metric = value(row)
        if spread and row.competes:
            scored[row.group] = spread, metric, cell

    def contest(group: Group, without: Sequence[str] = ()) -> Hashable:
        return _contest(group, scored[group][1], [*tuned, *without])

    def joins(group: Group, first: Group) -> bool:
        idle = [key for key in _OF_TRAINED_LAYERS if key in group.runs[0].no_effect]
        return contest(group, idle) == contest(first, idle)

    beaten: list[Cell] = []
    for first, *_ in grouped(scored, contest):
        members = [group for group in scored if joins(group, first)]
        # A row that has only beaten the untrained one must not pass for the best of a larger table.
        counted = [g for g in members if len(members) == len(scored) or not g.is_untrained]
        if len(counted) > 1:
            rivals = [scored[group] for group in members]
            _mark_among(rivals)
            beaten += [cell for _, _, cell in rivals if not cell.best]
    for cell in beaten:
        cell.best = False


def _mark_among(rivals: list[Entry]) -> None:
    rivals.sort(key=lambda entry: entry[1].merit(entry[0].mean), reverse=True)
    best, _, winner = rivals[0]
    above_are_alike = True
    for spread, _, cell in rivals:
        is_alike = cell.text.split()[0] == winner.text.split()[0]  # a tie is judged as printed
        is_alike |= spread.mean == best.mean  # two columns may differ in their decimals
        gap = spread.minus(best)
        if gap and len(gap.by_seed) >= _LEAST_SEEDS and cell is not winner:
            # With few seeds the test has little power, so it cannot be the only bar.
            is_near = abs(spread.mean - best.mean) <= (best.deviation or 0)
            is_alike |= is_near and abs(gap.mean) <= (gap.half_width or 0)
            cell.was_tested = True
        # Or a noisy row would stand in bold below a plain one that is better.
        above_are_alike &= is_alike
        cell.best = above_are_alike


def _contest(group: Group, metric: Metric, tuned: list[str]) -> Hashable:
    """Equal for scores of one metric, from the same network after the same length of training."""
    is_loss = metric.name.endswith(f" {LOSS.name}")
    conditions = frozenset(
        (key, value)
        for key, value in group.settings.items()
        if key.startswith("model.") or key in _SAME_FOR_RIVALS
        if key not in (*_REGULARISERS, *tuned)
    )
    return metric, is_loss and group.finished[0].loss_units, conditions


def _caption(
    comparison: Comparison,
    shown: list[str],
    labels: list[list[str]],
    cells: list[Cell],
    most: int,
    repeats_rows: bool,
) -> str:
    """`labels` has those of each value that is shown."""
    groups = comparison.groups
    subject = ", ".join(" or ".join(own) for own in labels if own) or "no run finished"
    if not any(labels) and any(group.finished for group in groups):
        subject = "no rows can be compared"
    task = "" if {DATA, MODEL} <= set(shown) else captions.shared_task(comparison)
    subject = capitalised(f"{subject}, {task}" if task else subject)
    costs = [any(metric.label in own for metric in COSTS.values()) for own in labels]
    spread = "mean ± sample deviation over " if any("±" in cell.text for cell in cells) else ""
    has_feedback_seeds = any(len(group.finished) > _seeds(group) for group in groups)
    feedback = " and the seeds of the feedback" if has_feedback_seeds else ""

    sentences = [f"{subject}: {spread}{captions.seeds(comparison, most)}{feedback}."]
    if all(costs):
        sentences = [f"{subject}."]
    sentences.append(captions.costs([label for own in labels for label in own]))
    if any(COSTS["step_bytes"].label in own for own in labels):
        sentences.append(captions.uncounted_memory(groups))
    if any(label.endswith(f" {LOSS.name}") for own in labels for label in own):
        sentences.append(captions.regression_loss(comparison))
    if any(cell.was_tested for cell in cells):
        sentences.append(
            "Bold marks the best mean, and the next ones that are within its deviation and that "
            "a paired t-test (two-sided, 5%) cannot tell from it."
        )
    elif any(cell.best for cell in cells):
        reason = "" if all(costs) else "; a test needs three seeds"
        sentences.append(f"The best is in bold{reason}.")
    if repeats_rows:
        sentences.append("Where a setting has no effect on a row, the same runs are repeated.")
    if any(cell.incomplete for cell in cells):
        sentences.append("† Not every seed was run or finished.")
    sentences.append(captions.legend_of_marks(comparison))
    sentences.append(protocol(comparison, shown, with_rates=not all(costs)))
    return " ".join(filter(None, sentences))
