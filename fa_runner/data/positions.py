"""Tokens, and a class for each position of a sequence. Both keep the user's own numbers."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fa_runner.data.samples import IGNORED
from fa_runner.errors import SetupError

_MOST_TOKENS = 2**22


def position_labels(
    splits: dict[str, np.ndarray], ignore_label: int | None, where: str
) -> tuple[dict[str, Tensor], list[str]]:
    """Each split's labels, and the names of the classes."""
    labels = {}
    for split, values in splits.items():
        if values.ndim != 2 or not are_whole(values):
            raise SetupError(
                f"{where}: dataset.task=positions needs whole numbers of the shape (samples, "
                f"positions), and the {split} targets are {values.dtype} of shape {values.shape}."
            )
        labels[split] = with_ignored(values, ignore_label)
        if (labels[split] == IGNORED).all():
            raise SetupError(f"{where}: every position of the {split} set is ignored.")
    count = vocabulary_size((part[part != IGNORED].numpy() for part in labels.values()), where)
    if count < 2:
        raise SetupError(f"{where}: the positions have only the class 0.")
    return labels, [str(label) for label in range(count)]


def with_ignored(values: np.ndarray, ignore_label: int | None) -> Tensor:
    labels = values.astype(np.int64)
    ignored = (labels < 0) | (labels == ignore_label)
    return torch.from_numpy(np.where(ignored, IGNORED, labels))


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
