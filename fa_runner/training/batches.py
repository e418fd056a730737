"""The host's part of a step: which samples it gets, how they are augmented, and at what rate."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fa_runner.config.settings import Settings
from fa_runner.data.splits import Split
from fa_runner.ranks import rank, world_size
from fa_runner.streams import seed_global_streams, stream
from fa_runner.torch_compat import BatchNorm
from fa_runner.training.assembly import Assembly


class StepInput(NamedTuple):
    inputs: Tensor
    targets: Tensor
    indices: Tensor
    lr: float
    share: float  # the weight of this rank's mean loss, which is not 1 if the ranks' parts differ


class Batches:
    def __init__(self, settings: Settings, parts: Assembly, train: Split) -> None:
        self._settings, self._parts, self._train = settings, parts, train
        self.sizes = _sizes(len(train), settings.batch_size, smallest_batch(parts.model))
        self.total = settings.epochs * len(self.sizes)

    def of_epoch(self, epoch: int) -> Iterator[StepInput]:
        """Also seeds the global streams, from which dropout draws."""
        seed, parts, train = self._settings.seed, self._parts, self._train
        seed_global_streams(seed, "epoch", epoch, rank())
        mine = self._mine(torch.randperm(len(train), generator=stream(seed, "order", epoch)))
        draws: list[Tensor] = []
        if augmentation := parts.augmentation:
            drawn = augmentation.draw(len(train), stream(seed, "augmentation", epoch))
            draws = self._mine(drawn.to(parts.device))
        batches = zip(train.batches(mine, augmentation, draws), mine, self.sizes, strict=True)
        ranks, rate = world_size(), self._settings.lr
        for step, ((inputs, targets), indices, size) in enumerate(batches, epoch * len(self.sizes)):
            lr = rate * parts.schedule(step / self.total)
            yield StepInput(inputs, targets, indices, lr, indices.shape[0] * ranks / size)

    def examples(self) -> list[StepInput]:
        """They are not augmented, but lie in memory as real ones do."""
        ranks = world_size()
        rows = [torch.arange(size)[rank() :: ranks] for size in dict.fromkeys(self.sizes)]
        return [StepInput(*next(self._train.batches([own])), own, 0.0, 1.0) for own in rows]

    def _mine(self, rows: Tensor) -> list[Tensor]:
        batches = rows.split(self.sizes)
        return [b[rank() :: world_size()] for b in batches] if world_size() > 1 else list(batches)


def smallest_batch(model: nn.Module) -> int:
    """Every rank needs a sample, and two for batch statistics."""
    return world_size() * (2 if any(isinstance(m, BatchNorm) for m in model.modules()) else 1)


def _sizes(samples: int, batch_size: int, least: int) -> list[int]:
    """A last batch that is too short joins the one before it."""
    sizes = [batch_size] * (samples // batch_size)
    rest = samples % batch_size
    if sizes and rest < least:
        sizes[-1] += rest
        return sizes
    return [*sizes, rest]
