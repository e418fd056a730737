"""Which of a source's samples each split has, and what is left out of the held-out ones."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fa_runner.data import holdout as holdouts
from fa_runner.data import traces
from fa_runner.data.holdout import INDEPENDENT, WORDS, Holdout
from fa_runner.data.passages import PASSAGE, Passages
from fa_runner.data.source import (
    IGNORED,
    Samples,
    Source,
    inputs_of,
)
from fa_runner.errors import SetupError
from fa_runner.streams import stream


class Partition:
    def __init__(self, source: Source, holdout: Holdout) -> None:
        self.source = source
        self.holdout = holdout
        self.notes: list[str] = []
        self.rows, self.digest = self._chosen_rows()
        self.whole = source  # with the targets that do not count
        self._seen: dict[str, Tensor] = {}  # by part of the source, what may not be held out
        if source.is_running_text and holdout.group != INDEPENDENT:
            parts = {s: part.targets for s, part in self.parts().items() if s in self.rows}
            repeated = Passages(source.classes or ()).repeated(parts)
            self._ignore(repeated, "passages that stand earlier in the text")
        if not (source.is_built_in or source.split):
            sizes = (f"{s} {len(self.rows[s]):,}" for s in WORDS if s in self.rows)
            self.notes.append(f"Samples: {', '.join(sizes)}")

    def split_seed(self, seed: int) -> int:
        """That of the validation split, in a run with this seed."""
        if self.holdout.seed is not None:
            return self.holdout.seed
        return seed if self.source.is_built_in else 0

    def parts(self) -> dict[str, Samples]:
        return {s: part for s in WORDS if (part := getattr(self.source, s))}

    def holder(self, split: str) -> str:
        """The field of the source that has this split's samples."""
        if getattr(self.source, split):
            return split
        return "steady" if self.source.steady else "train"

    def rows_for(self, seed: int) -> dict[str, Tensor]:
        rows = dict(self.rows)
        if self.holdout.val and "val" not in rows:
            rows = self._with_held_out(rows, "val", self.split_seed(seed))
        for split in rows.keys() - {"train"} if self._seen else ():
            rows[split] = rows[split][~self._seen[self._part_of(split)][rows[split]]]
        return rows

    def after(self, to_avoid: Sequence[traces.Trace], seed: int) -> "Partition":
        """One in which nothing `to_avoid` is held out."""
        other = copy.copy(self)
        other.notes = list(self.notes)
        seen = traces.seen_in(self.whole, list(self.parts()), to_avoid)
        if self.source.is_running_text:
            other._ignore(seen, "passages on which init_from was trained")
        else:
            other._leave_out(seen, seed)
        return other

    def _part_of(self, split: str) -> str:
        return split if getattr(self.source, split) else "train"

    def _chosen_rows(self) -> tuple[dict[str, Tensor], str]:
        source = self.source
        parts = {s: part for s, part in self.parts().items() if s != "val" or self.holdout.val}
        rows = {split: torch.arange(len(part)) for split, part in parts.items()}
        plain = rows
        if source.split:
            return rows, source.split
        groups = None
        labels = None
        if not source.is_built_in:
            labels = source.training_labels()
            if linked := self._linked(parts):
                groups = linked["train"]
                rows, notes = holdouts.without_shared(linked, labels, "samples", "set")
                self.notes += notes
        for split in ["test"] if source.is_built_in else ["test", "val"]:
            if split not in parts and getattr(self.holdout, split):
                seed = self.split_seed(0) if split == "val" else 0
                plain = self._with_held_out(plain, split, seed)
                rows = self._with_held_out(rows, split, seed, groups, labels)
        return rows, holdouts.digest_of_split(rows, plain)

    def _linked(self, parts: Mapping[str, Samples]) -> dict[str, Tensor] | None:
        if self.holdout.group == INDEPENDENT:
            return None
        given = self.source.groups
        names = np.concatenate([given[split] for split in parts]) if given else None
        linked, notes = holdouts.linked_samples(*inputs_of(parts), names)
        self.notes += notes
        sizes = [len(part) for part in parts.values()]
        return None if linked is None else dict(zip(parts, linked.split(sizes), strict=True))

    def _with_held_out(
        self,
        rows: Mapping[str, Tensor],
        split: str,
        seed: int,
        groups: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> dict[str, Tensor]:
        train = rows["train"]
        fraction = getattr(self.holdout, split)
        count = max(1, round(fraction * len(train)))
        if count >= len(train):
            key = "val_fraction" if split == "val" else "dataset.test_fraction"
            raise SetupError(f"{key}={fraction} leaves none of {len(train)} samples to train on.")
        shuffled = train[torch.randperm(len(train), generator=stream(seed, f"{split} split"))]
        kept, held = holdouts.hold_out(shuffled, count, groups, labels)
        return {**rows, "train": kept, split: held}

    def _leave_out(self, seen: dict[str, Tensor], seed: int) -> None:
        before = self.rows_for(seed)
        self._seen = seen
        groups = ", or on their groups" if self.source.groups else ""
        for split, rows in self.rows_for(seed).items():
            if not len(rows):
                raise SetupError(
                    f"init_from was trained on the whole {WORDS[split]} set of this data, or on "
                    "its groups. Use samples that are new to it or, if that is meant, set "
                    "dataset.group=none."
                )
            if count := len(before[split]) - len(rows):
                self.notes.append(
                    f"Left out: {count:,} of {len(before[split]):,} {WORDS[split]} samples, on "
                    f"which init_from was trained{groups}"
                )
        marks = {split: seen[self._part_of(split)][rows] for split, rows in before.items()}
        del marks["train"]
        if self.source.is_built_in:  # its validation part differs by seed, and the digest may not
            marks.pop("val", None)
        self._add_to_digest(marks)

    def _ignore(self, marked: Mapping[str, Tensor], what: str) -> None:
        """Takes targets out of a running text's held-out parts, and leaves them as context."""
        passages = Passages(self.source.classes or ())
        unit = "tokens" if "tokenizer" in (self.source.encoding or {}) else "characters"
        changed: dict[str, Tensor] = {}
        for split in ("test", "val"):
            part = getattr(self.source, split)
            if split not in self.rows:
                continue
            counted = part.targets != IGNORED
            if not (lost := marked[split] & counted).any():
                continue
            targets = part.targets.masked_fill(lost, IGNORED)
            if passages.characters(targets) < PASSAGE:
                raise SetupError(
                    f"The {WORDS[split]} part of {self.source.title} is a copy of {what}, so its "
                    "score would say nothing about new text. Use a text without such repeats or, "
                    "if that is meant, set dataset.group=none."
                )
            changed[split] = lost
            self.source = replace(self.source, **{split: replace(part, targets=targets)})
            self.rows = self.rows | {split: (targets != IGNORED).any(1).nonzero()[:, 0]}
            self.notes.append(
                f"Left out: {int(lost.sum()):,} of {int(counted.sum()):,} {WORDS[split]} {unit}, "
                f"in {what}"
            )
        self._add_to_digest(changed)

    def _add_to_digest(self, left_out: Mapping[str, Tensor]) -> None:
        """Scores on fewer samples are those of another split."""
        if any(marks.any() for marks in left_out.values()):
            digest = hashlib.sha256(self.digest.encode())
            for split, marks in sorted(left_out.items()):
                digest.update(split.encode() + marks.numpy().tobytes())
            self.digest = digest.hexdigest()[:16]
