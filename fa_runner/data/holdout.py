"""Choosing which samples are held out, so that a score says something about new ones.

Copies of a sample, and the samples of one group such as a patient, stay on one side of every split.
Each class keeps a sample in training. Where neither matters, the split is a plain random one.
"""

import bisect
import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fa_runner.errors import SetupError
from fa_runner.streams import stream

FEW_NUMBERS = 256  # in a sample; larger ones are never equal by chance
# The values of dataset.group that name no group
AUTOMATIC = "auto"
INDEPENDENT = "none"
WORDS = {"train": "training", "val": "validation", "test": "test"}
_WHO = "patient|subject|participant|speaker|person|customer|user|individual"
_GROUP_NAME = re.compile(
    rf"(?i:(^|[\W_])(id|uuid|guid)s?$|^id[\W_]|^({_WHO})s?[\W_]?(id|no|nr|num|number|code|name)?$)"
    r"|[a-z](Id|ID)$"
)


@dataclass(frozen=True)
class Holdout:
    test: float = 0.2  # the share of all samples
    val: float = 0.1  # the share of the rest
    seed: int | None = None  # of the validation split, if an earlier run has fixed it
    group: str | int = AUTOMATIC
    subset: int | None = None  # how many training samples to keep

    def sizes(self, total: int, unit: str) -> dict[str, int]:
        test = max(1, round(self.test * total))
        val = max(1, round(self.val * (total - test))) if self.val else 0
        if total - test - val < 2:
            raise SetupError(
                f"dataset.test_fraction={self.test} and val_fraction={self.val} leave too few of "
                f"{total} {unit} to train on. "
                "Lower them, or use more data."
            )
        sizes = {"train": total - test - val, "val": val, "test": test}
        return {split: size for split, size in sizes.items() if size}

    def kept_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The given splits, cut in proportion so that `subset` samples are left to train on."""
        if self.subset is None:
            return dict(sizes)
        shares = [self.test, self.val][len(sizes) - 1 :]  # still to be taken out of train

        def left(total: int) -> int:
            for share in filter(None, shares):
                total -= max(1, round(share * total))
            return total

        total = sizes["train"]
        needed = bisect.bisect_left(range(total), self.subset, key=left)
        return {split: math.ceil(size * needed / total) for split, size in sizes.items()}

    def kept_rows(
        self, sizes: Mapping[str, int], training_labels: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Each split's rows under `subset`. Training keeps every class."""
        rows = {split: torch.arange(size) for split, size in sizes.items()}
        for split, kept in self.kept_sizes(sizes).items():
            if kept < sizes[split]:
                shuffled = torch.randperm(sizes[split], generator=stream(0, "subset"))
                labels = training_labels if split == "train" else None
                rows[split] = hold_out(shuffled, sizes[split] - kept, labels=labels)[0]
        return rows


def names_a_group(name: str) -> bool:
    return bool(_GROUP_NAME.search(name))


