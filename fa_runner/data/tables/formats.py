"""From a file of any of a table's formats to a grid of cells that hold text."""

import json
import math
import zipfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from fa_runner.data.in_memory import held_at, is_in_memory
from fa_runner.data.source import require_readable, require_room
from fa_runner.data.tables.delimited import read_delimited
from fa_runner.data.texts import read_text
from fa_runner.errors import SetupError, first_line, listing

_GROWTH = 40  # every cell is a Python string at first
_JSON = {".jsonl", ".ndjson", ".json"}
_PACKED = {".gz", ".bz2", ".xz", ".zst", ".zip", ".tar"}
_OTHER_FORMATS = {
    **{".xls": "Excel 97", ".xlsb": "binary Excel", ".ods": "OpenDocument", ".numbers": "Numbers"},
    **{".xml": "XML", ".html": "HTML", ".pdf": "PDF"},
    **{".feather": "Feather", ".arrow": "Arrow", ".orc": "ORC", ".h5": "HDF5", ".hdf5": "HDF5"},
    **{".arff": "ARFF", ".sav": "SPSS", ".dta": "Stata", ".sas7bdat": "SAS", ".mat": "MATLAB"},
    **{".rds": "R", ".rdata": "R", ".pkl": "pickle", ".pickle": "pickle", ".npy": "NumPy"},
    **{".npz": "NumPy", ".db": "SQLite", ".sqlite": "SQLite", ".7z": "7-Zip", ".rar": "RAR"},
}


@dataclass(frozen=True)
class Reading:
    """How to read a table's file."""

    header: int | bool | str | None = "auto"
    encoding: str = "auto"
    sheet: str | int | None = None
    max_bytes: float = math.inf
    as_written: bool = False  # the cells are also wanted as they are before they are tidied


class Grid(NamedTuple):
    cells: pd.DataFrame  # by line from 1; those that a short line lacks are missing
    notes: list[str]
    decimal: str | None  # the usual mark in such a file
    has_keys: bool = False  # the columns' names stand in no line, and are given as line 0


def read_grid(path: str, reading: Reading) -> Grid:
    if is_in_memory(path):
        return Grid(held_at(path), [], ".", has_keys=True)
    suffix = Path(path).suffix.lower()
    require_readable(path, 1, reading.max_bytes)
    if suffix in _OTHER_FORMATS:
        raise SetupError(
            f"{path} is in the {_OTHER_FORMATS[suffix]} format, which dataset=csv does not read. "
            "Save it as CSV, JSON Lines, .xlsx or Parquet."
        )
    if suffix not in (".xlsx", ".xlsm", ".parquet", ".pq"):
        return _from_text(path, reading)
    try:
        if suffix.startswith(".xl"):
            values = _sheet(path, reading.sheet, reading.max_bytes)
        else:
            values = _parquet(path, reading.max_bytes)
    except SetupError:
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        raise SetupError(f"Cannot read {path}: {first_line(error)}") from None
    return Grid(values.set_axis(range(1, len(values) + 1)), [], ".")


def _from_text(path: str, reading: Reading) -> Grid:
    text, notes = read_text(path, reading.encoding, _GROWTH, reading.max_bytes)
    suffixes = [it for it in map(str.lower, Path(path).suffixes) if it not in _PACKED]
    if _JSON.intersection(suffixes[-1:]):
        return Grid(_json_lines(text, path, reading.max_bytes), notes, ".", has_keys=True)
    cells, joined, separator = read_delimited(text, path, reading.as_written)
    return Grid(cells, notes + joined, "." if separator == "," else None)


def _json_lines(text: str, path: str, max_bytes: float) -> pd.DataFrame:
    """Numbers stay as they are written. `pd.read_json` would make floats of codes beside a gap."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            records[number] = _cells_of(decoder.decode(line).items())
        except (ValueError, AttributeError, RecursionError):
            raise SetupError(
                f"{path} is not in the JSON Lines format: line {number} is not one whole object, "
                'such as {"size": 2, "kind": "a"}.'
            ) from None
    names = {name: name for record in records.values() for name in record}
    require_room(len(records) * len(names) * _GROWTH, max_bytes, f"Reading {path}")
    cells = pd.DataFrame([names, *records.values()], [0, *records], dtype=object)
    return cells.set_axis(range(len(names)), axis=1).fillna("")


def _cells_of(entries: Any, prefix: str = "") -> dict[str, str]:
    """An inner object gives columns such as user.age, and a list a cell such as comedy|drama."""
    cells: dict[str, str] = {}
    for key, value in entries:
        if isinstance(value, dict):
            cells |= _cells_of(value.items(), f"{prefix}{key}.")
            continue
        items = value if isinstance(value, list) else [value]
        cell = "|".join(str(item) for item in items if item is not None)
        cells[prefix + key] = cell.encode(errors="replace").decode()  # JSON allows half an emoji
    return cells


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
    return frame_as_text(pd.read_parquet(path))


def frame_as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """The columns' names are row 0. An index that has a name counts as a column."""
    if any(name and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    header = pd.DataFrame([map(str, frame)], dtype=object)
    rows = _as_text(frame.set_axis(range(frame.shape[1]), axis=1))
    return pd.concat([header, rows], ignore_index=True)


def _as_text(values: pd.DataFrame) -> pd.DataFrame:
    """As pandas would write them to a CSV file."""
    return values.astype(str).astype(object).mask(values.isna(), "")
