"""From a table's target columns to classes, flags or amounts."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fa_runner.data.holdout import WORDS
from fa_runner.data.tables.columns import near_twins
from fa_runner.data.tables.gaps import Gaps
from fa_runner.data.targets import Targets, UnclearLabel, encode_targets
from fa_runner.errors import SetupError, listing

_FLAGS = {"false": 0, "no": 0, "true": 1, "yes": 1}


def lists_labels(names: list[str], task: str) -> bool:
    """Whether the target is one column with cells such as "comedy|drama"."""
    return task == "multilabel" and len(names) == 1


def labelled(columns: pd.DataFrame, task: str) -> pd.DataFrame:
    """The rows that have a target. Gaps are NaN among numbers, and "" in text."""
    names = list(columns)
    if lists_labels(names, task):
        return _listed_labels(columns.iloc[:, 0])
    columns = columns[(columns.notna() & (columns != "")).all(axis=1)]
    if columns.empty:
        raise SetupError(f"No row has a value for the target '{listing(names)}'.")
    return columns.apply(_as_numbers) if len(names) > 1 else columns


def table_targets(
    files: Mapping[str, pd.DataFrame], names: list[str], task: str, gaps: Gaps
) -> Targets:
    """`files` has what `labelled` gave for each split. The training file decides the task."""
    where = f"The target '{listing(names)}'"
    known = files["train"].columns
    for split, columns in files.items():
        if len(unknown := columns.columns.difference(known)):
            raise SetupError(
                f"{where}: the label {listing(map(repr, unknown))} is in the {WORDS[split]} set "
                "but not in the training set. "
                "Correct its spelling, or take it out of that file."
            )
    values = {s: it.reindex(columns=known, fill_value=0).to_numpy() for s, it in files.items()}
    try:
        targets = encode_targets(values, task, where)
    except UnclearLabel as error:
        label = error.args[1]
        raise UnclearLabel(where, label, gaps.setting({names[0]: [label]})) from None
    if targets.classes and (len(names) > 1 or task == "multilabel"):
        targets.classes = [known[int(place)] for place in targets.classes]
    labels = targets.values["train"]
    kind = "several labels a row" if labels.ndim > 1 else "classes"
    note = f"Target: {listing(names)}, as {kind if targets.classes else 'amounts'}"
    if labels.ndim == 1 and all(name.isdigit() for name in targets.classes or ()):
        note += " (for amounts, set dataset.task=regression)"
    targets.notes = [note, *near_twins(names[0], targets.classes or [])]
    return targets


def _as_numbers(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "f":
        return column
    if (flags := column.str.lower().map(_FLAGS)).isna().any():
        raise SetupError(
            f"The target '{column.name}' holds text, and several targets must be amounts or flags."
        )
    return flags.astype(np.float64)


def _listed_labels(cells: pd.Series) -> pd.DataFrame:
    """An empty cell has no label."""
    flags = cells.str.replace(r"\s*[|;,]\s*", "|", regex=True).str.get_dummies("|")
    if flags.empty:
        raise SetupError(f"The target '{cells.name}' has no label.")
    return flags
