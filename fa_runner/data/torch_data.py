"""A user's own torch `Dataset`s. They are streamed, so their random transforms stay random."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fa_runner.data.pixels import is_deep, normalised_pixels
from fa_runner.data.positions import (
    MAY_BE_POSITIONS,
    meant_as_classes,
    vocabulary_size,
    with_ignored,
)
from fa_runner.data.samples import Source, Streamed, gather
from fa_runner.data.targets import encode_targets, is_one_hot, labelled_rows
from fa_runner.errors import SetupError

_FINGERPRINTED = 200  # inputs of each split that go into the fingerprint


def from_torch(
    built: Any,
    origin: str,
    *,
    task: str = "auto",
    workers: int = 0,
    ignore_label: int | None = None,
    model_reads: Sequence[str] = (),
) -> Source:
    """`built` is one data set, a (train, test) pair, or a mapping with train, test and val."""
    given = _splits(built, origin)
    labels = {split: _targets(dataset, origin) for split, dataset in given.items()}
    first = _as_tensor(given["train"][0][0])
    tokens = first.ndim == 1 and first.dtype in (torch.int32, torch.int64)
    notes = []
    if task == "auto" and (tokens or first.ndim == 2) and _one_for_each(first, labels["train"]):
        implied = ("tokens" if tokens else "sequence") in model_reads
        if implied or meant_as_classes(labels["train"], ignore_label):
            task = "positions"
        else:
            notes.append(MAY_BE_POSITIONS)
    rows: dict[str, Any] = {split: range(len(dataset)) for split, dataset in given.items()}
    if ignore_label is not None and task != "positions":
        for split, values in labels.items():
            rows[split] = labelled_rows(values, ignore_label, origin).tolist()
            labels[split] = values[rows[split]]
            notes.append(f"Left out: {len(values) - len(rows[split])} unlabelled {split} samples")
    targets = encode_targets(labels, task, origin, ignore_label)

    parts, vocabulary = {}, None
    for split, dataset in given.items():
        # A sequence may be cut afresh at each reading, so its targets are read with it.
        fixed = None if task == "positions" else targets.values[split]
        convert = partial(with_ignored, ignore_label=ignore_label) if targets.classes else _as_row
        name = f"the {split} set of {origin}"
        adapted = _Adapted(dataset, rows[split], fixed, convert, name)
        identity = hashlib.sha256(targets.values[split].numpy().tobytes())
        for row in range(0, len(adapted), max(1, len(adapted) // _FINGERPRINTED)):
            identity.update(adapted[row][0].double().numpy().tobytes())
        parts[split] = Streamed(adapted, identity.digest(), workers)
    if tokens:
        every = (np.asarray(d[row][0]) for split, d in given.items() for row in rows[split])
        vocabulary = _vocabulary(every, task, origin)
    return gather(
        parts,
        targets.classes,
        origin,
        notes=notes + targets.notes,
        vocabulary=vocabulary,
        target_shape=targets.shape,
        per_position=task == "positions",
    )


def _splits(built: Any, origin: str) -> dict[str, Any]:
    if isinstance(built, tuple) and len(built) == 2 and not isinstance(built[0], Tensor):
        built = {"train": built[0], "test": built[1]}
    given = dict(built) if isinstance(built, Mapping) else {"train": built}
    given = {split: dataset for split, dataset in given.items() if dataset is not None}
    if "train" not in given or not set(given) <= {"train", "val", "test"}:
        raise SetupError(f"{origin} must give train, and may give test and val; not {list(given)}.")
    for split, dataset in given.items():
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
            raise SetupError(f"The {split} set of {origin} must have a length above 0, and items.")
        if not isinstance(dataset[0], tuple | list) or len(dataset[0]) < 2:
            raise SetupError(f"The items of the {split} set of {origin} must be (input, target).")
    return given


def _targets(dataset: Any, origin: str) -> np.ndarray:
    listed = getattr(dataset, "targets", None)
    if listed is not None and len(listed) == len(dataset):
        # torchvision's list saves decoding every image, if nothing changes it on the way out.
        rows = range(0, len(dataset), max(1, len(dataset) // 20))
        unchanged = getattr(dataset, "target_transform", None) is None
        if unchanged and all(np.array_equal(dataset[row][1], listed[row]) for row in rows):
            return _stacked(listed, origin)
    return _stacked([dataset[row][1] for row in range(len(dataset))], origin)


def _stacked(targets: Any, origin: str) -> np.ndarray:
    if isinstance(targets, list) and len({np.shape(target) for target in targets}) > 1:
        raise SetupError(
            f"The targets of {origin} differ in shape. Pad sequences to one length, with -100 as "
            "the padding's target."
        )
    return np.asarray([np.asarray(t) for t in targets] if isinstance(targets, list) else targets)


def _one_for_each(steps: Tensor, labels: np.ndarray) -> bool:
    fits = labels.dtype.kind in "iu" and labels.shape[1:] == (len(steps),) and len(steps) > 1
    return fits and not is_one_hot(labels)


def _vocabulary(inputs: Any, task: str, origin: str) -> int | None:
    try:
        return vocabulary_size(inputs, origin)
    except SetupError:
        if task == "positions":
            raise
        return None  # whole numbers of another kind, which a user's own model may expect


def _as_tensor(inputs: Any) -> Tensor:
    if isinstance(inputs, Image.Image):
        channels = 1 if Image.getmodebase(inputs.mode) == "L" else 3
        size = (inputs.height, inputs.width)
        return torch.from_numpy(normalised_pixels(inputs, size, channels, is_deep(inputs)))
    inputs = torch.atleast_1d(torch.as_tensor(inputs))
    channels_first = inputs.ndim == 3 and not inputs.shape[2] <= 4 < inputs.shape[0]
    return inputs.movedim(0, -1) if channels_first else inputs


def _as_row(amounts: np.ndarray) -> Tensor:
    return torch.from_numpy(amounts.astype(np.float32).ravel())


class _Adapted:
    def __init__(
        self,
        dataset: Any,
        rows: Sequence[int],
        targets: Tensor | None,
        convert: Callable[[np.ndarray], Tensor],
        name: str,
    ) -> None:
        self._dataset, self._rows, self._name = dataset, rows, name
        self._targets, self._convert = targets, convert
        self._shape: torch.Size | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        row = self._rows[index]
        item = self._dataset[row]
        inputs = _as_tensor(item[0])
        self._shape = self._shape or inputs.shape
        if inputs.shape != self._shape:
            raise SetupError(f"Sample {row} of {self._name} differs in shape from the first.")
        if inputs.is_floating_point() and not inputs.isfinite().all():
            raise SetupError(f"Sample {row} of {self._name} holds NaN or infinity.")
        if self._targets is None:
            return inputs, self._convert(np.asarray(item[1]))
        return inputs, self._targets[index]
