"""A user's own torch `Dataset`s.

Each is read once under a fixed seed, for its targets and its fingerprint. Training then streams it,
so a random transform stays random. Held-out samples must meet none.
"""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Subset

from fa_runner.data.holdout import AUTOMATIC, FEW_NUMBERS, INDEPENDENT, Holdout
from fa_runner.data.images.decode import is_deep, normalised_pixels
from fa_runner.data.outlines import outlines_of
from fa_runner.data.source import Source, Streamed, form_of, gather
from fa_runner.data.targets import InputForm, encode_targets, vocabulary_size, with_ignored
from fa_runner.data.tokens import under_mask
from fa_runner.data.transforms import has_channels_first
from fa_runner.errors import SetupError
from fa_runner.streams import seed_global_streams

_PAD = "Bring all to one size; pad sequences, with -100 as the padding's target."
_COMPARED = 100  # samples are read twice, to see whether they change


def from_torch(
    built: Any,
    title: str,
    holdout: Holdout = Holdout(),  # noqa: B008
    *,
    task: str = "auto",
    workers: int = 0,
    ignore_label: int | None = None,
    model_reads: Sequence[str] = (),
) -> Source:
    """`built` is one data set, a (train, test) pair, or a mapping with train, test and val."""
    given = _splits(built, title)
    steady = given | {"train": _steady_training_set(given, holdout, title)}
    kept = holdout.kept_rows({split: len(dataset) for split, dataset in steady.items()})
    scans = {
        split: _scan(dataset, kept[split], f"the {split} set of {title}")
        for split, dataset in steady.items()
    }
    train = scans["train"]
    first = _as_tensor(_pair(steady["train"][0])[0])
    if holdout.subset and train.targets.ndim == 1 and train.targets.dtype.kind in "iuU":
        scans = {split: scan.with_targets_of(train) for split, scan in scans.items()}
    tokens = first.ndim == 1 and first.dtype in (torch.int32, torch.int64)
    kind = "tokens" if tokens else {2: "sequence", 3: "images"}.get(first.ndim)
    names_classes = hasattr(_innermost(given["train"]), "classes")
    length = len(first) if kind in ("tokens", "sequence") else 0
    form = InputForm(kind, length, model_reads, names_classes)
    labels = {split: scan.targets for split, scan in scans.items()}
    targets = encode_targets(labels, task, title, ignore_label, form)
    scans |= {split: scans[split].only(rows) for split, rows in targets.rows.items()}
    if not targets.per_position and _changes(given["train"], part=1):
        raise SetupError(
            f"The targets of {title} change from one reading to the next, which only those of a "
            "sequence's positions may. Give each sample one target."
        )

    def streamed(split: str, dataset: Any) -> Streamed:
        scan = scans[split]
        values = targets.values[split]
        # A sequence may be cut afresh at each reading, so its targets are read with it.
        fixed = None if targets.per_position else values
        convert = partial(with_ignored, ignore_label=ignore_label) if targets.classes else _as_row
        adapted = _Adapted(
            dataset, scan.rows.tolist(), fixed, convert, f"the {split} set of {title}"
        )
        identity = hashlib.sha256(values.numpy().tobytes() + scan.digests.numpy().tobytes())
        known = scan.digests, scan.outlines, form_of(first), scan.inputs
        return Streamed(adapted, identity.digest(), workers, values, *known)

    padded = tokens and "attention_mask" in _named_parts(given["train"][0])
    bounds = (s.bounds.clip(0) if padded else s.bounds for s in scans.values())
    return gather(
        {split: streamed(split, dataset) for split, dataset in given.items()},
        targets.classes,
        title,
        notes=targets.notes,
        vocabulary=_vocabulary(bounds, targets.per_position, title) if tokens else None,
        padded=padded,
        target_shape=targets.shape,
        per_position=targets.per_position,
        groups=_groups(given, scans, holdout.group, title),
        steady=None if steady["train"] is given["train"] else streamed("train", steady["train"]),
    )


def _splits(built: Any, title: str) -> dict[str, Any]:
    if isinstance(built, tuple) and len(built) == 2 and not isinstance(built[0], Tensor):
        built = {"train": built[0], "test": built[1]}
    given = dict(built) if isinstance(built, Mapping) else {"train": built}
    given = {split: dataset for split, dataset in given.items() if dataset is not None}
    if "train" not in given or not set(given) <= {"train", "val", "test"}:
        raise SetupError(f"{title} must give train, and may give test and val; not {list(given)}.")
    for split, dataset in given.items():
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
            raise SetupError(f"The {split} set of {title} must have a length above 0, and items.")
        if any(part is None for part in _pair(dataset[0])):
            raise SetupError(
                f"The items of the {split} set of {title} must be (input, target), or mappings "
                "with input_ids or pixel_values, and labels."
            )
    return given


