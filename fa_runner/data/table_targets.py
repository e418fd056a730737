"""A table's target columns: classes, several labels a row, or amounts."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fa_runner.data.columns import gaps, near_twins, numbers_in
from fa_runner.data.targets import is_one_hot
from fa_runner.errors import SetupError, listing, require_choice

_FLAGS = {"0": 0, "0.0": 0, "false": 0, "no": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}
_FEW = 10
_SET_TASK = "Set dataset.task=classification or dataset.task=regression."


@dataclass
class TableTargets:
    values: pd.DataFrame  # without the rows that lack one: labels from 0, flags or amounts
    task: str
    classes: list[str] | None

    def describe(self, names: list[str]) -> list[str]:
        kind = {"classification": "classes", "multilabel": "several labels a row"}.get(self.task)
        note = f"Target: {listing(names)}, as {kind or 'amounts'}"
        if self.task == "classification" and all(c.isdigit() for c in self.classes or ()):
            note += " (for amounts, set dataset.task=regression)"
        return [note, *near_twins(names[0], self.classes or [])]


def table_targets(cells: pd.DataFrame, task: str, decimal: str) -> TableTargets:
    require_choice("dataset.task", task, ("auto", "classification", "regression", "multilabel"))
    several = cells.shape[1] > 1
    if task == "multilabel" and not several:
        return _listed_labels(cells.iloc[:, 0])
    cells = cells[~cells.apply(gaps).any(axis=1)]
    if cells.empty:
        raise SetupError("No row has a target.")
    if several and task != "regression":
        flags = cells.apply(lambda column: column.str.lower().map(_FLAGS))
        if flags.notna().all(axis=None):
            if task != "multilabel" and is_one_hot(flags.to_numpy()):
                labels = pd.DataFrame(flags.to_numpy().argmax(1), flags.index)
                return TableTargets(labels, "classification", list(cells.columns))
            if task != "classification":
                return TableTargets(flags, "multilabel", list(cells.columns))
        if task != "auto":
            raise SetupError(
                f"dataset.task={task} with several target columns needs 0 or 1 in each"
                + (", and one 1 a row." if task == "classification" else ".")
            )
    numbers = {name: _numbers(cells[name], task, decimal) for name in cells}
    if text := [name for name, found in numbers.items() if found is None]:
        if several or task == "regression":
            raise SetupError(f"The target '{text[0]}' holds text, so it cannot be an amount.")
        return _classes(cells.iloc[:, 0], task)
    amounts = pd.DataFrame(numbers).dropna()
    first = amounts.iloc[:, 0]
    if several or task == "regression" or (task == "auto" and not _are_classes(first)):
        return TableTargets(amounts, "regression", None)
    return _classes(first if (first % 1).any() else first.astype(np.int64), "classification")


def _numbers(cells: pd.Series, task: str, decimal: str) -> pd.Series | None:
    try:
        return numbers_in(cells, decimal)
    except SetupError:
        if task != "classification":
            raise
        return None


def _are_classes(numbers: pd.Series) -> bool:
    if (numbers % 1).any():
        return False
    values = np.unique(numbers)
    if len(values) > 2 and values[0] == -1 and values[1] >= 0 and len(values) <= _FEW:
        raise SetupError(
            f"In the target '{numbers.name}', -1 could be a value, or mark rows that have none. "
            f"Empty those cells, or keep them. {_SET_TASK}"
        )
    numbered = len(values) > _FEW and values[0] in (0, 1) and values[-1] <= len(values)
    if numbered and len(values) <= len(numbers) // 4:
        raise SetupError(
            f"The target '{numbers.name}' holds the numbers from {values[0]:.0f} to "
            f"{values[-1]:.0f}, which could be classes or amounts. {_SET_TASK}"
        )
    return len(values) <= _FEW


def _classes(values: pd.Series, task: str) -> TableTargets:
    labels, classes = pd.factorize(values, sort=True)
    if len(classes) < 2:
        raise SetupError(f"The target '{values.name}' has fewer than two different values.")
    if task == "auto" and len(classes) > max(_FEW, len(values) // 2):
        raise SetupError(
            f"The target '{values.name}' has {len(classes)} different texts in {len(values)} rows. "
            "Choose another column, or set dataset.task=classification."
        )
    names = [str(name) for name in classes]
    return TableTargets(pd.DataFrame(labels, values.index), "classification", names)


def _listed_labels(cells: pd.Series) -> TableTargets:
    """Cells such as "comedy|drama". An empty one has no label."""
    lists = cells.mask(gaps(cells), "").str.replace(r"\s*[|;,]\s*", "|", regex=True)
    flags = lists.str.get_dummies("|")
    if flags.empty:
        raise SetupError(f"The target '{cells.name}' has no label.")
    return TableTargets(flags, "multilabel", list(flags.columns))
