"""What a table's columns hold, and how inputs are encoded from them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from fa_runner.data.transforms import moments
from fa_runner.errors import SetupError, listing

_MOSTLY = 0.9
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|index|idx|uuid)$|^unnamed\b)|[a-z](Id|ID)$")
_TOTAL = r"(grand |sub-?)?totals?:?|sum:?|summe:?|gesamt:?"
_AVERAGE = r"(mean|average|avg\.?):?"


def labelled_totals(rows: pd.DataFrame, kept: Collection[str]) -> pd.Index:
    """The lines of rows that are named "Total" or, at the end, "Average"."""
    lines = rows.index[:0]
    for name in rows.columns.difference(list(kept)):
        words = pd.Series(rows[name].unique(), dtype=object)
        words = words[words.str.len() < 13]
        for word in words[words.str.fullmatch(f"{_TOTAL}|{_AVERAGE}", case=False)]:
            found = rows.index[rows[name] == word]
            if re.fullmatch(_TOTAL, word, re.IGNORECASE) and len(found) > 1:
                raise SetupError(
                    f"Lines {listing(map(str, found))} have '{word}' in the column '{name}', so "
                    "they may sum up other rows. Take them out, or name it in dataset.keep."
                )
            if len(found) == 1 and (word[0] in "tTgGsS" or found[0] in rows.index[-3:]):
                lines = lines.union(found)
    return lines


def ends_in_totals(numbers: Mapping[str, pd.Series]) -> bool:
    """Whether the last row is the sum of the others in most columns that it fills."""
    sums = [
        abs(column.iloc[:-1].sum() / column.iloc[-1] - 1) < 1e-3
        for column in numbers.values()
        if abs(column.iloc[-1]) > column.iloc[:-1].abs().max() * 1.5
    ]
    filled = sum(not np.isnan(column.iloc[-1]) for column in numbers.values())
    return any(sums) and 2 * sum(sums) >= filled


def describe_features(
    features: pd.DataFrame,
    columns: list[dict[str, Any]],
    left_out: dict[str, str],
    times: Collection[str],
) -> list[str]:
    numbers, dates, categories, doubts = (list[str]() for _ in range(4))
    for column in columns:
        name = column["name"]
        if "categories" in column:
            categories.append(f"{name} ({len(column['categories'])})")
            doubts += near_twins(name, features[name].unique().tolist())
        else:
            filled = features[name].isna().sum()
            described = f"{name} (gaps filled: {filled})" if filled else name
            (dates if name in times else numbers).append(described)
    lines = {
        "Numbers": numbers,
        "Times": dates,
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


def reason_to_leave_out(column: pd.Series, is_first: bool, is_time: bool) -> str | None:
    """`column` holds numbers with NaN at its gaps, or text with "" there."""
    values = column.dropna() if column.dtype.kind == "f" else column[column != ""]
    distinct = values.nunique()
    if distinct == 0:
        return "empty"
    if column.nunique(dropna=False) == 1:
        return "always the same"
    varied = distinct > max(10, len(values) // 2)
    if values.dtype.kind != "f":
        return "free text or an identifier" if varied else None
    if is_time or not varied or (values % 1).any():
        return None
    # Rows may have been taken out since they were numbered.
    counts_rows = distinct == len(values) >= _MOSTLY * (values.max() - values.min())
    named = _IDENTIFIER.search(str(values.name))
    return "an identifier" if named or (is_first and counts_rows) else None


Column = dict[str, Any]  # a name, and either categories or a fill, a mean and a scale
MOST_CATEGORIES = 100


def fit_numbers(training: pd.Series, standardize: bool) -> Column:
    # A flag that is set or left empty would be erased by the median.
    fill = float(training.max() == 0) if training.nunique() < 2 else float(training.median())
    filled = torch.tensor(training.fillna(fill).to_numpy()[:, None])
    mean, scale = map(float, moments(filled)) if standardize else (0.0, 1.0)
    return {"name": training.name, "fill": fill, "mean": mean, "scale": scale}


def fit_categories(training: pd.Series) -> Column:
    """A gap is a category of its own."""
    from sklearn.preprocessing import OneHotEncoder

    encoder = OneHotEncoder(max_categories=MOST_CATEGORIES + 1).fit(_categories(training))
    rare = encoder.infrequent_categories_[0]
    common = set(encoder.categories_[0]) - set(() if rare is None else rare)
    return {"name": training.name, "categories": sorted(common)}


def width_of(columns: list[Column]) -> int:
    return sum(len(column.get("categories", "1")) for column in columns)


def encode_cells(rows: pd.DataFrame, columns: list[Column]) -> np.ndarray:
    """Gaps are NaN among numbers, and "" in text. A rare or new category gives zeros."""
    from sklearn.preprocessing import OneHotEncoder

    inputs = np.empty((len(rows), width_of(columns)), np.float32)
    at = 0
    for column in columns:
        cells = rows[column["name"]]
        if "categories" in column:
            values = _categories(cells)
            options = {"handle_unknown": "ignore", "sparse_output": False, "dtype": np.float32}
            encoder = OneHotEncoder(categories=[column["categories"]], **options)
            part = encoder.fit(values[:1]).transform(values)
        elif cells.dtype.kind == "f":
            filled = cells.fillna(column["fill"]).to_numpy()[:, None]
            part = (filled - column["mean"]) / column["scale"]
        else:
            raise SetupError(f"The column '{cells.name}' must hold numbers, not text.")
        inputs[:, at : at + part.shape[1]] = part
        at += part.shape[1]
    return inputs


def _categories(cells: pd.Series) -> np.ndarray:
    return cells.to_numpy(object)[:, None]


def spelled_like(cells: pd.Series, known: Collection[str]) -> pd.Series:
    """A known value in other letter case or notation becomes that value."""
    folded = Counter(map(_folded, known))
    spelled = {_folded(name): name for name in known if folded[_folded(name)] == 1}
    return cells.map(lambda cell: spelled.get(_folded(cell), cell))


def _folded(category: str) -> str:
    """pandas reads the code 08001 as 8001, or beside a gap as 8001.0."""
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", category.casefold())
