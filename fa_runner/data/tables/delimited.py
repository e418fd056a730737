"""From text whose cells are delimited or aligned to a grid of cells."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from fa_runner.errors import SetupError, first_line, listing

SAMPLED_LINES = 200
_SEPARATORS = "\t;|,"  # of two that fit, the comma is the likelier to be part of a cell
_AS_TEXT: dict[str, Any] = {
    "header": None,
    "dtype": object,
    "na_filter": False,
    "skip_blank_lines": False,
}
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_QUOTED_BY_R = re.compile(r'"(?:\\"|[^"])*+"')  # write.table puts a backslash before a quote


def read_delimited(
    text: str, path: str, has_text: bool
) -> tuple[pd.DataFrame, list[str], str | None]:
    """The cells by their lines' numbers from 1, notes, and the separator."""
    lines = list(itertools.islice(_filled_lines(text), SAMPLED_LINES))
    text, quoting = _with_quoting(text)
    try:
        with _cells_of_any_length():
            separator, width = _separator(text, lines, quoting)
            if separator is None:
                raise SetupError(
                    f"{path} is no table: it needs rows whose cells are separated by commas, "
                    "semicolons, tabs, bars or spaces."
                )
            if not width:
                return _aligned(text, lines), [], separator
            if separator == " ":
                text = "\n".join(map(_spaced, text.split("\n")))
            # A space in front of a text is part of it, unless each line has one behind a separator.
            is_spaced = separator == " " or all(f"{separator} " in line for line in lines)
            cells = pd.read_csv(
                io.StringIO(text),
                sep=separator,
                names=range(width),
                quoting=quoting,
                skipinitialspace=is_spaced or not has_text,
                engine="python",  # which tells a short line from one with empty cells
                **_AS_TEXT,
            )
    except (pd.errors.ParserError, csv.Error) as error:
        raise too_many_cells(path, first_line(error)) from None
    return *_numbered_by_line(cells, separator, path), separator


def too_many_cells(path: str, cause: str) -> SetupError:
    return SetupError(
        f"Cannot read {path}: {cause}. A cell that holds the separator or a decimal comma needs a "
        "pair of quotes, and a quote that opens a cell must be closed. If a title stands above "
        "the header, set dataset.header to the header's line, counted from 0."
    )


def _filled_lines(text: str) -> Iterator[str]:
    return filter(str.strip, io.StringIO(text))


def _spaced(line: str) -> str:
    return line.replace("\t", " ").strip()


@contextlib.contextmanager
def _cells_of_any_length() -> Iterator[None]:
    """The csv module's limit holds for the whole process."""
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _with_quoting(text: str) -> tuple[str, Any]:
    """The text to parse, and the csv module's constant for its quotes.

    If every line has the header's number of tabs, no cell holds a tab or a line break. Quotes are
    then ordinary characters, unless they stand just as a spreadsheet or R would have put them.
    """
    if '"' not in text or "\t" not in text:
        return text, csv.QUOTE_MINIMAL
    lines = itertools.dropwhile(lambda line: "\t" not in line, _filled_lines(text))
    rows = [line.split("\t") for line in lines]
    if len(set(map(len, rows))) != 1:
        return text, csv.QUOTE_MINIMAL
    quoted = [[cell.strip() for cell in row if cell.lstrip().startswith('"')] for row in rows]
    cells = list(itertools.chain.from_iterable(quoted))
    is_habit = len(quoted[0]) == len(rows[0]) or 2 * sum(map(bool, quoted)) > len(rows)
    is_needed = any(re.search('[",;]|^$', cell[1:-1]) for cell in cells)
    has_bare_quote = sum(cell.count('"') for cell in cells) < text.count('"')
    if not cells or is_habit or (is_needed and not has_bare_quote):
        if all(map(_QUOTED.fullmatch, cells)):
            return text, csv.QUOTE_MINIMAL
        if all(map(_QUOTED_BY_R.fullmatch, cells)):
            return text.replace('\\"', '""'), csv.QUOTE_MINIMAL
    return text, csv.QUOTE_NONE


