"""From a table's cells to a model's inputs. Plain values store how."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from fa_runner.data.transforms import moments
from fa_runner.errors import SetupError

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


def encode(rows: pd.DataFrame, columns: list[Column]) -> np.ndarray:
    """Gaps are NaN among numbers, and "" in text. A rare or new category gives zeros."""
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
