"""Which of a table's rows are trained on, and which are held out."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fa_runner.data import holdout as holdouts
from fa_runner.data.holdout import INDEPENDENT, WORDS, Holdout
from fa_runner.errors import SetupError
from fa_runner.streams import stream

Places = dict[str, Tensor]  # each split's rows


class Split(NamedTuple):
    places: Places
    digest: str
    notes: list[str]


class Likeness(NamedTuple):
    """What ties rows together."""

    codes: Tensor  # equal for equal rows
    small: Tensor | None  # the codes, if two rows may be equal by chance
    groups: np.ndarray | None


def group_numbers(names: pd.Series) -> np.ndarray:
    """A row that names no group is one of its own."""
    return np.where(names == "", -1 - np.arange(len(names)), pd.factorize(names)[0])


def split_rows(
    files: Mapping[str, int], likeness: Likeness, labels: Tensor | None, holdout: Holdout
) -> Split:
    """`files` says how many of the rows come from each split's own file, in their order."""
    linked = None
    notes: list[str] = []
    if holdout.group != INDEPENDENT:
        digests = holdouts.row_digests(likeness.codes)
        linked, notes = holdouts.linked_samples(digests, likeness.small, likeness.groups)
    if len(files) == 1:
        return Split(*_drawn(files["train"], linked, labels, holdout), notes)

    places = dict(
        zip(files, torch.arange(sum(files.values())).split([*files.values()]), strict=True)
    )
    if len(places) == 3 and not holdout.val:
        del places["val"]
    if linked is not None:
        by_split = {split: linked[rows] for split, rows in places.items()}
        training_labels = None if labels is None else labels[places["train"]]
        kept, left_out = holdouts.without_shared(by_split, training_labels, "rows", "file")
        places = {split: rows[kept[split]] for split, rows in places.items()}
        notes += left_out
    if "test" not in places:
        places["test"] = places.pop("val")
        notes.append("With no test set, the val set serves as one.")
    if holdout.val and "val" not in places:
        places["train"], places["val"] = _with_validation(places["train"], linked, labels, holdout)
    places = {split: places[split] for split in WORDS if split in places}
    chosen = b"|".join(rows.numpy().tobytes() for rows in places.values())
    return Split(places, hashlib.sha256(chosen).hexdigest()[:16], notes)


def _drawn(
    total: int, linked: Tensor | None, labels: Tensor | None, holdout: Holdout
) -> tuple[Places, str]:
    sizes = holdout.sizes(total, "rows")
    shuffled = torch.randperm(total, generator=stream(0, "table split"))
    parts = zip(sizes, shuffled.split(list(sizes.values())), strict=True)
    plain = {name: part.sort().values for name, part in parts}
    places = {}
    left = shuffled.flip(0)
    for name in list(sizes)[:0:-1]:
        places["train"], places[name] = holdouts.hold_out(left, sizes[name], linked, labels)
        left = left[~torch.isin(left, places[name])]
    return {name: places[name] for name in sizes}, holdouts.digest_of_split(places, plain)


def _with_validation(
    train: Tensor, linked: Tensor | None, labels: Tensor | None, holdout: Holdout
) -> tuple[Tensor, Tensor]:
    count = max(1, round(holdout.val * len(train)))
    if len(train) - count < 2:
        raise SetupError(
            f"val_fraction={holdout.val} leaves too few of {len(train)} rows to train on. "
            "Lower it, or use more rows."
        )
    shuffled = train[torch.randperm(len(train), generator=stream(0, "table split"))]
    return holdouts.hold_out(shuffled, count, linked, labels)
