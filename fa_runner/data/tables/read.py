"""From a table's file (delimited, aligned, Excel or Parquet) to rows of text under a header."""

import csv
import io
import itertools
import math
import re
import unicodedata
import zipfile
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fa_runner.data.source import require_readable, require_room
from fa_runner.data.texts import read_text
from fa_runner.errors import SetupError, first_line, listing, suggestion

_SAMPLED_LINES = 200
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


def read_table(
    path: str,
    header: Any,
    encoding: str,
    sheet: str | int | None,
    targets: list[str | int],
    max_bytes: float = math.inf,
    has_text: bool = False,
) -> Table:
    """`has_text` asks for `as_written`."""
    cells, notes, decimal = read_grid(path, encoding, sheet, max_bytes, has_text)
    untidy = cells if has_text else None
    cells = cells.apply(tidied)
    filled = (cells.notna() & (cells != "")).sum(axis=1)
    written = cells.index[(filled > 0) | (cells.notna().sum(axis=1) > 1)]
    cells = cells[filled > 0]
    if len(cells) < 2:
        raise SetupError(f"{path} has no rows.")
    width = int(filled[filled > 0].quantile(0.9, interpolation="higher"))
    line = _header_line(cells, filled, width, header, targets, path)
    if line is None:
        named = cells.iloc[0].dropna()
        names, rows = [str(place) for place in range(len(named))], cells
    else:
        named, rows = cells.loc[line].dropna(), cells.loc[line + 1 :]
        names = [" ".join(name.split()) for name in named]
        if line != cells.index[0]:
            notes.append(f"Left out: what stands above the header on line {line}")
    if len(longer := rows.index[(rows.iloc[:, len(names) :].fillna("") != "").any(axis=1)]):
        raise too_many_cells(path, f"line {longer[0]} has more than {len(names)} cells")
    rows = rows.iloc[:, : len(names)]
    repeats = (rows == named).all(axis=1) & (line is not None)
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
    if untidy is not None:
        untidy = untidy.loc[rows.index, kept].set_axis(rows.columns, axis=1).fillna("")
    return Table(rows.fillna(""), notes, decimal, skipped, untidy)


def column_named(names: list[str], wanted: str | int, option: str) -> str:
    """By its name in any letter case, or by its number from 0."""
    matches = [name for name in names if _key(name) == _key(wanted)]
    matches = [str(wanted)] if wanted in matches else matches
    numbered = [names[wanted]] if type(wanted) is int and -len(names) <= wanted < len(names) else []
    found = list(dict.fromkeys(matches + numbered))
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
    targets: list[str | int],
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
    top = cells.iloc[:_SAMPLED_LINES].fillna("")
    line = int(next((n for n in top.index if 2 * filled[n] > width), top.index[0]))
    row, below = top.loc[line], top.loc[line + 1 :]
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


_GROWTH = 40  # every cell is a Python string at first
_SEPARATORS = "\t;|,"  # of two that fit, the comma is the likelier to be part of a cell
_OTHER_FORMATS = {
    **{".xls": "Excel 97", ".xlsb": "binary Excel", ".ods": "OpenDocument", ".numbers": "Numbers"},
    **{".json": "JSON", ".jsonl": "JSON Lines", ".xml": "XML", ".html": "HTML", ".pdf": "PDF"},
    **{".feather": "Feather", ".arrow": "Arrow", ".orc": "ORC", ".h5": "HDF5", ".hdf5": "HDF5"},
    **{".arff": "ARFF", ".sav": "SPSS", ".dta": "Stata", ".sas7bdat": "SAS", ".mat": "MATLAB"},
    **{".rds": "R", ".rdata": "R", ".pkl": "pickle", ".pickle": "pickle", ".npy": "NumPy"},
    **{".npz": "NumPy", ".db": "SQLite", ".sqlite": "SQLite", ".7z": "7-Zip", ".rar": "RAR"},
}


class Grid(NamedTuple):
    cells: pd.DataFrame  # by line from 1; those that a short line lacks are missing
    notes: list[str]
    decimal: str | None  # the usual mark in such a file


def read_grid(
    path: str, encoding: str, sheet: str | int | None, max_bytes: float, has_text: bool
) -> Grid:
    suffix = Path(path).suffix.lower()
    require_readable(path, 1, max_bytes)
    if suffix in _OTHER_FORMATS:
        raise SetupError(
            f"{path} is in the {_OTHER_FORMATS[suffix]} format, which dataset=csv does not read. "
            "Save it as CSV, .xlsx or Parquet."
        )
    if suffix not in (".xlsx", ".xlsm", ".parquet", ".pq"):
        return _from_text(*read_text(path, encoding, _GROWTH, max_bytes), path, has_text)
    try:
        is_excel = suffix.startswith(".xl")
        values = _sheet(path, sheet, max_bytes) if is_excel else _parquet(path, max_bytes)
    except SetupError:
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        raise SetupError(f"Cannot read dataset.path={path}: {first_line(error)}") from None
    return Grid(values.set_axis(range(1, len(values) + 1)), [], ".")