def _named_parts(item: Any) -> Mapping[str, Any]:
    """An item under the names that Hugging Face's data sets have."""
    if isinstance(item, tuple | list) and len(item) > 1:
        inputs = item[0] if isinstance(item[0], Mapping) else {"input_ids": item[0]}
        return {**inputs, "labels": item[1]}
    return item if isinstance(item, Mapping) else {}


def _pair(item: Any) -> tuple[Any, Any]:
    """The input and the target. Either is None if the item lacks it."""
    parts = _named_parts(item)
    inputs = parts.get("input_ids", parts.get("pixel_values"))
    target = parts.get("labels", parts.get("label"))
    if inputs is not None and "attention_mask" in parts:
        mask = np.asarray(parts["attention_mask"])
        labels = np.asarray(target)
        inputs = under_mask(np.asarray(inputs), mask, "The data set")
        if labels.shape == mask.shape and labels.dtype.kind in "iu":
            target = under_mask(labels, mask, "The data set")
    return inputs, target


def is_random(dataset: Any) -> bool:
    """Whether two readings of a training set differ."""
    return _changes(_splits({"train": dataset}, "the data set")["train"])


def _changes(dataset: Any, part: int | None = None, seeds: tuple[int, int] = (0, 1)) -> bool:
    """Whether two readings differ: in the inputs (`part` 0), the targets (1), or either."""
    readings = []
    for seed in seeds:
        seed_global_streams(seed, "reading")
        items = (_pair(dataset[step * len(dataset) // _COMPARED]) for step in range(_COMPARED))
        pairs = [(_digest(_as_tensor(item[0])), np.asarray(item[1]).tobytes()) for item in items]
        readings.append(pairs if part is None else [pair[part] for pair in pairs])
    return readings[0] != readings[1]


def _steady_training_set(given: Mapping[str, Any], holdout: Holdout, title: str) -> Any:
    """The training set without its random transform, if it can borrow a held-out set's."""
    train = given["train"]
    held_out = [split for split in ("test", "val") if split in given]
    for split in held_out:
        if _changes(given[split]):
            raise SetupError(
                f"The {split} set of {title} changes from one reading to the next, so its score "
                "would depend on chance. Give test and val no random transform."
            )
    if not _changes(train):
        return train
    for split in held_out:
        if not _changes(borrowing := _with_transform_of(train, _innermost(given[split]))):
            return borrowing
    if len(held_out) < 1 + bool(holdout.val):
        raise SetupError(
            f"{title} has a random transform, which held-out samples must not meet. Return "
            "{'train': ..., 'val': ..., 'test': ...}, with that transform in train alone."
        )
    if _changes(train, seeds=(0, 0)):
        raise SetupError(
            f"The train set of {title} draws from a generator that no seed reaches, so a run "
            "could not be repeated. Use the global generator of torch, NumPy or random."
        )
    return train


def _innermost(dataset: Any) -> Any:
    return _innermost(dataset.dataset) if isinstance(dataset, Subset) else dataset


def _with_transform_of(dataset: Any, lender: Any) -> Any:
    if isinstance(dataset, Subset):
        return Subset(_with_transform_of(dataset.dataset, lender), dataset.indices)
    borrowing = copy.copy(dataset)
    for name in ("transform", "transforms"):  # torchvision's sets have both
        if hasattr(lender, name) and name in getattr(dataset, "__dict__", {}):
            setattr(borrowing, name, getattr(lender, name))
    return borrowing


@dataclass(frozen=True)
class _Scan:
    """What one reading of a data set has shown."""

    rows: Tensor
    targets: np.ndarray
    digests: Tensor
    outlines: Tensor
    inputs: Tensor | None  # if they are small
    bounds: np.ndarray  # the least and the largest input

    def only(self, places: np.ndarray) -> "_Scan":
        inputs = None if self.inputs is None else self.inputs[places]
        digests = self.digests[places]
        outlines = self.outlines[places]
        return _Scan(
            self.rows[places], self.targets[places], digests, outlines, inputs, self.bounds
        )

    def with_targets_of(self, other: "_Scan") -> "_Scan":
        """A `subset` of the training set may lack some classes."""
        known = np.flatnonzero(np.isin(self.targets, other.targets))
        return self.only(known) if len(known) else self


def _scan(dataset: Any, rows: Tensor, name: str) -> _Scan:
    seed_global_streams(0, "reading")
    targets = []
    digests = []
    small = []
    outlines = []
    bounds = []
    shape = None
    for row in rows.tolist():
        item = _pair(dataset[row])
        inputs = _checked(_as_tensor(item[0]), shape, row, name)
        shape = inputs.shape
        targets.append(np.asarray(item[1]))
        digests.append(_digest(inputs))
        outlines.append(outlines_of(inputs.detach()[None]))
        small += [inputs.flatten().tolist()] if inputs.numel() <= FEW_NUMBERS else []
        bounds += [] if inputs.is_floating_point() else [int(inputs.min()), int(inputs.max())]
    if len({target.shape for target in targets}) > 1:
        raise SetupError(f"The targets of {name} differ in shape. {_PAD}")
    hashed = torch.from_numpy(np.frombuffer(b"".join(digests), np.int64).copy())
    kept = torch.tensor(small, dtype=torch.float64) if small else None
    return _Scan(rows, np.stack(targets), hashed, torch.cat(outlines), kept, np.array(bounds))


def _digest(inputs: Tensor) -> bytes:
    content = inputs.detach().contiguous().flatten().view(torch.uint8).numpy()
    return hashlib.blake2b(content.data, digest_size=8).digest()


def _checked(inputs: Tensor, shape: torch.Size | None, row: int, name: str) -> Tensor:
    if shape is not None and inputs.shape != shape:
        raise SetupError(f"Sample {row} of {name} differs in shape from the first. {_PAD}")
    if inputs.is_floating_point() and not inputs.isfinite().all():
        raise SetupError(f"Sample {row} of {name} holds NaN or infinity.")
    return inputs


def _groups(
    given: Mapping[str, Any], scans: Mapping[str, _Scan], group: str | int, title: str
) -> dict[str, np.ndarray] | None:
    """From an attribute that lists each item's group."""
    attribute = "groups" if group == AUTOMATIC else str(group)

    def listed(dataset: Any) -> np.ndarray:
        if isinstance(dataset, Subset):
            return listed(dataset.dataset)[np.asarray(dataset.indices)]
        names = np.asarray(getattr(dataset, attribute, ()))
        if names.shape != (len(dataset),):
            raise SetupError(
                f"Each split of {title} needs an attribute '{attribute}' that lists the group of "
                "each item. Set dataset.group to another name, or to none."
            )
        return names

    is_absent = group == AUTOMATIC and not hasattr(_innermost(given["train"]), attribute)
    if group == INDEPENDENT or is_absent:
        return None
    return {split: listed(given[split])[scan.rows.numpy()] for split, scan in scans.items()}


def _vocabulary(inputs: Any, per_position: bool, title: str) -> int | None:
    try:
        return vocabulary_size(inputs, title)
    except SetupError:
        if per_position:
            raise
        return None  # whole numbers of another kind, which a user's own model may expect


def _as_tensor(inputs: Any) -> Tensor:
    if isinstance(inputs, Image.Image):
        channels = 1 if Image.getmodebase(inputs.mode) == "L" else 3
        size = (inputs.height, inputs.width)
        return torch.from_numpy(normalised_pixels(inputs, size, channels, is_deep(inputs)))
    inputs = torch.atleast_1d(torch.as_tensor(inputs))
    channels_first = inputs.ndim == 3 and has_channels_first(inputs.shape) is not False
    return inputs.movedim(0, -1) if channels_first else inputs


def _as_row(amounts: np.ndarray) -> Tensor:
    return torch.from_numpy(amounts.astype(np.float64).ravel())


class _Adapted:
    def __init__(
        self,
        dataset: Any,
        rows: Sequence[int],
        targets: Tensor | None,
        convert: Callable[[np.ndarray], Tensor],
        name: str,
    ) -> None:
        self._dataset = dataset
        self._rows = rows
        self._name = name
        self._targets = targets
        self._convert = convert
        self._shape: torch.Size | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        row = self._rows[index]
        item = _pair(self._dataset[row])
        inputs = _checked(_as_tensor(item[0]), self._shape, row, self._name)
        self._shape = inputs.shape
        if self._targets is None:
            return inputs, self._convert(np.asarray(item[1]))
        return inputs, self._targets[index]
