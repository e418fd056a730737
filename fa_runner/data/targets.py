"""Turning a user's targets into class labels or regression rows."""

import numpy as np
import torch
from torch import Tensor

from fa_runner.errors import SetupError, listing, require_choice


def encode_targets(
    splits: dict[str, np.ndarray], task: str, where: str
) -> tuple[dict[str, Tensor], list[str] | None]:
    """Each split's targets, and the names of the classes, or None for regression."""
    require_choice("dataset.task", task, ("auto", "classification", "regression"))
    for split, values in splits.items():
        require_finite(values, f"{where}: the {split} targets")
    rows = {split: values.reshape(len(values), -1) for split, values in splits.items()}
    if task != "regression":
        rows = {split: _labels_if_one_hot(values) for split, values in rows.items()}
    if len({values.shape[1] for values in rows.values()}) > 1:
        shapes = ", ".join(f"{split} {values.shape}" for split, values in splits.items())
        raise SetupError(f"{where}: the targets differ in form: {shapes}.")
    train = rows["train"]
    if task == "regression" or (task == "auto" and not _are_classes(train, where)):
        if any(values.dtype.kind in "US" for values in rows.values()):
            raise SetupError(f"{where}: text cannot be a regression target.")
        return {s: torch.tensor(v.astype(np.float32)) for s, v in rows.items()}, None
    if train.shape[1] != 1:
        raise SetupError(f"{where}: class targets must be labels or one-hot, not {train.shape}.")

    labels = {split: _tidy(values[:, 0]) for split, values in rows.items()}
    classes = np.unique(labels["train"])
    if len(classes) < 2:
        raise SetupError(f"{where}: the training set has only the class {classes[0]}.")
    for split, values in labels.items():
        if strangers := sorted(set(values.tolist()) - set(classes.tolist())):
            raise SetupError(
                f"{where}: the class {listing(map(repr, strangers))} is in the {split} set but "
                "not in the training set. If these are no classes, set dataset.task=regression."
            )
    encoded = {split: torch.tensor(np.searchsorted(classes, v)) for split, v in labels.items()}
    return encoded, [str(label) for label in classes]


def require_finite(values: np.ndarray, what: str) -> None:
    if values.dtype.kind == "f":
        bad = ~np.isfinite(values).reshape(len(values), -1).all(1)
        if bad.any():
            raise SetupError(
                f"{what} hold NaN or infinity in {bad.sum()} of {len(bad)} samples, first in "
                f"number {bad.argmax()}. Remove or fill them."
            )


def _labels_if_one_hot(rows: np.ndarray) -> np.ndarray:
    numeric = rows.dtype.kind in "biuf"
    if numeric and rows.shape[1] > 1 and np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all():
        return rows.argmax(1)[:, None]
    return rows


def _are_classes(rows: np.ndarray, where: str) -> bool:
    if rows.dtype.kind in "US":
        return True
    if rows.shape[1] > 1:
        if rows.min() < 0 or np.mean(np.abs(rows.sum(1) - 1) < 1e-3) < 0.9:
            return False
        raise SetupError(
            f"{where}: the targets are nearly one-hot, but not exactly. Save class labels, or set "
            "dataset.task=regression."
        )
    if rows.dtype.kind == "f" and (rows != rows.round()).any():
        return False
    distinct = len(np.unique(rows))
    numbered = rows.min() in (0, 1) and rows.max() <= distinct
    if distinct > (max(10, len(rows) // 4) if numbered else 10):
        raise SetupError(
            f"{where}: {distinct} different whole numbers in {len(rows)} targets could be classes "
            "or amounts. Set dataset.task=classification or dataset.task=regression."
        )
    return True


def _tidy(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    if labels.dtype.kind == "U":
        return np.char.strip(labels)
    return labels.astype(np.int64) if (labels == labels.astype(np.int64)).all() else labels
