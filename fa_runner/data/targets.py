"""The task that a user's targets ask for, whatever file they come from, and their tensors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fa_runner.data.source import IGNORED
from fa_runner.errors import SetupError, listing, require_choice

TASKS = ("auto", "classification", "regression", "multilabel", "positions")
_UNLABELLED = (-1, -100)
_FEW = 10
_SET_TASK = "Set dataset.task=classification or dataset.task=regression."


class UnclearLabel(SetupError):
    """Its arguments are where the label is, the label, and the setting that leaves it out."""

    def __str__(self) -> str:
        return (
            "{}: the label {} could be a class, or mark samples that have none. Leave them out "
            "with {}, or keep the class with dataset.task=classification."
        ).format(*self.args)


@dataclass
class Targets:
    values: dict[str, Tensor]  # by split
    classes: list[str] | None  # None for regression
    shape: tuple[int, ...] = ()  # of one regression target
    notes: list[str] = field(default_factory=list)
    per_position: bool = False
    rows: dict[str, np.ndarray] = field(default_factory=dict)  # that are kept, if not all are


@dataclass(frozen=True)
class InputForm:
    """What the inputs say about targets that are whole numbers."""

    kind: str | None = None  # "tokens", "sequence" or "images"
    length: int = 0  # of a sequence
    implied: Sequence[str] = ()  # the kinds for which the model answers at each position
    names_classes: bool = False


def encode_targets(
    splits: dict[str, np.ndarray],
    task: str,
    where: str,
    ignore_label: int | None = None,
    inputs: InputForm = InputForm(),
) -> Targets:
    """Amounts come in float64, and are scaled later."""
    require_choice("dataset.task", task, TASKS)
    for split, values in splits.items():
        require_finite(values, f"{where}: the {split} targets")
    train = splits["train"]
    notes = []
    rows = {}
    if task == "auto" and _one_for_each_position(train, inputs):
        if inputs.kind in inputs.implied or meant_as_classes(train, ignore_label):
            task = "positions"
        else:
            notes.append(MAY_BE_POSITIONS)
    if ignore_label is not None and task != "positions":
        rows = {s: _labelled_rows(values, ignore_label, where) for s, values in splits.items()}
        notes += [f"Left out: {len(splits[s]) - len(rows[s])} unlabelled {s} samples" for s in rows]
        splits = {split: values[rows[split]] for split, values in splits.items()}
    are_labels = inputs.names_classes or inputs.kind == "images"
    targets = _encoded(splits, task, where, ignore_label, are_labels)
    return replace(
        targets, notes=notes + targets.notes, per_position=task == "positions", rows=rows
    )


def _one_for_each_position(targets: np.ndarray, inputs: InputForm) -> bool:
    fits = targets.dtype.kind in "iu" and targets.shape[1:] == (inputs.length,)
    return fits and inputs.length > 1 and not _is_one_hot(targets)


def _encoded(
    splits: dict[str, np.ndarray], task: str, where: str, ignore_label: int | None, are_labels: bool
) -> Targets:
    train = splits["train"]
    if task == "positions" and train.ndim > 1 and (train.ndim == 3 or not are_whole(train)):
        return _amounts_at_positions(splits, ignore_label, where)
    if task == "positions":
        positions, classes, notes = position_labels(splits, ignore_label, where)
        return Targets(positions, classes, notes=notes)
    rows = {split: values.reshape(len(values), -1) for split, values in splits.items()}
    # Held-out rows with several labels may have just one each by chance.
    has_one_label = rows["train"].shape[1] == 1 or _is_one_hot(rows["train"])
    if task in ("auto", "classification") and has_one_label:
        rows = {split: _labels_if_one_hot(values) for split, values in rows.items()}
    if len({values.shape[1] for values in rows.values()}) > 1:
        shapes = ", ".join(f"{split} {values.shape}" for split, values in splits.items())
        raise SetupError(f"{where}: the targets differ in form: {shapes}.")
    if task == "auto" and _are_classes(rows["train"], where, are_labels):
        labels = {split: _tidy(values[:, 0]) for split, values in rows.items()}
        _refuse_unlabelled(labels, where)
        return _classes(labels, where)
    if task == "multilabel" or (task == "auto" and train.ndim == 2 and _are_flags(train)):
        return _several_labels(rows, where)
    if task != "classification":
        return _amounts(rows, train.shape[1:], where)
    if rows["train"].shape[1] != 1:
        raise SetupError(
            f"{where}: class targets must be labels or one-hot, not {rows['train'].shape}. "
            "Set dataset.task=multilabel or dataset.task=positions if that is what they are."
        )
    return _classes({split: _tidy(values[:, 0]) for split, values in rows.items()}, where)


def _labelled_rows(targets: np.ndarray, ignore_label: int, where: str) -> np.ndarray:
    """The numbers of the samples whose label is not the one to ignore."""
    if targets.size != len(targets) or targets.dtype.kind not in "iuf":
        raise SetupError(f"{where}: dataset.ignore_label needs labels that are numbers.")
    rows = np.flatnonzero(targets != ignore_label)
    if not len(rows):
        raise SetupError(f"{where}: dataset.ignore_label={ignore_label} leaves no sample.")
    return rows


def _is_one_hot(rows: np.ndarray) -> bool:
    return _are_flags(rows) and rows.shape[1] > 1 and bool((rows.sum(1) == 1).all())


def require_finite(values: np.ndarray, what: str) -> None:
    if values.dtype.kind == "f":
        bad = ~np.isfinite(values).reshape(len(values), -1).all(1)
        if bad.any():
            raise SetupError(
                f"{what} hold NaN or infinity in {bad.sum()} of {len(bad)} samples, first in "
                f"number {bad.argmax()}. Remove or fill them."
            )


def _classes(labels: dict[str, np.ndarray], where: str) -> Targets:
    classes = np.unique(labels["train"])
    if len(classes) < 2:
        raise SetupError(
            f"{where}: the training set has only the class {classes[0]}. "
            "Check the targets, and give it samples of two classes or more."
        )
    for split, values in labels.items():
        if unknown := sorted(set(values.tolist()) - set(classes.tolist())):
            raise SetupError(
                f"{where}: the class {listing(map(repr, unknown))} is in the {split} set but "
                "not in the training set. If these are no classes, set dataset.task=regression."
            )
    encoded = {split: torch.tensor(np.searchsorted(classes, v)) for split, v in labels.items()}
    return Targets(encoded, [str(label) for label in classes])


def _several_labels(rows: dict[str, np.ndarray], where: str) -> Targets:
    if not all(map(_are_flags, rows.values())):
        raise SetupError(f"{where}: dataset.task=multilabel needs a 0 or a 1 for each label.")
    flags = {split: torch.tensor(values.astype(np.float32)) for split, values in rows.items()}
    return Targets(flags, [str(label) for label in range(rows["train"].shape[1])])


def _amounts(rows: dict[str, np.ndarray], shape: tuple[int, ...], where: str) -> Targets:
    amounts = {}
    for split, values in rows.items():
        numbers = _numbers(values)
        if numbers is None:
            raise SetupError(f"{where}: text cannot be a regression target.")
        require_finite(numbers, f"{where}: the {split} targets")
        amounts[split] = torch.from_numpy(numbers.astype(np.float64, order="C"))
    return Targets(amounts, None, shape, [f"Regression to targets of the shape {shape or (1,)}"])


def _amounts_at_positions(
    splits: dict[str, np.ndarray], ignore_label: int | None, where: str
) -> Targets:
    if ignore_label is not None:
        raise SetupError(f"{where}: dataset.ignore_label needs classes, and these are amounts.")
    rows = {s: values.reshape(*values.shape[:2], -1) for s, values in splits.items()}
    return _encoded(rows, "regression", where, None, False)


def _numbers(values: np.ndarray) -> np.ndarray | None:
    try:
        return values.astype(np.float64) if values.dtype.kind in "USO" else values
    except ValueError:
        return None


def _are_flags(rows: np.ndarray) -> bool:
    return rows.dtype.kind in "biuf" and bool(((rows == 0) | (rows == 1)).all())


def _labels_if_one_hot(rows: np.ndarray) -> np.ndarray:
    return rows.argmax(1)[:, None] if _is_one_hot(rows) else rows


def _are_classes(rows: np.ndarray, where: str, are_labels: bool) -> bool:
    if rows.dtype.kind in "USO":
        distinct = len(np.unique(rows))
        numbers = _numbers(rows)
        amounts = numbers is not None and (numbers != numbers.round()).any()
        if distinct > 10 and (amounts or distinct > len(rows) // 2):
            kind = "texts" if numbers is None else "numbers stored as text"
            raise SetupError(
                f"{where}: the {len(rows)} targets are {distinct} different {kind}. "
                "Set dataset.task=classification or, for amounts, dataset.task=regression."
            )
        return True
    if rows.shape[1] > 1:
        if rows.min() < 0 or np.mean(np.abs(rows.sum(1) - 1) < 1e-3) < 0.9:
            return False
        raise SetupError(
            f"{where}: the targets are nearly one-hot, but not exactly. Save class labels, or set "
            "dataset.task=multilabel or dataset.task=regression."
        )
    if rows.dtype.kind == "f" and (rows != rows.round()).any():
        return False
    values = np.unique(rows)
    values = values[1:] if values[0] in _UNLABELLED and len(values) > 1 else values
    if len(values) <= _FEW:
        return True
    if values[0] not in (0, 1) or values[-1] > len(values):
        return False
    if are_labels:
        return True
    if len(values) > len(rows) // 4:
        return False
    raise SetupError(
        f"{where}: the numbers from {values[0]:.0f} to {values[-1]:.0f} could be classes or "
        f"amounts. {_SET_TASK}"
    )


def _refuse_unlabelled(labels: dict[str, np.ndarray], where: str) -> None:
    """−1 and 1 are the two classes of a binary task, but −1 beside 0, 1, … is often no label."""
    if any(values.dtype.kind != "i" for values in labels.values()):
        return
    found = np.unique(np.concatenate(list(labels.values())))
    if len(found) > 2 and found[0] in _UNLABELLED and found[1] >= 0:
        raise UnclearLabel(where, int(found[0]), f"dataset.ignore_label={found[0]}")


def _tidy(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind == "O":  # a table's text
        return labels
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    if labels.dtype.kind == "U":
        return np.char.strip(labels)
    return labels.astype(np.int64) if (labels == labels.astype(np.int64)).all() else labels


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
