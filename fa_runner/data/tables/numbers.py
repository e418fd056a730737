"""Reading a table's cells as amounts or times, in the notation that the table shows.

"1,234" and "01/02/2020" each have two readings. Such a column follows the columns that have only
one, or else the user's setting, and is refused if there is neither.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from fa_runner.data.tables.gaps import Gaps
from fa_runner.errors import SetupError

_MOSTLY = 0.9
_FEW = 10  # so few values with letters, as in "1st" or "36 months", serve well as categories

_CURRENCY = "[$€£¥₹]"
_AMOUNT = re.compile(
    rf"(?P<sign>[(+-]?)(?P<before>{_CURRENCY}\s?|[A-Z]{{3}}\s)?(?P<inner>[(-]?)"
    r"(?P<digits>\d(?:[\d.,'’ ]*\d)?\.?|[.,]\d+)(?P<exponent>[eE][+-]?\d+)?"
    rf"(?P<after>\s?(?:%|{_CURRENCY}|(?:°|[^\W\d_])[^\s\d)]{{0,11}}[23]?))?(?P<last>[)-]?)"
)
_WRITTEN = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}((?:[{other}'’ ]\d{{2,3}})*[{other}'’ ]\d{{3}}))([{mark}]\d*)?"
    )
    for mark, other in (".,", ",.")
}
_GROUPED = r"0|[+-]?[1-9]\d{0,2}(\.\d{3})?"

_CLOCK = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)?(\s?[ap]m)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY_AND_MONTH = re.compile(r"(\d\d?)[-/.]\s?(\d\d?)[-/.]")
_TIME = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d{4}[-/]\d\d|\d\d?[-/]\d\d?[-/](\d\d){1,2}"
    r"|\d\d?\.\s?\d\d?\.\s?\d{4}\.?|\d\d\.\d\d\.\d\d"
    rf"|([a-z]+,\s)?(\d\d?[- ]?{_MONTH},?[- ]?(\d\d){{1,2}}|{_MONTH}\s(\d\d?[a-z]*,?\s)?\d{{4}}))"
    rf"([T,\s]+{_CLOCK}\s?(Z|UTC|[+-]\d\d:?\d\d)?)?|{_CLOCK}",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Notation:
    """None is what the user has not said."""

    decimal: str | None = None
    day_first: bool | None = None
    gaps: Gaps = field(default_factory=Gaps)
    usual_decimal: str | None = None  # in a file of this kind


@dataclass
class Numbers:
    """The columns that hold numbers or times, with NaN at their gaps. A time is a count of days."""

    notation: Notation  # with what the table has shown
    columns: dict[str, pd.Series] = field(default_factory=dict)
    times: set[str] = field(default_factory=set)
    units: dict[str, str] = field(default_factory=dict)
    codes: dict[str, set[float]] = field(default_factory=dict)  # the numbers that became gaps


def read_numbers(
    rows: pd.DataFrame, notation: Notation, lenient: Collection[str] = (), expected: bool = False
) -> Numbers:
    """Numbers that would pass for text are an error, but in the `lenient` columns.

    If numbers are `expected`, a few values with a unit are not taken for categories.
    """
    amounts = {}
    times = {}
    gaps = notation.gaps
    for name, cells in rows.items():
        given = cells[~gaps.among_numbers(cells)]
        try:
            if (readings := _amounts(given, gaps, expected)) is not None:
                gaps.require_allowed(cells)
                amounts[name] = given, readings
            elif _mostly(given, _TIME):
                gaps.require_allowed(cells)
                times[name] = given
        except SetupError:
            if name not in lenient:
                raise
    marks = {mark for _, readings in amounts.values() for mark in readings if len(readings) == 1}
    orders = {_day_first(given) for given in times.values()} - {None}
    shown = replace(
        notation,
        usual_decimal=marks.pop() if len(marks) == 1 else notation.usual_decimal,
        day_first=orders.pop()
        if len(orders) == 1 and notation.day_first is None
        else notation.day_first,
    )
    found = Numbers(shown)
    for name, (given, readings) in amounts.items():
        values = _chosen(given, readings, shown).reindex(rows.index)
        is_code = values.isin(gaps.numbers(name))
        found.columns[name] = values.mask(is_code)
        found.codes[name] = set(values[is_code]) | gaps.numbers_spelled_in(rows[name])
        found.units[name] = _first_unit(given)
    for name, given in times.items():
        if (days := _days(given, shown)) is not None:
            found.columns[name] = days.reindex(rows.index)
            found.times.add(name)
    return found


def _mostly(given: pd.Series, pattern: re.Pattern[str]) -> bool:
    some = given.iloc[:: max(1, len(given) // 1000)]
    return sum(bool(pattern.fullmatch(cell)) for cell in some) >= _MOSTLY * len(some)


def _amounts(given: pd.Series, gaps: Gaps, expected: bool) -> dict[str, pd.Series] | None:
    """The values under each decimal mark that fits all the cells. None for text."""
    given = given.str.replace("−", "-")
    plain = pd.to_numeric(given, errors="coerce").astype(float)
    if np.isfinite(plain).all():
        if not any("." in cell for cell in given):
            return {".": plain, ",": plain}
        if not all(re.fullmatch(_GROUPED, cell) for cell in given):
            return {".": plain}
    if _mostly(given, _TIME) or not _mostly(given, _AMOUNT):
        return None
    parts = {cell: _AMOUNT.fullmatch(cell) for cell in given.unique()}
    if not expected and _are_codes([found for found in parts.values() if found], len(given)):
        return None
    readings = {}
    for mark in ".,":
        values = {cell: _value(found, mark) for cell, found in parts.items()}
        readings[mark] = given.map(values).astype(float)
    best = max(readings.values(), key=lambda values: np.isfinite(values).sum())
    if np.isfinite(best).mean() < _MOSTLY:
        return None
    if len(odd := given[~np.isfinite(best)]):
        raise gaps.unreadable(odd, "numbers")
    units = given.map({cell: _unit(found) for cell, found in parts.items() if found})
    bare = (units == "") & ((best == 0) | units.str.fullmatch(f"{_CURRENCY}?").all())
    if (named := units[~bare]).nunique() > 1:
        others = named.index[named != named.mode().iloc[0]]
        raise gaps.unreadable(given[others], "amounts in one unit")
    return {mark: values for mark, values in readings.items() if values.notna().all()}


def _unit(found: re.Match[str]) -> str:
    return f"{found['before'] or ''}{found['after'] or ''}".replace(" ", "")


def _first_unit(given: pd.Series) -> str:
    """A column has one unit, which a zero may lack."""
    matches = filter(None, map(_AMOUNT.fullmatch, given.unique()[:_FEW]))
    return next(filter(None, map(_unit, matches)), "")


def _are_codes(found: list[re.Match[str]], rows: int) -> bool:
    """Such as "36 months" and "2003Bx"."""
    lettered = [it for it in found if re.search(r"[^\W\d_]|°", it["after"] or "")]
    if not lettered or any(it["before"] for it in found):
        return False
    joined = all(it["digits"].isdigit() and it["after"][0] != " " for it in lettered)
    varied = len(lettered) == len(found) and len(set(map(_unit, found))) > 1
    few = len(found) <= _FEW and 2 * len(lettered) > len(found)
    return few or (joined and varied and len(found) <= rows / 4)


def _value(found: re.Match[str] | None, mark: str) -> float:
    if not (found and _WRITTEN[mark].fullmatch(found["digits"])):
        return np.nan
    signs = found["sign"].strip("+") + found["inner"] + found["last"]
    if signs not in ("", "-", "()"):
        return np.nan
    digits = re.sub(rf"[^\d{mark}]", "", found["digits"]).replace(",", ".")
    magnitude = float(digits + (found["exponent"] or ""))
    return -magnitude if signs else magnitude


def _chosen(given: pd.Series, readings: dict[str, pd.Series], notation: Notation) -> pd.Series:
    first, *others = readings.values()
    if not others or first.equals(others[0]):
        return first
    if notation.decimal:
        return readings[notation.decimal]
    marked = given[first != others[0]]
    usual = notation.usual_decimal
    # Nobody who writes 4.200 for 4.2 would write 950 without decimals.
    is_mixed = usual and usual in marked.iloc[0] and (first[first == others[0]].abs() >= 10).any()
    if usual and not is_mixed:
        return readings[usual]
    raise SetupError(
        f"In the column '{given.name}', '{marked.iloc[0]}' on line {marked.index[0]} may have "
        "decimals or grouped thousands. Set dataset.thousands or dataset.decimal to point or comma."
    )


def _day_first(given: pd.Series) -> bool | None:
    for cell in given.unique():
        if found := _DAY_AND_MONTH.match(cell):
            first, second = map(int, found.groups())
            if "." in found[0] or max(first, second) > 12:
                return first > 12 or second <= 12
    return None


def _days(given: pd.Series, notation: Notation) -> pd.Series | None:
    """Since 1970. None if they only look like dates."""
    day_first = _day_first(given)
    day_first = notation.day_first if day_first is None else day_first
    written = {}
    for line, cell in given.drop_duplicates().items():
        written[cell] = f"1970-01-01 {cell}" if re.fullmatch(_CLOCK, cell, re.IGNORECASE) else cell
        if found := _DAY_AND_MONTH.match(cell):
            day, month = map(int, found.groups()[:: 1 if day_first else -1])
            if day_first is None and day != month:
                raise SetupError(
                    f"In the column '{given.name}', '{cell}' on line {line} may start with the day "
                    "or the month. Set dataset.day_first=true or dataset.day_first=false."
                )
            rest = cell[found.end() :].strip(". ")
            written[cell] = f"{month}/{day}/{rest}" if month <= 12 else ""
    times = pd.to_datetime(given.map(written), format="mixed", utc=True, errors="coerce")
    if times.notna().mean() < _MOSTLY:
        return None
    if len(odd := given[times.isna()]):
        raise notation.gaps.unreadable(odd, "dates")
    return (times - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
