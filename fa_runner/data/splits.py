"""A data set made ready for a run: split, scaled and on the device."""

import copy
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fa_runner.data.placement import held_bytes, placed
from fa_runner.data.samples import InMemory, Pair, Samples, Source, Streamed
from fa_runner.data.transforms import Augmentation, Scaling
from fa_runner.data.whitening import SAMPLED_NUMBERS, fit_filter
from fa_runner.errors import SetupError, listing
from fa_runner.streams import global_streams_restored, seed_global_streams, stream

_PREPARED_NUMBERS = 2**19
_LEAST_ROW = 128  # a digest of fewer numbers costs no less
_STREAMED_SAMPLE = 1000  # how many streamed samples the mean and deviation are taken from


@dataclass(frozen=True)
class Split:
    samples: Samples
    rows: Tensor
    scaling: Scaling | None
    amounts: tuple[int, ...] | None = None  # the shape to give targets that are stored as rows

    def __len__(self) -> int:
        return len(self.rows)

    def batches(
        self,
        positions: Sequence[Tensor],
        augmentation: Augmentation | None = None,
        draws: Sequence[Tensor] = (),
    ) -> Iterator[Pair]:
        """The model's inputs and the targets, for each batch of positions in this split."""
        together = 1
        if isinstance(self.samples, InMemory):
            # For a small batch the calls cost more than the work, so several share them.
            together = max(
                1, _PREPARED_NUMBERS // (len(positions[0]) * self.samples.inputs[0].numel())
            )
        starts = range(0, len(positions), together)
        rows = [self.rows[torch.cat(list(positions[at : at + together]))] for at in starts]
        for at, (inputs, targets) in zip(starts, self.samples.read(rows), strict=True):
            if augmentation:
                inputs = augmentation(inputs, torch.cat(list(draws[at : at + together])))
            if self.scaling:
                inputs = self.scaling(inputs)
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
    def notes(self) -> list[str]:
        if isinstance(self.train.samples, InMemory) and self.train.samples.sent_to:
            return ["The data would take half of the GPU's free memory, so it is sent in batches."]
        return []

    def with_amounts(self, shape: tuple[int, ...]) -> "Splits":
        train, test = replace(self.train, amounts=shape), replace(self.test, amounts=shape)
        return Splits(train, replace(self.val, amounts=shape) if self.val else None, test)


