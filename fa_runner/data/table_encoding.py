"""From a table's cells to a model's inputs. scikit-learn fits it; plain values store it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from fa_runner.data.columns import gaps, numbers_in
from fa_runner.data.transforms import Scaling
from fa_runner.errors import SetupError

Column = dict[str, Any]  # a name, and either categories or a fill, a mean and a scale
MOST_CATEGORIES = 100


def fit_numbers(training: pd.Series, standardize: bool) -> Column:
    from sklearn.impute import SimpleImputer
    from sklearn.preprocessing import StandardScaler

    imputer = SimpleImputer(strategy="median", keep_empty_features=True)
    if training.nunique() == 1:  # a flag that is set or left empty, which the median would erase
        imputer = SimpleImputer(strategy="constant", fill_value=float(training.max() == 0))
    filled = imputer.fit_transform(training.to_numpy()[:, None])
    column = {"name": training.name, "fill": float(imputer.statistics_[0])}
    if not standardize:
        return column | {"mean": 0.0, "scale": 1.0}
    scaler = StandardScaler().fit(filled)
    return column | {"mean": float(scaler.mean_[0]), "scale": float(scaler.scale_[0])}


def fit_categories(training: pd.Series) -> Column:
    """A gap is a category of its own."""
    from sklearn.preprocessing import OneHotEncoder

    encoder = OneHotEncoder(max_categories=MOST_CATEGORIES + 1).fit(_categories(training))
    rare = encoder.infrequent_categories_[0]
    common = set(encoder.categories_[0]) - set(() if rare is None else rare)
    return {"name": training.name, "categories": sorted(common)}


def target_scaling(encoding: Mapping[str, Any] | None) -> Scaling | None:
    """From standardised amounts back to the file's units."""
    if not (columns := (encoding or {}).get("targets")):
        return None
    return Scaling(*(torch.tensor([c[key] for c in columns]) for key in ("scale", "mean")))


def width_of(columns: list[Column]) -> int:
    return sum(len(column.get("categories", "1")) for column in columns)


def encode(rows: pd.DataFrame, columns: list[Column], decimal: str) -> np.ndarray:
    """A category that is rare or new gives zeros."""
    from sklearn.preprocessing import OneHotEncoder

    inputs, at = np.empty((len(rows), width_of(columns)), np.float32), 0
    for column in columns:
        cells = rows[column["name"]]
        if "categories" in column:
            values = _categories(cells)
            encoder = OneHotEncoder(
                categories=[column["categories"]],
                handle_unknown="ignore",
                sparse_output=False,
                dtype=np.float32,
            )
            part = encoder.fit(values[:1]).transform(values)
        else:
            part = scaled(cells, column, decimal)[:, None]
        inputs[:, at : at + part.shape[1]] = part
        at += part.shape[1]
    return inputs


def scaled(cells: pd.Series, column: Mapping[str, Any], decimal: str) -> np.ndarray:
    numbers = cells if cells.dtype.kind == "f" else numbers_in(cells, decimal)
    if numbers is None:
        raise SetupError(f"The column '{cells.name}' must hold numbers, not text.")
    return (numbers.fillna(column["fill"]).to_numpy() - column["mean"]) / column["scale"]


def _categories(cells: pd.Series) -> np.ndarray:
    return cells.mask(gaps(cells), "").to_numpy(object)[:, None]
