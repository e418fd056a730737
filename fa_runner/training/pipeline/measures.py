"""Scores from batches that pass through all stages, and angles from the first rank alone."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fa_runner.angles import Angles
from fa_runner.data.batches import Split
from fa_runner.data.source import Pair
from fa_runner.hooks.stage import Stage
from fa_runner.ranks import from_every_rank, from_first_rank
from fa_runner.schema import Settings
from fa_runner.training.measures import Measures
from fa_runner.training.pipeline.state import DividedState
from fa_runner.training.pipeline.steps import Relay
from fa_runner.training.setup.assembly import Assembly
from fa_runner.training.step import StepInput
from fa_runner.training.tasks import Sums


class PipelineMeasures(Measures):
    """Every rank has to make the same calls."""

    def __init__(
        self, settings: Settings, parts: Assembly, stage: Stage, relay: Relay, state: DividedState
    ) -> None:
        super().__init__(settings, parts)
        self._stage = stage
        self._relay = relay
        self._state = state

    def angles(self) -> Angles:
        measure = super().angles
        with self._state.made_whole():
            return from_first_rank(measure)

    def _angle_samples(self, settings: Settings) -> tuple[int, str | None]:
        count = super()._angle_samples
        return from_first_rank(lambda: count(settings))

    def _loss_on(self, inputs: Tensor, targets: Tensor) -> Tensor:
        loss = None
        for batch in self._at_last_stage(iter([(inputs, targets)]), 1):
            loss = super()._loss_on(*batch).cpu()
        return torch.as_tensor(from_every_rank(loss)[-1])

    def _sums_of(
        self, split: Split, positions: Sequence[Tensor], kept: list[Any]
    ) -> Iterator[Sums]:
        for inputs, targets in self._at_last_stage(split.batches(positions), len(positions)):
            yield self.sums(inputs, targets, kept)

    def _at_last_stage(self, pairs: Iterator[Pair], count: int) -> Iterator[Pair]:
        """There it gives each batch, for one prediction. The other stages make theirs at once."""
        batches = self._relay.received(count)
        if self._stage.is_first:
            batches = (StepInput(*pair, torch.arange(0), 0.0, 1.0) for pair in pairs)
        for batch in batches:
            with self._relay.passing(batch):
                if self._stage.is_last:
                    yield batch.inputs, batch.targets
                else:
                    with self.parts.autocast():
                        self.parts.rule.predict(batch.inputs)
        self._relay.link.flush()
