"""A run's splits on their device, and the batches that they give."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fa_runner.data import transforms
from fa_runner.data.source import (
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
