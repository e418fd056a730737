"""Which of a table's cells are gaps: the usual spellings, and the codes in `dataset.missing`."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fa_runner.data.tables.read import column_named
from fa_runner.errors import SetupError, listing

Code = str | float
_WORDS = {"na", "n/a", "nan", "null", "?"}  # which may also be the name of a class
_USUAL = {
    *_WORDS,
    *("<na>", "\\n", "#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"),
}
# Beside text, these may be real values.
_AMONG_NUMBERS = _USUAL | {"none", "-", "--", "–", "—", ".", "n.a.", "missing", "nat"}
_FEW = 10
_PLAIN_WORD = re.compile(r"(?!(true|false|null|nan|inf)$)[a-z_](\w| \w)*", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Gaps:
    """A column with codes of its own has the usual spellings only among numbers.

    If its list is empty, it has none of them.
    """

    shared: Sequence[Code] | None = None  # the codes of all columns
    own: Mapping[str, Sequence[Code]] = field(default_factory=dict)
    real: Mapping[str, Sequence[float]] = field(default_factory=dict)  # shared, but values here
    columns: Sequence[str] = ()  # all of the table's

    @classmethod
    def of(cls, missing: Any, columns: list[str]) -> "Gaps":
        if not isinstance(missing, Mapping):
            return cls(None if missing is None else listed(missing), columns=columns)
        own: dict[str, list[Code]] = {}
        for key, codes in missing.items():
            # A mapping's keys come as text, so a column's number does too.
            is_number = key not in columns and re.fullmatch(r"-?\d+", str(key))
            name = column_named(columns, int(key) if is_number else key, "dataset.missing")
            own[name] = own.get(name, []) + listed(codes)
        return cls(own=own, columns=columns)

    @classmethod
    def from_encoding(cls, encoding: Mapping[str, Any]) -> "Gaps":
        own, real = (encoding.get(key, {}) for key in ("own_missing", "not_missing"))
        return cls(encoding.get("missing"), own, real)

    def for_encoding(self, names: Mapping[str, str]) -> dict[str, Any]:
        """`names` gives each input's name in the encoding."""
        return {
            "missing": self.shared or [],
            "own_missing": {names[name]: it for name, it in self.own.items() if name in names},
            "not_missing": {names[name]: it for name, it in self.real.items() if name in names},
        }

    def codes(self, name: str) -> list[Code]:
        codes = self.own.get(name, self.shared or ())
        return [code for code in codes if _number(code) not in self.real.get(name, ())]

    def numbers(self, name: str) -> list[float]:
        return [code for code in self.codes(name) if not isinstance(code, str)]

    def numbers_spelled_in(self, cells: pd.Series) -> set[float]:
        codes = (code for code in self.codes(cells.name) if (cells == str(code)).any())
        return {number for number in map(_number, codes) if number is not None}

    def emptied(self, cells: pd.Series) -> pd.Series:
        """With NaN at the gaps among numbers, and "" at those in text."""
        if cells.dtype.kind == "f":
            return cells.mask(cells.isin([_number(code) for code in self.codes(cells.name)]))
        usual = () if cells.name in self.own else _USUAL
        return cells.mask(_spelled(cells, [*usual, *self.codes(cells.name)]), "")

    def among_numbers(self, cells: pd.Series) -> pd.Series:
        """Where the gaps are, if this column holds numbers."""
        return _spelled(cells, ["", *_AMONG_NUMBERS, *self.codes(cells.name)])

    def require_allowed(self, cells: pd.Series) -> None:
        """Among numbers whose only gaps are empty cells, a word such as NA is an error."""
        if self.own.get(cells.name) == [] and len(odd := cells[_spelled(cells, _AMONG_NUMBERS)]):
            raise self.unreadable(odd, "numbers")

    def unreadable(self, odd: pd.Series, kind: str) -> SetupError:
        cell = odd.iloc[0][:40]
        remedy = "Mend it."
        if self.columns:
            remedy = (
                f"Mend it, make it a gap with {self.setting({odd.name: [cell]})}, or name the "
                "column in dataset.drop."
            )
        return SetupError(
            f"The column '{odd.name}' holds {kind}, but line {odd.index[0]} has '{cell}'. {remedy}"
        )

    def setting(self, more: Mapping[str, Sequence[Code]]) -> str:
        """dataset.missing with more codes for these columns, as it is typed in a shell."""
        entries = []
        for name in {**self.own, **more}:
            is_plain = name.isdigit() or _PLAIN_WORD.fullmatch(name)  # Hydra has no quoted keys
            codes = dict.fromkeys(map(_typed, [*self.codes(name), *more.get(name, ())]))
            entries.append(f"{name if is_plain else self.columns.index(name)}:[{','.join(codes)}]")
        return shlex.quote(f"dataset.missing={{{','.join(entries)}}}")

    def refuse_classes(self, target: pd.Series) -> None:
        """NA may be North America, so among classes it is a gap only if the user says so."""
        if target.name in self.own:
            return
        words = _WORDS - {str(code).lower() for code in self.codes(target.name)}
        if len(found := target[_spelled(target, words)]):
            raise SetupError(
                f"The target '{target.name}' has '{found.iloc[0]}' on line {found.index[0]}, which "
                f"may be a class or a gap. Keep the class with {self.setting({target.name: []})}, "
                f"or leave such rows out with {self.setting({target.name: found.unique()})}."
            )

    def refuse_outliers(self, amounts: Mapping[str, pd.Series], cells: pd.DataFrame) -> None:
        """A whole number far from all the others, as −200 among readings, often marks a gap."""
        unnamed = [name for name in amounts if self.shared is None and name not in self.own]
        found = {name: codes for name in unnamed if (codes := _standing_apart(amounts[name]))}
        if not found:
            return
        words = {name: cells[name][_spelled(cells[name], _AMONG_NUMBERS)][:1] for name in found}
        name = next(iter(found))
        others = f", as in {len(found) - 1} more" if len(found) > 1 else ""
        raise SetupError(
            f"In the column '{name}'{others}, {found[name][0]} stands apart from all other values, "
            f"so it may mark a gap. Set {self.setting(found)} or, if it is real, "
            f"{self.setting(words)}."
        )

    def checked_against(
        self, amounts: Mapping[str, pd.Series], met: Mapping[str, Collection[float]]
    ) -> "Gaps":
        """Refuses a shared code that is an ordinary value of a column in which it was `met`.

        Where it lies among a column's values but does not occur, it stays a value in new data.
        """
        real: dict[str, list[float]] = {}
        for code in (it for it in map(_number, self.shared or ()) if it is not None):
            having = [name for name in amounts if code in met[name]]
            around = [name for name, it in amounts.items() if it.min() < code < it.max()]
            ordinary = [name for name in having if name in around]
            if len(having) > 1:
                ordinary += [name for name in having if _continues(amounts[name], code)]
            if ordinary:
                raise self._ordinary(code, ordinary, met)
            real |= {name: [*real.get(name, ()), code] for name in around}
        return replace(self, real=real)

    def _ordinary(
        self, code: float, ordinary: list[str], met: Mapping[str, Collection[float]]
    ) -> SetupError:
        own = {
            name: sorted(set(it) - {code} if name in ordinary else it) for name, it in met.items()
        }
        example = {name: codes for name, codes in own.items() if codes} or {ordinary[0]: [code]}
        return SetupError(
            f"dataset.missing makes {_typed(code)} a gap in every column, but it lies among the "
            f"ordinary values of {listing(map(repr, ordinary))}. Name the columns in which it "
            f"marks a gap, as in {Gaps(columns=self.columns).setting(example)}."
        )


def listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | int | float) else list(values or ())


def _spelled(cells: pd.Series, codes: Collection[Code]) -> pd.Series:
    spellings = {str(code).lower() for code in codes}
    return cells.isin([cell for cell in cells.unique() if cell.lower() in spellings])


def _number(code: Code) -> float | None:
    try:
        return float(code)
    except ValueError:
        return None


def _typed(code: Code) -> str:
    if not isinstance(code, str):
        return repr(float(code)).removesuffix(".0")
    return code if _PLAIN_WORD.fullmatch(code) else '"' + code.replace('"', '\\"') + '"'


def _standing_apart(values: pd.Series) -> list[int]:
    found, counts = np.unique(values.dropna(), return_counts=True)
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))) if len(found) > _FEW else ():
        code = found[end]
        others = found[rest]
        nines = bool(re.fullmatch(r"-?99+\.0", str(code)))
        if code % 1 or not (nines or (code < 0 and end == 0 and counts[end] > 2)):
            continue
        is_far = np.abs(others - code).min() > 3 * np.ptp(others)
        stands_out = code <= -9 or counts[end] > 2 * counts[rest].max()
        if is_far or (code < 0 <= others[0] and stands_out):
            return [int(code)]
    return []


def _continues(values: pd.Series, code: float) -> bool:
    """Whether the code is just the next value beyond the others, as 0 is below counts from 1."""
    found = np.unique(values.dropna())
    if len(found) < 2 or found[0] < code < found[-1] or code < 0 <= found[0]:
        return False
    return bool(np.abs(found - code).min() <= np.median(np.diff(found)))
