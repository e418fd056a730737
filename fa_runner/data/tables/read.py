"""From a table's grid of cells to rows of text under a header."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from fa_runner.data.tables.delimited import SAMPLED_LINES, too_many_cells
from fa_runner.data.tables.formats import Reading, read_grid
from fa_runner.errors import SetupError, listing, suggestion

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_SET_HEADER = (
    "Set dataset.header to the header's line, counted from 0, or to false if there is none."
)


class Table(NamedTuple):
    rows: pd.DataFrame  # by their lines' numbers from 1
    notes: list[str]  # on the lines that are no rows
    decimal: str | None  # the usual mark in such a file
    skipped: pd.Index  # the lines below the header that have text or separators, and are no rows
    as_written: pd.DataFrame | None  # the rows before they were tidied, if they were asked for
    has_header: bool


def read_table(path: str, reading: Reading, expected: Sequence[str | int]) -> Table:
    """The names of the `expected` columns show which line is the header."""
    grid = read_grid(path, reading)
    cells = grid.cells.apply(tidied)
    notes = list(grid.notes)
    filled = (cells.notna() & (cells != "")).sum(axis=1)
    written = cells.index[(filled > 0) | (cells.notna().sum(axis=1) > 1)]
    cells = cells[filled > 0]
    if len(cells) < 2:
        raise SetupError(f"{path} has no rows.")
    width = int(filled[filled > 0].quantile(0.9, interpolation="higher"))
    line = (
        0 if grid.has_keys else _header_line(cells, filled, width, reading.header, expected, path)
    )
    if line and line != cells.index[0]:
        notes.append(f"Left out: what stands above the header on line {line}")

    names, rows, repeats = _below_header(cells, line, path)
    remarks = (filled[rows.index] == 1) & (width > 2)
    for left_out, what in ((repeats, "repeat the header"), (remarks, "have a single cell")):
        if left_out.any():
            notes.append(f"Left out: lines that {what} ({_lines(left_out)})")
    rows = rows[~(repeats | remarks)]

    kept = [place for place, name in enumerate(names) if name or rows[place].fillna("").any()]
    rows = rows[kept].set_axis([names[place] or f"unnamed {place}" for place in kept], axis=1)
    if (short := rows.isna().any(axis=1)).any():
        notes.append(f"Lines that end early have gaps in their last columns ({_lines(short)})")
    if twice := [name for name, count in Counter(rows.columns).items() if count > 1]:
        raise SetupError(f"{path} has two columns named '{twice[0]}'. Rename one. {_SET_HEADER}")
    skipped = written[written > (line or 0)].difference(rows.index)
    untidy = None
    if reading.as_written:
        untidy = grid.cells.loc[rows.index, kept].set_axis(rows.columns, axis=1).fillna("")
    return Table(rows.fillna(""), notes, grid.decimal, skipped, untidy, line is not None)


def _below_header(
    cells: pd.DataFrame, line: int | None, path: str
) -> tuple[list[str], pd.DataFrame, pd.Series]:
    """The columns' names, the rows, and which of those repeat the header."""
    if line is None:
        header = cells.iloc[0].dropna()
        rows = cells
        names = [str(place) for place in range(len(header))]
    else:
        header = cells.loc[line].dropna()
        rows = cells.loc[line + 1 :]
        names = [" ".join(name.split()) for name in header]
    if len(longer := rows.index[(rows.iloc[:, len(names) :].fillna("") != "").any(axis=1)]):
        raise too_many_cells(path, f"line {longer[0]} has more than {len(names)} cells")
    rows = rows.iloc[:, : len(names)]
    return names, rows, (rows == header).all(axis=1) & (line is not None)


def columns_like(names: Iterable[str], wanted: str | int) -> list[str]:
    """The column of just this name, or else those that have it in any letter case."""
    matches = [name for name in names if _key(name) == _key(wanted)]
    return [str(wanted)] if wanted in matches else matches


def column_named(names: list[str], wanted: str | int, option: str) -> str:
    """By its name in any letter case, or by its number from 0."""
    numbered = [names[wanted]] if type(wanted) is int and -len(names) <= wanted < len(names) else []
    found = list(dict.fromkeys(columns_like(names, wanted) + numbered))
    if len(found) > 1:
        raise SetupError(
            f"{option}={wanted} could be the column '{found[0]}' or '{found[1]}'. Write the name "
            "exactly, and in quotes if it is a number."
        )
    if not found:
        raise SetupError(f"{option}: there is no column '{wanted}'. {suggestion(wanted, names)}")
    return found[0]


def lacks_header(header: Any) -> bool:
    return header is None or header is False or header == "none"


def tidied(cells: pd.Series) -> pd.Series:
    """One spelling for accents, wide letters and spaces."""
    return cells.map(_tidy, na_action="ignore").astype(object)


def _tidy(cell: str) -> str:
    """Raised digits and fractions stay as they are, or 10² would become 102."""
    if cell.isascii():
        return cell.strip()
    runs = itertools.groupby(cell, lambda sign: unicodedata.category(sign) == "No")
    parts = (unicodedata.normalize("NFC" if kept else "NFKC", "".join(run)) for kept, run in runs)
    return "".join(parts).strip()


def _header_line(
    cells: pd.DataFrame,
    filled: pd.Series,
    width: int,
    header: Any,
    targets: Sequence[str | int],
    path: str,
) -> int | None:
    if lacks_header(header):
        return None
    if type(header) is int:
        if not 0 <= header < cells.index[-1] - 1:
            raise SetupError(f"dataset.header={header}, but {path} has no rows below that line.")
        return int(cells.index[cells.index > header][0])
    if header not in ("auto", True):
        raise SetupError(f"dataset.header cannot be {header!r}. {_SET_HEADER}")
    top = cells.iloc[:SAMPLED_LINES].fillna("")
    line = int(next((n for n in top.index if 2 * filled[n] > width), top.index[0]))
    row = top.loc[line]
    below = top.loc[line + 1 :]
    wanted = {_key(name) for name in targets if isinstance(name, str)}
    naming = [n for n, found in top.iterrows() if wanted & set(map(_key, found))]
    if line in naming:
        return line
    if naming:
        raise SetupError(
            f"{path}: the target's name is on line {naming[0]}, not on line {line}. If what "
            f"stands above it is a title, set dataset.header={naming[0] - 1}."
        )
    numbered = row.tolist() == [str(place) for place in range(len(row))]
    data = [c for place, c in row.items() if c and (_NUMBER.fullmatch(c) or c in set(below[place]))]
    if data and not numbered and header is not True:
        raise SetupError(
            f"{path}: line {line} holds {listing(data)}, so it may be a row and not the header. "
            "Set dataset.header=false and give dataset.target as a number from 0, or set "
            f"dataset.header={line - 1}."
        )
    return line


def _key(name: str | int) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def _lines(marked: pd.Series) -> str:
    return listing(map(str, marked.index[marked]))
