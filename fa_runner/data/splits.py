"""A data set made ready for a run: split, scaled and on the device."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fa_runner.data.samples import InMemory, Pair, Samples, Source
from fa_runner.data.transforms import Augmentation, Scaling
from fa_runner.errors import SetupError
from fa_runner.streams import global_streams_restored, seed_global_streams, stream

_PREPARED_NUMBERS = 2**19
_STREAMED_SAMPLE = 1000  # how many streamed samples the mean and deviation are taken from


@dataclass(frozen=True)
class Split:
    samples: Samples
    rows: Tensor
    scaling: Scaling | None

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
            sizes = [len(batch) for batch in positions[at : at + together]]
            yield from zip(inputs.split(sizes), targets.split(sizes), strict=True)

    def head(self, count: int) -> Pair:
        return next(self.batches([torch.arange(min(count, len(self)))]))


@dataclass(frozen=True)
class Splits:
    train: Split
    val: Split | None
    test: Split


class Data:
    """What does not depend on a run's seed, and so can serve a whole sweep."""

    def __init__(self, source: Source, *, standardize: bool, test_fraction: float) -> None:
        self._source = source
        self.origin, self.classes = source.origin, source.classes
        self._train_rows = torch.arange(len(source.train))
        self._test_rows = torch.arange(len(source.test) if source.test else 0)
        if source.test is None:
            # The same for every seed, as a published test set is.
            self._train_rows, self._test_rows = _hold_out(
                self._train_rows, test_fraction, stream(0, "test split"), "dataset.test_fraction"
            )
        digest = hashlib.sha256()
        for part in (source.train, source.val, source.test):
            digest.update(part.digest() if part else b"-")
        self.fingerprint = digest.hexdigest()[:16]

        stride = 1 if isinstance(source.train, InMemory) else len(source.train) // _STREAMED_SAMPLE
        with global_streams_restored(torch.device("cpu")):
            seed_global_streams(0, "statistics")
            inputs, targets = next(source.train.read([self._train_rows[:: max(1, stride)]]))
        self.scaling = Scaling.fit(inputs, standardize)
        self.input_shape = tuple(self.scaling(inputs[:1]).shape[1:])
        self.outputs = len(self.classes) if self.classes else targets.shape[1]
        self.targets_are_probabilities = bool(
            self.classes or 0 <= targets.min() <= targets.max() <= 1
        )
        self._placed: dict[torch.device, list[Samples | None]] = {}

    def split(self, val_fraction: float, seed: int, device: torch.device) -> Splits:
        source = self._source
        if device not in self._placed:
            parts = (source.train, source.val, source.test)
            self._placed = {device: [part.to(device) if part else None for part in parts]}
        train, given_val, test = self._placed[device]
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


def _hold_out(
    rows: Tensor, fraction: float, generator: torch.Generator, option: str
) -> tuple[Tensor, Tensor]:
    held = max(1, round(fraction * len(rows)))
    if held >= len(rows):
        raise SetupError(f"{option}={fraction} leaves none of {len(rows)} samples to train on.")
    shuffled = rows[torch.randperm(len(rows), generator=generator)]
    return shuffled[held:].sort().values, shuffled[:held].sort().values
