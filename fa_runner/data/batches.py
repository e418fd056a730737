"""A run's splits on their device, and the batches that they give."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fa_runner.data import transforms
from fa_runner.data.source import (
    IGNORED,
    InMemory,
    Pair,
    Samples,
)

_PREPARED_NUMBERS = 2**19


@dataclass(frozen=True)
class Split:
    samples: Samples
    rows: Tensor
    scaling: transforms.Scaling | None
    target_scaling: transforms.Scaling | None = None
    amounts: tuple[int, ...] | None = None  # the shape to give targets that are stored as rows
    trims: bool = False  # each batch of tokens is padded only to its own longest text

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
            pairs = zip(inputs.split(sizes), targets.split(sizes), strict=True)
            yield from itertools.starmap(trimmed, pairs) if self.trims else pairs

    def by_length(self) -> Tensor:
        """Its positions, from the shortest text to the longest where that saves padding."""
        if not (self.trims and isinstance(self.samples, InMemory)):
            return torch.arange(len(self))
        return self.lengths().argsort(stable=True)

    def lengths(self) -> Tensor:
        """Of padded texts that are in memory."""
        assert isinstance(self.samples, InMemory)
        return (self.samples.inputs != IGNORED).flatten(1).sum(1).cpu()[self.rows.cpu()]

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

    def changed(self, **changes: Any) -> "Splits":
        val = replace(self.val, **changes) if self.val else None
        return Splits(replace(self.train, **changes), val, replace(self.test, **changes))


def trimmed(tokens: Tensor, targets: Tensor) -> Pair:
    """Without the positions that are padding in every row, on whichever side they lie."""
    real = (tokens != IGNORED).any(0).nonzero()
    kept = slice(int(real[0]), int(real[-1]) + 1)
    if targets.shape == tokens.shape and not targets.is_floating_point():
        targets = targets[:, kept].contiguous()
    return tokens[:, kept].contiguous(), targets
