"""A table's target columns as an array, from which `targets.py` decides the task."""

import numpy as np
import pandas as pd

from fa_runner.data.columns import near_twins
from fa_runner.data.targets import Targets, encode_targets
from fa_runner.errors import SetupError, listing, require_choice

_FLAGS = {"false": 0, "no": 0, "true": 1, "yes": 1}


def table_targets(columns: pd.DataFrame, task: str) -> tuple[pd.Index, Targets]:
    """The lines that have a target, and those. Gaps are NaN among numbers, and "" in text."""
    require_choice("dataset.task", task, ("auto", "classification", "regression", "multilabel"))
    names, where = list(columns), f"The target '{listing(columns)}'"
    if task == "multilabel" and len(names) == 1:
        columns = _listed_labels(columns.iloc[:, 0])
    columns = columns[(columns.notna() & (columns != "")).all(axis=1)]
    if columns.empty:
        raise SetupError("No row has a target.")
    if len(names) > 1:
        columns = columns.apply(_as_numbers)
    targets = encode_targets({"train": columns.to_numpy()}, task, where)
    if targets.classes and (len(names) > 1 or task == "multilabel"):
        targets.classes = [columns.columns[int(place)] for place in targets.classes]
    labels = targets.values["train"]
    kind = "several labels a row" if labels.ndim > 1 else "classes"
    note = f"Target: {listing(names)}, as {kind if targets.classes else 'amounts'}"
    if labels.ndim == 1 and all(name.isdigit() for name in targets.classes or ()):
        note += " (for amounts, set dataset.task=regression)"
    targets.notes = [note, *near_twins(names[0], targets.classes or [])]
    return columns.index, targets


def _as_numbers(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "f":
        return column
    if (flags := column.str.lower().map(_FLAGS)).isna().any():
        raise SetupError(
            f"The target '{column.name}' holds text, and several targets must be amounts or flags."
        )
    return flags.astype(np.float64)


def _listed_labels(cells: pd.Series) -> pd.DataFrame:
    """Cells such as "comedy|drama". An empty one has no label."""
    flags = cells.str.replace(r"\s*[|;,]\s*", "|", regex=True).str.get_dummies("|")
    if flags.empty:
        raise SetupError(f"The target '{cells.name}' has no label.")
    return flags
