"""A stage's step under a rule that waits for nothing: take a batch, train, and pass it up."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fa_runner.errors import SetupError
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
    def passing(self, batch: StepInput) -> Iterator[list[Tensor]]:
        """For the calls of the model on this batch. Afterwards it goes on to the next stage."""
        inputs = batch.inputs
        # Tokens are small, and have no NaN.
        is_needed = self._stage.needs_inputs or not inputs.is_floating_point()
        inputs = inputs.clone() if is_needed else inputs.new_empty(0)
        with self._stage.exchanging(lambda _: self._from_below.popleft()) as activations:
            yield activations
        if not self._stage.is_last:
            facts = [batch.indices.tolist(), batch.lr, batch.inputs.shape]
            self.link.send(facts, [inputs, batch.targets, *activations])


class StageStep(Step):
    def __init__(self, settings: Settings, parts: Assembly, relay: Relay) -> None:
        super().__init__(settings, parts)
        self._relay = relay
        assert parts.stage is not None
        self._may_miss_error = parts.rule.traits.has_users_rule and not parts.stage.is_last

    def gradients(self, batch: StepInput, optimizer: torch.optim.Optimizer | None = None) -> Sums:
        try:
            with self._relay.passing(batch) as sent:
                sums = super().gradients(batch, optimizer)
                if self._may_miss_error:
                    self._require_known_gradients(sent)
                return sums
        except FloatingPointError as error:  # which would end the run on this rank alone
            raise RuntimeError(str(error)) from error

    def _require_known_gradients(self, activations: list[Tensor]) -> None:
        """A user's rule may begin to read the error in any step, and here that is NaN."""
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        is_unknown = gradients and gradients[-1].isnan().any()
        if is_unknown and all(activation.isfinite().all() for activation in activations):
            raise SetupError(
                f"In step {self.parts.rule.state.steps.taken}, {self.parts.rule.name} has made NaN "
                "of finite activations. If it reads the error or a later part by now, it cannot "
                "run in a pipeline."
            )