class Data:
    """What does not depend on a run's seed, and so can serve a whole sweep."""

    def __init__(
        self, source: Source, *, standardize: bool, test_fraction: float, whiten_patches: int = 0
    ) -> None:
        self._source = source
        self.origin, self.classes = source.origin, source.classes
        self._train_rows = torch.arange(len(source.train))
        self._test_rows = torch.arange(len(source.test) if source.test else 0)
        if source.test is None:
            # The same for every seed, as a published test set is.
            self._train_rows, self._test_rows = _hold_out(
                self._train_rows, test_fraction, stream(0, "test split"), "dataset.test_fraction"
            )
        self.fingerprint = _fingerprint(source, lambda part: part.digest())
        # Under which the first release stored its runs, where that differs.
        self.former_fingerprint: str | None = None
        if isinstance(source.train, Streamed) and source.train.former_identity:
            self.former_fingerprint = _fingerprint(source, lambda part: part.former_identity)

        streamed = isinstance(source.train, Streamed)
        sample = _STREAMED_SAMPLE if streamed or source.vocabulary else len(source.train)
        with global_streams_restored(torch.device("cpu")):
            seed_global_streams(0, "statistics")
            rows = self._train_rows[:: max(1, len(source.train) // sample)]
            inputs, targets = next(source.train.read([rows]))
        self.vocabulary, self.encoding = source.vocabulary, source.encoding
        self.scaling = Scaling.fit(inputs, standardize and not (self.vocabulary or source.digest))
        if whiten_patches:
            some = self.scaling(inputs[:: math.ceil(inputs.numel() / SAMPLED_NUMBERS)])
            self.scaling = replace(self.scaling, whitening=fit_filter(some, whiten_patches))
        self.input_shape = tuple(self.scaling(inputs[:1]).shape[1:])
        self.stored_as = "floats" if inputs.is_floating_point() else "whole numbers"
        self.validation_follows_seed = source.val is None
        self.target_shape = source.target_shape or tuple(targets.shape[1:])
        self.per_position = source.per_position
        amounts = self.target_shape[-1:] if self.per_position else targets.shape[1:]
        self.outputs = len(self.classes) if self.classes else amounts[0]
        self.task = _task(targets, self.classes)
        self.targets_are_probabilities = bool(
            self.classes or 0 <= targets.min() <= targets.max() <= 1
        )
        self.held_bytes = held_bytes(source)

    @property
    def notes(self) -> list[str]:
        """What was found in the files, and what was left out."""
        if not self.classes or "characters" in (self.encoding or {}):
            return self._source.notes
        kind = "labels" if self.task == "multilabel" else "classes"
        each = " at each position" if self.task == "positions" else ""
        found = f"{len(self.classes)} {kind}{each}: {listing(self.classes, most=12)}"
        return [*self._source.notes, found]

    def no_effect(self, config: Mapping[str, Any]) -> set[str]:
        """The dotted keys that cannot matter for this data."""
        source = self._source
        idle = {
            "dataset.test_fraction": source.test and not source.digest,
            # 0 still turns the data's own validation set off.
            "val_fraction": source.val and not source.digest and config["val_fraction"],
            "dataset.standardize": source.vocabulary,
        }
        return {key for key, is_idle in idle.items() if is_idle}

    def row_digests(self, splits: Splits, name: str, most: float = math.inf) -> Tensor | None:
        """Of the stored inputs of one split, if they are at most `most` numbers.

        None also where the same sample could come in another form: streamed, or cut from a text.
        """
        split = getattr(splits, name)
        samples = getattr(self._source, name) or self._source.train
        if not isinstance(samples, InMemory) or "characters" in (self.encoding or {}):
            return None
        if len(split) * max(_LEAST_ROW, samples.inputs[0].numel()) > most:
            return None
        rows = samples.inputs[split.rows].contiguous().numpy()
        joined = b"".join(hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows)
        return torch.frombuffer(bytearray(joined), dtype=torch.int64).clone()

    def scaled_by(self, scaling: Scaling) -> "Data":
        other = copy.copy(self)
        other.scaling = scaling
        return other

    def split(self, val_fraction: float, seed: int, device: torch.device) -> Splits:
        train, given_val, test = placed(self._source, device)
        assert train is not None
        scaling = self.scaling.to(device)
        rows, val = self._train_rows, None
        if val_fraction and given_val:
            val = Split(given_val, torch.arange(len(given_val)), scaling)
        elif val_fraction:
            rows, val_rows = _hold_out(
                rows, val_fraction, stream(seed, "val split"), "val_fraction"
            )
            val = Split(train, val_rows, scaling)
        return Splits(
            Split(train, rows, scaling), val, Split(test or train, self._test_rows, scaling)
        )


def _fingerprint(source: Source, digest_of: Callable[[Any], bytes]) -> str:
    parts = (source.train, source.val, source.test)
    content = source.digest or b"".join(digest_of(part) if part else b"-" for part in parts)
    return hashlib.sha256(content).hexdigest()[:16]


def _task(targets: Tensor, classes: list[str] | None) -> str:
    if targets.is_floating_point():
        return "multilabel" if classes else "regression"
    return "classification" if targets.ndim == 1 else "positions"


def _hold_out(
    rows: Tensor, fraction: float, generator: torch.Generator, option: str
) -> tuple[Tensor, Tensor]:
    held = max(1, round(fraction * len(rows)))
    if held >= len(rows):
        raise SetupError(f"{option}={fraction} leaves none of {len(rows)} samples to train on.")
    shuffled = rows[torch.randperm(len(rows), generator=generator)]
    return shuffled[held:].sort().values, shuffled[:held].sort().values