def _separator(text: str, lines: list[str], quoting: Any) -> tuple[str | None, int]:
    """The one that gives most rows the same number of cells, and the most cells that it gives.

    That number is 0 for aligned columns whose cells hold spaces themselves.
    """

    def widths(mark: str, lines: Iterable[str]) -> list[int]:
        rows = csv.reader(lines, delimiter=mark, skipinitialspace=True)
        return [len(row) for row in itertools.islice(rows, SAMPLED_LINES)]

    def agreeing(found: list[int]) -> int:
        return max(Counter(width for width in found if width > 1).values(), default=0)

    if quoting == csv.QUOTE_NONE:
        best = "\t"
        found = [line.count("\t") + 1 for line in lines]
    else:
        by_mark = {mark: widths(mark, _filled_lines(text)) for mark in _SEPARATORS}
        best, found = max(by_mark.items(), key=lambda item: agreeing(item[1]))
    spaced = widths(" ", map(_spaced, lines))
    evenly_spaced = 1 < agreeing(spaced) == len(lines)
    # Aligned numbers may have a tab before a last column of text.
    is_one_tab = evenly_spaced and best == "\t" and max(found) == 2 and "  " in lines[-1]
    if agreeing(found) > max(1, len(found) / 3) and not is_one_tab:
        return best, max(found)
    if evenly_spaced:
        return " ", spaced[0]
    return " " if agreeing(spaced) > 1 and any("  " in line for line in lines) else None, 0


def _aligned(text: str, lines: list[str]) -> pd.DataFrame:
    pieces = pd.read_fwf(io.StringIO(text), infer_nrows=2**62, **_AS_TEXT)
    return _rejoined(pieces, to_the_right=len({len(line.rstrip()) for line in lines}) == 1)


def _rejoined(pieces: pd.DataFrame, to_the_right: bool) -> pd.DataFrame:
    """pandas cuts wherever all lines have a space, which may be inside a heading or a long cell.

    Such a piece has nothing below it or nothing above, and belongs to the column that it extends.
    """
    columns: list[pd.Series] = []
    for _, piece in list(pieces.fillna("").items())[:: -1 if to_the_right else 1]:
        is_heading = (piece.iloc[1:] == "").all()
        is_cell = columns and not piece.iloc[0] and (piece.iloc[1:] == "").any()
        if (columns and is_heading) or (is_cell and _holds_text(columns[-1])):
            parts = (piece, columns[-1]) if to_the_right else (columns[-1], piece)
            columns[-1] = (parts[0] + " " + parts[1]).str.strip()
        else:
            columns.append(piece)
    cells = pd.concat(columns[:: -1 if to_the_right else 1], axis=1, ignore_index=True)
    return cells.set_axis(range(1, len(cells) + 1))


def _holds_text(column: pd.Series) -> bool:
    return bool(pd.to_numeric(column, errors="coerce").isna().mean() > 0.5)


_FEW_COLUMNS = 3  # prose may well have as many commas as such a row


def _numbered_by_line(
    cells: pd.DataFrame, separator: str, path: str
) -> tuple[pd.DataFrame, list[str]]:
    """Each row under the line on which it starts, from 1, and a note on those that go on."""
    columns = int(cells.notna().sum(axis=1).quantile(0.9, interpolation="higher"))
    breaks = np.zeros(len(cells), int)
    suspects = []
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
    """Whether a quoted cell is really several rows, caught between two stray quotes."""
    edges = (separator, "\n", "\r")
    dittos = cell.startswith(edges) and cell.endswith(edges)
    as_wide = cell.count(separator) >= 0.9 * cell.count("\n") * (columns - 1)
    if dittos or not as_wide:
        return as_wide
    first, *between, last = (line.count(separator) for line in cell.split("\n"))
    return columns > _FEW_COLUMNS and {first + last, *between} == {columns - 1}
