"""Cells that span lines: a paragraph in quotes, or the rows between two stray quotes."""

import numpy as np
import pandas as pd

from fa_runner.errors import SetupError, listing

_FEW_COLUMNS = 3  # prose may well have as many commas as such a row


def numbered_by_line(
    cells: pd.DataFrame, separator: str, path: str
) -> tuple[pd.DataFrame, list[str]]:
    """Each row under the line on which it starts, from 1, and a note on those that go on."""
    columns = int(cells.notna().sum(axis=1).quantile(0.9, interpolation="higher"))
    breaks, suspects = np.zeros(len(cells), int), []
    for _, column in cells.items():
        for row, cell in enumerate(column.tolist()):
            if isinstance(cell, str) and "\n" in cell:
                breaks[row] += cell.count("\n")
                suspects += [row] * _holds_rows(cell, separator, columns)
    lines = np.arange(len(cells)) + breaks.cumsum() - breaks + 1
    if suspects:
        row = min(suspects)
        raise SetupError(
            f"{path}: a quote on line {lines[row]} is not closed until line "
            f"{lines[row] + breaks[row]}, so the rows between would be one cell. Take it out, or "
            'write a quote that stands alone as """".'
        )
    spans = [f"{lines[row]} to {lines[row] + breaks[row]}" for row in breaks.nonzero()[0]]
    notes = [f"Quotes join several lines into one row (lines {listing(spans)})"] if spans else []
    return cells.set_axis(lines), notes


def _holds_rows(cell: str, separator: str, columns: int) -> bool:
    """A ditto mark is a whole cell, so a separator or a line's end is on both sides of it."""
    edges = (separator, "\n", "\r")
    dittos = cell.startswith(edges) and cell.endswith(edges)
    as_wide = cell.count(separator) >= 0.9 * cell.count("\n") * (columns - 1)
    if dittos or not as_wide:
        return as_wide
    first, *between, last = (line.count(separator) for line in cell.split("\n"))
    return columns > _FEW_COLUMNS and {first + last, *between} == {columns - 1}
