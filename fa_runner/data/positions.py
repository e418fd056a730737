"""Tokens, and a class for each position of a sequence. Both keep the user's own numbers."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fa_runner.data.samples import IGNORED
from fa_runner.errors import SetupError

_MOST_TOKENS = 2**22
MAY_BE_POSITIONS = "If the targets are a class for each position, set dataset.task=positions."


def meant_as_classes(labels: np.ndarray, ignore_label: int | None) -> bool:
    """Whole numbers for each position could be amounts, unless some are marked to be ignored."""
    return ignore_label is not None or np.unique(labels[labels < 0]).tolist() == [IGNORED]


def position_labels(
    splits: dict[str, np.ndarray], ignore_label: int | None, where: str
) -> tuple[dict[str, Tensor], list[str], list[str]]:
    """Each split's labels, the names of the classes, and notes."""
    labels = {}
    for split, values in splits.items():
        if values.ndim != 2 or not are_whole(values):
            raise SetupError(
                f"{where}: dataset.task=positions needs whole numbers of the shape (samples, "
                f"positions), and the {split} targets are {values.dtype} of shape {values.shape}."
            )
        labels[split] = with_ignored(values, ignore_label)
        if len(negative := labels[split][(labels[split] < 0) & (labels[split] != IGNORED)]):
            raise SetupError(
                f"{where}: the classes of positions are numbered from 0, but there is a "
                f"{negative[0]}. Renumber them, or set dataset.ignore_label={negative[0]} for "
                "padding or dataset.task=regression for amounts."
            )
        if (labels[split] == IGNORED).all():
            raise SetupError(f"{where}: every position of the {split} set is ignored.")
    count = vocabulary_size((part[part != IGNORED].numpy() for part in labels.values()), where)
    if count < 2:
        raise SetupError(f"{where}: the positions have only the class 0.")
    ignored = sum(int((part == IGNORED).sum()) for part in labels.values())
    total = sum(part.numel() for part in labels.values())
    notes = [f"Ignored: {ignored:,} of {total:,} positions"] if ignored else []
    return labels, [str(label) for label in range(count)], notes


def with_ignored(values: np.ndarray, ignore_label: int | None) -> Tensor:
    labels = values.astype(np.int64)
    return torch.from_numpy(np.where(labels == ignore_label, IGNORED, labels))


def vocabulary_size(tokens: Iterable[np.ndarray], where: str) -> int:
    bounds = np.array([(part.min(), part.max()) for part in tokens])
    if bounds.min() < 0 or bounds.max() >= _MOST_TOKENS:
        raise SetupError(
            f"{where}: tokens and their classes are numbered from 0 to below {_MOST_TOKENS:,}, "
            f"not from {bounds.min()} to {bounds.max()}. Pad inputs with 0."
        )
    return int(bounds.max()) + 1


def are_whole(values: np.ndarray) -> bool:
    return values.dtype.kind in "biu" or (values.dtype.kind == "f" and not (values % 1).any())