def hold_out(
    shuffled: Tensor, count: int, groups: Tensor | None = None, labels: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The rows that stay, and about `count` that are held out from the front. Both are sorted.

    `groups` and `labels` are indexed by row. Labels are class numbers, or rows of flags.
    """
    size = len(shuffled)
    ranks = places = torch.arange(size)
    if groups is not None:  # a group goes by one of its rows, so a large one is no likelier to lead
        group = groups[shuffled].unique(return_inverse=True)[1]
        lowest = torch.zeros_like(group).scatter_reduce(
            0, group, shuffled, "amin", include_self=False
        )
        leads = shuffled == lowest[group]
        ranks = torch.zeros_like(group).index_put((group[leads],), places[leads])[group]
    staying = ranks.max()[None]
    if labels is not None:
        own = labels[shuffled]
        rows, classes = (places, own) if own.ndim == 1 else own.nonzero(as_tuple=True)
        last = torch.full((int(classes.max()) + 1 if len(classes) else 0,), -1)
        staying = torch.cat([staying, last.scatter_reduce(0, classes, ranks[rows], "amax")])
    sizes = ranks[~torch.isin(ranks, staying)].bincount(minlength=size)
    if not sizes.any():
        raise SetupError(
            "Nothing can be held out: every sample, with its copies and its group, is the last of "
            "its class. Use more data or fewer classes, or set dataset.group=none."
        )
    sizes[sizes > max(2 * count, int(sizes[sizes > 0].min()))] = 0
    before = sizes.cumsum(0) - sizes
    is_held = ((sizes > 0) & ((before + sizes / 2 <= count) | (before == 0)))[ranks]
    return shuffled[~is_held].sort().values, shuffled[is_held].sort().values


def without_shared(
    linked: Mapping[str, Tensor], labels: Tensor | None, unit: str, part: str
) -> tuple[dict[str, Tensor], list[str]]:
    """Each split's positions, without those whose copy or group is in a later split; and notes.

    `linked` has each split's numbers from `linked_samples`, and `labels` are those of training.
    `unit` and `part` are what the messages call the samples and a split.
    """
    kept = {}
    notes = []
    later = torch.empty(0, dtype=torch.int64)
    for split, groups in reversed(list(linked.items())):
        kept[split] = (~torch.isin(groups, later)).nonzero()[:, 0]
        later = torch.cat([later, groups])
        lost = len(groups) - len(kept[split])
        is_too_few = not len(kept[split])
        if split == "train" and labels is not None and labels.ndim == 1:
            is_too_few |= len(labels[kept[split]].unique()) < len(labels.unique())
        if is_too_few:
            raise SetupError(
                f"{lost:,} of {len(groups):,} {WORDS[split]} {unit} have a copy or their group in "
                f"a held-out {part}, which leaves too few. Split the data anew or, if that is "
                "meant, set dataset.group=none."
            )
        if lost:
            notes.append(
                f"Left out: {lost:,} {WORDS[split]} {unit} with a copy or their group in a "
                f"held-out {part}"
            )
    return {split: kept[split] for split in linked}, notes[::-1]


def digest_of_split(held: Mapping[str, Tensor], plain: Mapping[str, Tensor]) -> str:
    """ "random" if groups, copies and classes have changed nothing."""
    if all(torch.equal(held[split], rows) for split, rows in plain.items()):
        return "random"
    parts = (held[split].numpy().tobytes() for split in sorted(held))
    return hashlib.sha256(b"|".join(parts)).hexdigest()[:16]


def row_digests(rows: Tensor) -> Tensor:
    table = rows.contiguous().numpy()
    joined = b"".join(hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in table)
    return torch.from_numpy(np.frombuffer(joined, np.int64).copy())


def identifying(digests: Tensor, inputs: Tensor | None) -> Tensor:
    """For each sample, whether another with its inputs is a copy of it.

    It is not where the inputs take so few values that chance explains it, as with an age and a sex.
    """
    total = len(digests)
    if inputs is None:
        return torch.ones(total, dtype=torch.bool)
    _, sample, copies = digests.unique(return_inverse=True, return_counts=True)
    expected = torch.full((total,), float(total), dtype=torch.float64)
    most_values = 0
    for column in inputs.flatten(1).T:
        _, value, counts = column.unique(return_inverse=True, return_counts=True)
        expected *= counts[value] / total
        most_values = max(most_values, len(counts))
    if most_values <= 10 and len(copies) <= total / 10:
        return torch.zeros(total, dtype=torch.bool)
    return expected < copies[sample] / 10


def linked_samples(
    digests: Tensor, inputs: Tensor | None, names: Sequence[object] | np.ndarray | None
) -> tuple[Tensor | None, list[str]]:
    """A number that is equal for copies and within a group, or None if nothing is; and notes.

    `names` has each sample's group.
    """
    total = len(digests)
    notes = []
    keys = []
    is_copy = digests.unique(return_counts=True)[1].max() > 1
    if is_copy:
        sample = digests.unique(return_inverse=True)[1]
        keys.append(torch.where(identifying(digests, inputs), sample, total + torch.arange(total)))
        if copies := total - len(keys[0].unique()):
            notes.append(f"Copies of a sample stay on one side of each split ({copies:,} found).")
    if names is not None:
        keys.append(torch.from_numpy(np.unique(np.asarray(names), return_inverse=True)[1]))
        notes.append(f"Each of {int(keys[-1].max()) + 1:,} groups stays on one side of each split.")
    if not notes:
        return None, notes
    from scipy.sparse import coo_array, csgraph

    # A graph in which each sample is joined to a node for each of its keys.
    ends = torch.cat([key + total * (1 + 2 * index) for index, key in enumerate(keys)]).numpy()
    starts = np.tile(np.arange(total), len(keys))
    graph = coo_array((np.ones(len(ends)), (starts, ends)), shape=(5 * total, 5 * total))
    components = csgraph.connected_components(graph, directed=False)[1]
    return torch.from_numpy(components[:total].astype(np.int64)), notes
