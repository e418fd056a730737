"""A stage's step under a rule that waits for nothing: take a batch, train, and pass it up."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fa_runner.hooks.stage import Stage
from fa_runner.schema import Settings
from fa_runner.training.pipeline.link import Link
from fa_runner.training.setup.assembly import Assembly
from fa_runner.training.step import Step, StepInput
from fa_runner.training.tasks import Sums


class Relay:
    """Batches on their way up. Only the first stage reads them from the data."""

    def __init__(self, stage: Stage, device: torch.device) -> None:
        self.link = Link(device)
        self._stage = stage
        self._from_below: deque[Tensor] = deque()

    def received(self, count: int) -> Iterator[StepInput]:
        for _ in range(count):
            (indices, lr, shape), (inputs, targets, *activations) = self.link.receive()
            self._from_below = deque(activations)
            if list(inputs.shape) != shape:
                inputs = inputs.new_full(shape, torch.nan)
            yield StepInput(inputs, targets, torch.tensor(indices, dtype=torch.int64), lr, 1.0)

    @contextmanager
    def passing(self, batch: StepInput) -> Iterator[None]:
        """For the calls of the model on this batch. Afterwards it goes on to the next stage."""
        inputs = batch.inputs
        # Tokens are small, and masks are made from them.
        is_needed = self._stage.needs_inputs or not inputs.is_floating_point()
        inputs = inputs.clone() if is_needed else inputs.new_empty(0)
        with self._stage.exchanging(lambda _: self._from_below.popleft()) as activations:
            yield
        if not self._stage.is_last:
            facts = [batch.indices.tolist(), batch.lr, batch.inputs.shape]
            self.link.send(facts, [inputs, batch.targets, *activations])


class StageStep(Step):
    def __init__(self, settings: Settings, parts: Assembly, relay: Relay) -> None:
        super().__init__(settings, parts)
        self._relay = relay

    def gradients(self, batch: StepInput, optimizer: torch.optim.Optimizer | None = None) -> Sums:
        try:
            with self._relay.passing(batch):
                return super().gradients(batch, optimizer)
        except FloatingPointError as error:  # which would end the run on this rank alone
            raise RuntimeError(str(error)) from error