def too_many_cells(path: str, cause: str) -> SetupError:
    return SetupError(
        f"Cannot read {path}: {cause}. A cell that holds the separator or a decimal comma needs a "
        "pair of quotes, and a quote that opens a cell must be closed. If a title stands above "
        "the header, set dataset.header to the header's line, counted from 0."
    )


def _library(name: str, extra: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise SetupError(
            f"This file needs {name.partition('.')[0]}: pip install 'fa-runner[{extra}]'."
        ) from None


def _sheet(path: str, sheet: str | int | None, max_bytes: float) -> pd.DataFrame:
    _library("openpyxl", "excel")
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    require_room(unpacked * _GROWTH / 4, max_bytes, f"Reading {path}")  # most of it is markup
    sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False)
    filled = [name for name, cells in sheets.items() if cells.size]
    if type(sheet) is int and str(sheet) not in sheets and 0 <= sheet < len(sheets):
        sheet = list(sheets)[sheet]
    names = [name for name in filled if sheet is None or name.lower() == str(sheet).lower()]
    if len(names) != 1:
        raise SetupError(
            f"Set dataset.sheet to one of the sheets of {path}: {listing(filled, 12)}."
        )
    return _as_text(sheets[names[0]])


def _parquet(path: str, max_bytes: float) -> pd.DataFrame:
    about = _library("pyarrow.parquet", "parquet").read_metadata(path)
    stored = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
    cells = about.num_rows * about.num_columns
    require_room(4 * stored + cells * 6 * _GROWTH, max_bytes, f"Reading {path}")
    rows = pd.read_parquet(path)
    rows = rows.reset_index() if any(rows.index.names) else rows
    rows, header = rows.set_axis(range(rows.shape[1]), axis=1), pd.DataFrame([map(str, rows)])
    return pd.concat([header.astype(object), _as_text(rows)])


def _as_text(values: pd.DataFrame) -> pd.DataFrame:
    """As pandas would write them to a CSV file."""
    return values.astype(str).astype(object).mask(values.isna(), "")


def _from_text(text: str, notes: list[str], path: str, has_text: bool) -> Grid:
    lines = list(itertools.islice(filter(str.strip, io.StringIO(text)), _SAMPLED_LINES))
    options: dict[str, Any] = {
        "header": None,
        "dtype": object,
        "na_filter": False,
        "skip_blank_lines": False,
    }
    try:
        separator, width = _separator(lines)
        if separator is None:
            raise SetupError(
                f"{path} is no table: it needs rows whose cells are separated by commas, "
                "semicolons, tabs, bars or spaces."
            )
        if not width:
            pieces = pd.read_fwf(io.StringIO(text), infer_nrows=2**62, **options)
            to_the_right = len({len(line.rstrip()) for line in lines}) == 1
            return Grid(_rejoined(pieces, to_the_right), notes, None)
        if separator == " ":
            text = "\n".join(line.replace("\t", " ").strip() for line in text.split("\n"))
        # A space in front of a text is part of it, unless every line has one behind a separator.
        is_spaced = separator == " " or all(f"{separator} " in line for line in lines)
        options["skipinitialspace"] = is_spaced or not has_text
        options |= {"names": range(width), "engine": "python"}
        cells = pd.read_csv(io.StringIO(text), sep=separator, **options)
    except (pd.errors.ParserError, csv.Error) as error:
        raise too_many_cells(path, first_line(error)) from None
    cells, joined = numbered_by_line(cells, separator, path)
    return Grid(cells, notes + joined, "." if separator == "," else None)


def _separator(lines: list[str]) -> tuple[str | None, int]:
    """The one that gives most lines the same number of cells, and the most cells that it gives.

    That number is 0 for aligned columns whose cells hold spaces themselves.
    """

    def widths(mark: str, lines: list[str]) -> list[int]:
        return [len(row) for row in csv.reader(lines, delimiter=mark, skipinitialspace=True)]

    def agreeing(found: list[int]) -> int:
        return max(Counter(width for width in found if width > 1).values(), default=0)

    best = max(_SEPARATORS, key=lambda mark: agreeing(widths(mark, lines)))
    found = widths(best, lines)
    spaced = widths(" ", [line.replace("\t", " ").strip() for line in lines])
    evenly_spaced = 1 < agreeing(spaced) == len(lines)
    # Aligned numbers may have a tab before a last column of text.
    is_one_tab = evenly_spaced and best == "\t" and max(found) == 2 and "  " in lines[-1]
    if agreeing(found) > max(1, len(found) / 3) and not is_one_tab:
        return best, max(found)
    if evenly_spaced:
        return " ", spaced[0]
    return " " if agreeing(spaced) > 1 and any("  " in line for line in lines) else None, 0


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
    """Whether a quoted cell is really several rows, caught between two stray quotes."""
    edges = (separator, "\n", "\r")
    dittos = cell.startswith(edges) and cell.endswith(edges)
    as_wide = cell.count(separator) >= 0.9 * cell.count("\n") * (columns - 1)
    if dittos or not as_wide:
        return as_wide
    first, *between, last = (line.count(separator) for line in cell.split("\n"))
    return columns > _FEW_COLUMNS and {first + last, *between} == {columns - 1}
