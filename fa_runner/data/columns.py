"""What a table's column holds: numbers, categories, or nothing to learn from."""

import re
from typing import Any

import numpy as np
import pandas as pd

from fa_runner.errors import SetupError, listing

_GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "?", "\\n"}
# Beside text, these may be real values.
_GAPS_AMONG_NUMBERS = _GAPS | {"none", "-", "--", "–", "—", ".", "n.a.", "missing"}
_COMMA_NUMBER = r"[+-]?[\d.]*,\d+([eE][+-]?\d+)?"
_DRESSED_NUMBER = r"[(+-]?[$€£¥]?\s*-?\d[\d.,'’\s]*(%|[$€£¥])?[)-]?"
_WITH_UNIT = r"[+-]?\d[\d.,'’\s]*(°|[^\W\d_])[^\s\d]{0,11}[23]?|[A-Z]{3}\s-?\d[\d.,'’]*"
_DATE = r"\d{1,4}\.\s?\d{1,2}\.\s?\d{1,4}\.?(\s[\d.]+)?"
_MOSTLY = 0.9
_FEW = 10  # so few values with letters, as in "1st" or "36 months", serve well as categories
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|index|idx|uuid)$|^unnamed\b)|[a-z](Id|ID)$")


def gaps(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(_GAPS)


def numbers_in(cells: pd.Series, decimal: str) -> pd.Series | None:
    """NaN at gaps. None for text; and an error for numbers that would pass for text."""
    given = cells[~cells.str.lower().isin(_GAPS_AMONG_NUMBERS)].str.replace("−", "-")
    # A point among decimal commas may group thousands, so it must not parse.
    plain = given if decimal == "." else given.str.replace(".", "?").str.replace(",", ".")
    numbers = pd.to_numeric(plain, errors="coerce").astype(float)
    odd = given[~np.isfinite(numbers)]
    if odd.empty:
        return numbers.reindex(cells.index)
    dressed = odd.str.fullmatch(_DRESSED_NUMBER) & ~odd.str.fullmatch(_DATE)
    if given.nunique() > _FEW:
        dressed |= odd.str.fullmatch(_WITH_UNIT)
    if len(given) - len(odd) + dressed.sum() < _MOSTLY * len(given):
        return None
    fix = "Write plain numbers there, or name the column in dataset.drop."
    if decimal == "." and odd.str.fullmatch(_COMMA_NUMBER).all():
        fix = "For decimal commas, set dataset.decimal=comma; take out any that group thousands."
    elif decimal == "," and "." in odd.iloc[0]:
        fix = "With dataset.decimal=comma, a number cannot have a point."
    raise SetupError(
        f"The column '{cells.name}' holds numbers, but line {odd.index[0]} has "
        f"'{odd.iloc[0][:40]}'. {fix}"
    )


def describe_features(
    features: pd.DataFrame, columns: list[dict[str, Any]], left_out: dict[str, str]
) -> list[str]:
    numbers, categories, doubts = [], [], []
    for column in columns:
        name = column["name"]
        if "categories" in column:
            categories.append(f"{name} ({len(column['categories'])})")
            doubts += near_twins(name, features[name].unique().tolist())
        else:
            filled = features[name].isna().sum()
            numbers.append(f"{name} (gaps filled: {filled})" if filled else name)
    lines = {
        "Numbers": numbers,
        "Categories": categories,
        "Left out": [f"{name} ({reason})" for name, reason in left_out.items()],
    }
    return [
        f"{kind}: {listing(names, most=100)}" for kind, names in lines.items() if names
    ] + doubts


def near_twins(name: str, values: list[str]) -> list[str]:
    """A note on values that may be one value, typed in two ways."""
    first: dict[str, str] = {}
    for value in values:
        if first.setdefault(value.casefold().rstrip("."), value) != value:
            twin = first[value.casefold().rstrip(".")]
            return [f"In {name}, '{twin}' and '{value}' count as different. Is one mistyped?"]
    return []


def reason_to_leave_out(column: pd.Series, is_first: bool) -> str | None:
    """`column` holds numbers with NaN at its gaps, or text with "" there."""
    values = column.dropna() if column.dtype.kind == "f" else column[column != ""]
    distinct = values.nunique()
    if distinct == 0:
        return "empty"
    if column.nunique(dropna=False) == 1:
        return "always the same"
    varied = distinct > max(10, len(values) // 2)
    if values.dtype.kind != "f":
        return "free text, dates or an identifier" if varied else None
    if not varied or (values % 1).any():
        return None
    # Rows may have been taken out since they were numbered.
    counts_rows = distinct == len(values) >= _MOSTLY * (values.max() - values.min())
    named = _IDENTIFIER.search(str(values.name))
    return "an identifier" if named or (is_first and counts_rows) else None
