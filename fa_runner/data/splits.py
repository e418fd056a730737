"""A data set made ready for a run: split, scaled and on the device."""

import copy
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fa_runner.data import holdout as holdouts
from fa_runner.data import traces, transforms
from fa_runner.data.holdout import AUTOMATIC, INDEPENDENT, Holdout
from fa_runner.data.images.processor import Processor, white_level
from fa_runner.data.passages import PASSAGE, Passages
from fa_runner.data.source import (
    IGNORED,
    InMemory,
    Pair,
    Samples,
    Source,
    Streamed,
    cut_to_subset,
    held_bytes,
    inputs_of,
    placed,
)
from fa_runner.errors import SetupError, listing
from fa_runner.streams import global_streams_restored, seed_global_streams, stream

_PREPARED_NUMBERS = 2**19
_STREAMED_SAMPLE = 1000  # how many streamed samples the mean and deviation are taken from
WORDS = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class Split:
    samples: Samples
    rows: Tensor
    scaling: transforms.Scaling | None
    target_scaling: transforms.Scaling | None = None
    amounts: tuple[int, ...] | None = None  # the shape to give targets that are stored as rows

    def __len__(self) -> int:
        return len(self.rows)

    def batches(
        self,
        positions: Sequence[Tensor],
        augmentation: transforms.Augmentation | None = None,
        draws: Sequence[Tensor] = (),
    ) -> Iterator[Pair]:
        """The model's inputs and the targets, for each batch of positions in this split."""
        together = 1
        if isinstance(self.samples, InMemory):
            # For a small batch the calls cost more than the work, so several share them.
            stretched = (
                3 * math.prod(self.scaling.size) if self.scaling and self.scaling.size else 0
            )
            numbers = max(stretched, self.samples.inputs[0].numel())
            together = max(1, _PREPARED_NUMBERS // (len(positions[0]) * numbers))
        starts = range(0, len(positions), together)
        rows = [self.rows[torch.cat(list(positions[at : at + together]))] for at in starts]
        for at, (inputs, targets) in zip(starts, self.samples.read(rows), strict=True):
            if augmentation:
                inputs = augmentation(inputs, torch.cat(list(draws[at : at + together])))
            if self.scaling:
                inputs = self.scaling(inputs)
            if self.target_scaling:
                targets = self.target_scaling(targets)
            if self.amounts:
                targets = targets.unflatten(1, self.amounts)
            sizes = [len(batch) for batch in positions[at : at + together]]
            yield from zip(inputs.split(sizes), targets.split(sizes), strict=True)

    def head(self, count: int) -> Pair:
        return next(self.batches([torch.arange(min(count, len(self)))]))


@dataclass(frozen=True)
class Splits:
    train: Split
    val: Split | None
    test: Split

    @property
    def held_out(self) -> dict[str, Split]:
        return ({"val": self.val} if self.val else {}) | {"test": self.test}

    @property
    def notes(self) -> list[str]:
        if isinstance(self.train.samples, InMemory) and self.train.samples.sent_to:
            return ["The data would take half of the GPU's free memory, so it is sent in batches."]
        return []

    def with_amounts(self, shape: tuple[int, ...]) -> "Splits":
        train = replace(self.train, amounts=shape)
        test = replace(self.test, amounts=shape)
        return Splits(train, replace(self.val, amounts=shape) if self.val else None, test)


class Data:
    """What does not depend on a run's seed, and so can serve a whole sweep.

    A user's data is split here, the same for every seed, and scaled by its training part alone.
    The built-in sets draw their validation part for each seed.
    """

    def __init__(
        self,
        source: Source,
        holdout: Holdout = Holdout(),  # noqa: B008
        *,
        standardize: bool | Literal["inputs"] = True,
        whiten_patches: int = 0,
        image_size: Sequence[int] | None = None,
        processor: Processor | None = None,
        pads_first: bool = False,
    ) -> None:
        """Images go through the `processor`, or else are stretched to any `image_size`."""
        if holdout.group not in (AUTOMATIC, INDEPENDENT) and not (source.groups or source.split):
            raise SetupError("This data has no groups, so dataset.group must be auto or none.")
        self._source = source = cut_to_subset(source, holdout)
        self.title = source.title
        self.classes = source.classes
        self.holdout = holdout
        self._notes = list(source.notes)
        self.fingerprint = _fingerprint(source)
        self._rows, self.split_digest = self._chosen_rows()
        self._whole = source  # with the targets that do not count
        self._seen: dict[str, Tensor] = {}  # by part of the source, what may not be held out
        self.lineage: Sequence[traces.Trace] = ()  # what a run's first weights were trained on
        if source.is_running_text and holdout.group != INDEPENDENT:
            parts = {s: part.targets for s, part in self._parts().items() if s in self._rows}
            repeated = Passages(source.classes or ()).repeated(parts)
            self._ignore(repeated, "passages that stand earlier in the text")
        if not (source.is_built_in or source.split):
            sizes = (f"{s} {len(self._rows[s]):,}" for s in WORDS if s in self._rows)
            self._notes.append(f"Samples: {', '.join(sizes)}")

        streamed = isinstance(source.train, Streamed)
        train = self._rows["train"]
        sample = _STREAMED_SAMPLE if streamed or source.vocabulary else len(source.train)
        with global_streams_restored(torch.device("cpu")):
            seed_global_streams(0, "statistics")
            inputs, targets = next(source.train.read([train[:: max(1, len(train) // sample)]]))
        self.vocabulary = source.vocabulary
        self.encoding = dict(source.encoding or {})
        is_scaled = self.vocabulary or "columns" in self.encoding or source.prepared_from
        self.scaling = transforms.Scaling.fit(inputs, bool(standardize) and not is_scaled)
        if inputs.ndim == 4 and (processor or image_size):
            self._fit_to_model(inputs, processor, image_size or ())
        if pads_first and not source.per_position:
            self.scaling = replace(self.scaling, pads_first=True)
        if whiten_patches:
            some = self.scaling(inputs[:: math.ceil(inputs.numel() / transforms.SAMPLED_NUMBERS)])
            self.scaling = replace(
                self.scaling, whitening=transforms.fit_filter(some, whiten_patches)
            )
        self.input_shape = tuple(self.scaling(inputs[:1]).shape[1:])
        self.stored_as = "floats" if inputs.is_floating_point() else "whole numbers"
        self.target_shape = source.target_shape or tuple(targets.shape[1:])
        self.has_groups = bool(source.groups)
        self.per_position = source.per_position
        self.padded = source.padded
        self.is_running_text = source.is_running_text
        amounts = self.target_shape[-1:] if self.per_position else targets.shape[1:]
        self.outputs = len(self.classes) if self.classes else amounts[0]
        self.task = _task(targets, self.classes)
        self.targets_are_probabilities = bool(
            self.classes or 0 <= targets.min() <= targets.max() <= 1
        )
        if self.task == "regression" and not source.is_built_in:
            self.encoding["targets"] = self._target_scales(standardize is True)
        self.held_bytes = held_bytes(source)

    @property
    def predicts_tokens(self) -> bool:
        """As a language model does."""
        return self.per_position and self.outputs == self.vocabulary

    @property
    def kind(self) -> str:
        return traces.kind_of(self._source)

    @property
    def notes(self) -> list[str]:
        """What was found in the files, and what was left out."""
        if not self.classes or self.is_running_text:
            return self._notes
        kind = "labels" if self.task == "multilabel" else "classes"
        each = " at each position" if self.task == "positions" else ""
        return [*self._notes, f"{len(self.classes)} {kind}{each}: {listing(self.classes, most=12)}"]

    def no_effect(self, config: Mapping[str, Any]) -> set[str]:
        """The dotted keys that cannot matter for this data."""
        source = self._source
        given = source.official if source.split else self._parts()
        idle = {
            "dataset.test_fraction": "test" in given,
            # 0 still turns the data's own validation set off.
            "val_fraction": "val" in given and config["val_fraction"],
            "dataset.standardize": source.vocabulary and self.task != "regression",
        }
        return {key for key, is_idle in idle.items() if is_idle}

    def split_seed(self, seed: int) -> int:
        """That of the validation split, in a run with this seed."""
        if self.holdout.seed is not None:
            return self.holdout.seed
        return seed if self._source.is_built_in else 0

    def split(self, seed: int, device: torch.device) -> Splits:
        samples = placed(self._source, device)
        rows = self._rows_for(seed)
        targets = transforms.target_scaling(self.encoding)
        scalings = self.scaling.to(device), targets and targets.to(device)
        parts = {s: Split(samples[self._holder(s)], rows[s], *scalings) for s in rows}
        return Splits(parts["train"], parts.get("val"), parts["test"])

    def trace(self, seed: int) -> traces.Trace:
        """Of the training samples."""
        return traces.trace_of(self._whole, self._rows_for(seed)["train"])

    def after(
        self, lineage: Sequence[traces.Trace], to_avoid: Sequence[traces.Trace], seed: int
    ) -> "Data":
        """For weights that were trained on the `lineage`. Nothing `to_avoid` is held out."""
        other = copy.copy(self)
        other.lineage = lineage
        other._notes = list(self._notes)
        if to_avoid:
            seen = traces.seen_in(self._whole, list(self._parts()), to_avoid)
            if self.is_running_text:
                other._ignore(seen, "passages on which init_from was trained")
            else:
                other._leave_out(seen, seed)
        return other

    def scaled_by(
        self, scaling: transforms.Scaling | None, targets: Sequence[Any] | None
    ) -> "Data":
        other = copy.copy(self)
        other.scaling = scaling or self.scaling
        other.input_shape = other.scaling.shape_from(self.input_shape)
        other.encoding = self.encoding | ({"targets": targets} if targets else {})
        return other

    def _leave_out(self, seen: dict[str, Tensor], seed: int) -> None:
        before = self._rows_for(seed)
        self._seen = seen
        groups = ", or on their groups" if self.has_groups else ""
        for split, rows in self._rows_for(seed).items():
            if not len(rows):
                raise SetupError(
                    f"init_from was trained on the whole {WORDS[split]} set of this data, or on "
                    "its groups. Use samples that are new to it or, if that is meant, set "
                    "dataset.group=none."
                )
            if count := len(before[split]) - len(rows):
                self._notes.append(
                    f"Left out: {count:,} of {len(before[split]):,} {WORDS[split]} samples, on "
                    f"which init_from was trained{groups}"
                )
        marks = {split: seen[self._part_of(split)][rows] for split, rows in before.items()}
        del marks["train"]
        if self._source.is_built_in:  # its validation part differs by seed, and the digest may not
            marks.pop("val", None)
        self._add_to_digest(marks)

    def _ignore(self, marked: Mapping[str, Tensor], what: str) -> None:
        """Takes targets out of a running text's held-out parts, and leaves them as context."""
        passages = Passages(self.classes or ())
        unit = "tokens" if "tokenizer" in (self._source.encoding or {}) else "characters"
        changed: dict[str, Tensor] = {}
        for split in ("test", "val"):
            part = getattr(self._source, split)
            if split not in self._rows:
                continue
            counted = part.targets != IGNORED
            if not (lost := marked[split] & counted).any():
                continue
            targets = part.targets.masked_fill(lost, IGNORED)
            if passages.characters(targets) < PASSAGE:
                raise SetupError(
                    f"The {WORDS[split]} part of {self.title} is a copy of {what}, so its score "
                    "would say nothing about new text. Use a text without such repeats or, if "
                    "that is meant, set dataset.group=none."
                )
            changed[split] = lost
            self._source = replace(self._source, **{split: replace(part, targets=targets)})
            self._rows = self._rows | {split: (targets != IGNORED).any(1).nonzero()[:, 0]}
            self._notes.append(
                f"Left out: {int(lost.sum()):,} of {int(counted.sum()):,} {WORDS[split]} {unit}, "
                f"in {what}"
            )
        self._add_to_digest(changed)

    def _add_to_digest(self, left_out: Mapping[str, Tensor]) -> None:
        """Scores on fewer samples are those of another split."""
        if any(marks.any() for marks in left_out.values()):
            digest = hashlib.sha256(self.split_digest.encode())
            for split, marks in sorted(left_out.items()):
                digest.update(split.encode() + marks.numpy().tobytes())
            self.split_digest = digest.hexdigest()[:16]

    def _fit_to_model(
        self, images: Tensor, processor: Processor | None, size: Sequence[int]
    ) -> None:
        prepared_from = self._source.prepared_from
        self.encoding["stored_shape"] = prepared_from or (images.shape[3], *images.shape[1:3])
        if not processor:
            self.scaling = replace(self.scaling, size=(size[0], size[1]))
            return
        self.encoding["processor"] = processor.definition
        if not prepared_from:
            self.scaling = transforms.Scaling.through(processor, white_level(images))

    def _parts(self) -> dict[str, Samples]:
        return {s: part for s in WORDS if (part := getattr(self._source, s))}

    def _holder(self, split: str) -> str:
        """The field of the source that has this split's samples."""
        if getattr(self._source, split):
            return split
        return "steady" if self._source.steady else "train"

    def _part_of(self, split: str) -> str:
        return split if getattr(self._source, split) else "train"

    def _rows_for(self, seed: int) -> dict[str, Tensor]:
        rows = dict(self._rows)
        if self.holdout.val and "val" not in rows:
            rows = self._with_held_out(rows, "val", self.split_seed(seed))
        for split in rows.keys() - {"train"} if self._seen else ():
            rows[split] = rows[split][~self._seen[self._part_of(split)][rows[split]]]
        return rows

    def _chosen_rows(self) -> tuple[dict[str, Tensor], str]:
        source = self._source
        parts = {s: part for s, part in self._parts().items() if s != "val" or self.holdout.val}
        rows = plain = {split: torch.arange(len(part)) for split, part in parts.items()}
        if source.split:
            return rows, source.split
        groups = labels = None
        if not source.is_built_in:
            labels = source.training_labels()
            linked = self._linked(parts)
            groups = linked["train"] if linked else None
            rows = self._without_shared(linked, labels) if linked else rows
        for split in ["test"] if source.is_built_in else ["test", "val"]:
            if split not in parts and getattr(self.holdout, split):
                seed = self.split_seed(0) if split == "val" else 0
                plain = self._with_held_out(plain, split, seed)
                rows = self._with_held_out(rows, split, seed, groups, labels)
        return rows, holdouts.digest_of_split(rows, plain)

    def _linked(self, parts: Mapping[str, Samples]) -> dict[str, Tensor] | None:
        if self.holdout.group == INDEPENDENT:
            return None
        given = self._source.groups
        names = np.concatenate([given[split] for split in parts]) if given else None
        linked, notes = holdouts.linked_samples(*inputs_of(parts), names)
        self._notes += notes
        sizes = [len(part) for part in parts.values()]
        return None if linked is None else dict(zip(parts, linked.split(sizes), strict=True))

    def _without_shared(
        self, linked: dict[str, Tensor], labels: Tensor | None
    ) -> dict[str, Tensor]:
        """Each split's rows, without samples whose copy or group is also in a later split."""
        rows = {}
        later = torch.empty(0, dtype=torch.int64)
        for split, groups in reversed(linked.items()):
            rows[split] = (~torch.isin(groups, later)).nonzero()[:, 0]
            later = torch.cat([later, groups])
            lost = len(groups) - len(rows[split])
            classes = labels if split == "train" and labels is not None else groups[:0]
            are_labels = classes.ndim == 1 and len(classes)
            lacks_class = are_labels and len(classes[rows[split]].unique()) < len(classes.unique())
            if lacks_class or not len(rows[split]):
                raise SetupError(
                    f"{lost:,} of {len(groups):,} {WORDS[split]} samples have a copy or their "
                    "group in a held-out set, which leaves too few. Split the data anew or, if "
                    "that is meant, set dataset.group=none."
                )
            if lost:
                self._notes.append(
                    f"Left out: {lost:,} {WORDS[split]} samples with a copy or their group in a "
                    "held-out set"
                )
        return rows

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

    def _target_scales(self, standardize: bool) -> list[dict[str, Any]]:
        """For each number of a target. Those of a map, or along a sequence, share theirs."""
        amounts = self._source.train.targets[self._rows["train"]]
        width = amounts.shape[1]
        shape = self.target_shape
        own = shape[-1] if self.per_position or len(shape) == 1 else 1
        mean = torch.zeros(own)
        scale = torch.ones(own)
        if standardize:
            mean, scale = transforms.moments(amounts.reshape(-1, own))
        names: Sequence[str | None] = self._source.target_names or [None] * width
        means, scales = (part.repeat(width // own).tolist() for part in (mean, scale))
        columns = zip(names, means, scales, strict=True)
        return [{"name": name, "mean": mean, "scale": scale} for name, mean, scale in columns]


def _fingerprint(source: Source) -> str:
    return hashlib.sha256(source.content()).hexdigest()[:16]


def _task(targets: Tensor, classes: list[str] | None) -> str:
    if targets.is_floating_point():
        return "multilabel" if classes else "regression"
    return "classification" if targets.ndim == 1 else "positions"
