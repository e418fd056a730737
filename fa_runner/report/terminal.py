"""The one table that the terminal shows. What it has no room for is in the report's files."""

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from fa_runner.report.captions import caption, notes
from fa_runner.report.comparison import Comparison
from fa_runner.report.names import RULE
from fa_runner.report.paper import PaperTable
from fa_runner.report.search_hint import search_commands
from fa_runner.report.tables import heading_of, text_table
from fa_runner.report.text import one_line, title

Column = list[str]  # its heading, then its cells
_GAP = 2
_MOST_NOTES = 12
_MOST_COMMANDS = 4


def print_comparison(comparison: Comparison) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    header, rows = text_table(comparison)
    columns = {column[0]: list(column) for column in zip(header, *rows, strict=True)}
    keys = header[: len(comparison.columns)]
    naming = [title(key) for key in (RULE, *comparison.naming)]
    scores = [heading_of("test", group.metric) for group in comparison.groups if group.finished]
    kept = [name for name in header if name in (*naming, "n", "remarks", *scores)]
    for name in sorted(header, key=lambda name: _unimportance(name, keys)):
        if name not in kept and _width([columns[it] for it in (*kept, name)]) <= console.width:
            kept.append(name)
    shown = [columns[name] for name in header if name in kept]
    _print_table(console, shown, len(set(keys) & set(kept)))
    text = caption(comparison)
    if left_out := [name for name in header if name not in kept]:
        text += f" report.html also has the columns {', '.join(left_out)}."
    _print_below(console, text, comparison)


def print_paper_table(table: PaperTable, comparison: Comparison) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    rows = [
        [*names, *(f"{cell.text}{cell.symbols}{'*' if cell.best else ''}" for cell in cells)]
        for names, cells in table.rows
    ]
    columns = [list(map(one_line, column)) for column in zip(table.header, *rows, strict=True)]
    _print_table(console, columns, len(table.stubs))
    has_bold = any(cell.best for _, cells in table.rows for cell in cells)
    text = f"{table.caption} * stands for bold." if has_bold else table.caption
    _print_below(console, one_line(text), comparison)


def _unimportance(name: str, keys: list[str]) -> int:
    """Columns of equal importance are taken from left to right, while there is room."""
    if name.startswith("vs "):
        return 0
    if name in ("lr", "step MB") or name.startswith(("val ", "angle ")):
        return 1
    return 3 if name in keys else 2


def _width(columns: list[Column]) -> int:
    return sum(max(map(cell_len, column)) + _GAP for column in columns) - _GAP


def _print_table(console: Console, columns: list[Column], keys: int) -> None:
    """The first `keys` columns hold names, which may be folded. No figure is cut or wrapped."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns[:keys]:
        table.add_column(column[0], overflow="fold")
    for column in columns[keys:]:
        width = max(map(cell_len, [*column[0].split(), *column[1:]]))
        table.add_column(column[0], justify="right", min_width=width)
    for cells in zip(*(column[1:] for column in columns), strict=True):
        table.add_row(*cells)
    console.print()
    console.print(table, crop=False)


def _print_below(console: Console, text: str, comparison: Comparison) -> None:
    # A terminal breaks lines between words; a file keeps each note on one line, for grep.
    console.print(text, style="dim", soft_wrap=not console.is_terminal)
    lines = notes(comparison)
    if len(lines) > _MOST_NOTES:  # the last ones are of runs that did not finish
        half = _MOST_NOTES // 2
        gap = f"… and {len(lines) - _MOST_NOTES} more notes, which report.html has …"
        lines = [*lines[:half], gap, *lines[-half:]]
    for line in lines:
        console.print(line, style="yellow", soft_wrap=not console.is_terminal)
    _print_search_commands(console, search_commands(comparison))


def _print_search_commands(console: Console, commands: list[str]) -> None:
    if commands:
        console.print("To search the rates instead of borrowing them:")
    for command in commands[:_MOST_COMMANDS]:
        console.print(command, soft_wrap=True)  # a broken line could not be pasted
    if more := commands[_MOST_COMMANDS:]:
        console.print(f"… and {len(more)} more. Each is the command in a run's result.json.")
