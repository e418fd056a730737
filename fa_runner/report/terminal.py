"""A comparison on the screen, within the terminal's width."""

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from fa_runner.report.captions import caption, notes
from fa_runner.report.comparison import Comparison
from fa_runner.report.tables import text_table

Column = list[str]  # its heading, then its cells
_GAP = 2


def print_comparison(comparison: Comparison) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    header, rows = text_table(comparison)
    columns = [list(column) for column in zip(header, *rows, strict=True)]
    keys, figures = columns[: len(comparison.columns)], columns[len(comparison.columns) :]
    for block in _blocks(keys, figures, _repeated(comparison, keys), console.width):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for column in block:
            if column in figures:
                table.add_column(column[0], justify="right", no_wrap=True)
            else:
                table.add_column(column[0], overflow="fold")
        for cells in zip(*(column[1:] for column in block), strict=True):
            table.add_row(*cells)
        console.print()
        console.print(table)
    # A terminal breaks lines between words; a file keeps each note on one line, for grep.
    console.print(caption(comparison), style="dim", soft_wrap=not console.is_terminal)
    for note in notes(comparison):
        console.print(note, style="yellow", soft_wrap=not console.is_terminal)


def _repeated(comparison: Comparison, keys: list[Column]) -> list[Column]:
    naming = ("mode.name", *comparison.naming)
    return [column for key, column in zip(comparison.columns, keys, strict=True) if key in naming]


def _blocks(
    keys: list[Column], figures: list[Column], repeated: list[Column], width: int
) -> list[list[Column]]:
    """Columns that do not fit go on in another block, so that no figure is cut or wrapped."""
    if _width([*keys, *figures]) <= width:
        return [[*keys, *figures]]
    if _width(repeated) > width // 2:
        keys = [["#", *map(str, range(1, len(keys[0])))], *keys]
        repeated = [column for column in keys if column[0] in ("#", "mode")]
    # The first block has all that names a row, and as many other keys as fit.
    blocks = [[column for column in keys if column in repeated or _width(keys) <= width]]
    for column in (c for c in (*keys, *figures) if c not in blocks[0]):
        if _width([*blocks[-1], column]) > width and blocks[-1] != repeated:
            blocks.append(list(repeated))
        blocks[-1].append(column)
    return blocks


def _width(columns: list[Column]) -> int:
    return sum(max(map(cell_len, column)) + _GAP for column in columns) - _GAP
