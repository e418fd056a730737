"""What a step costs on one rank of a pipeline."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fa_runner.cost import PassCost
from fa_runner.hooks.stage import Stage
from fa_runner.ranks import rank, world_size
from fa_runner.training.pipeline.link import MOST_UNDER_WAY
from fa_runner.training.setup.memory import bytes_of
from fa_runner.training.setup.step_cost import StepCost


def counted_without_gradients(cost: StepCost) -> PassCost:
    """The whole model's pass. Each gradient shrinks to its sum at once, so they never pile up."""

    def shrunk(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.is_sparse:
            return None
        return gradient.sum().expand_as(gradient)

    with ExitStack() as hooks:
        for weight in (*cost.rule.model.parameters(), *cost.rule.parameters()):
            if weight.requires_grad:
                hooks.enter_context(weight.register_hook(shrunk))
        return cost.counted


@dataclass
class StageCost(StepCost):
    """The bytes are those of this rank. The rest is as for the `whole` model."""

    stage: Stage = field(kw_only=True)
    whole: PassCost = field(kw_only=True)

    @classmethod
    def of(cls, cost: StepCost, whole: PassCost, stage: Stage) -> "StageCost":
        fields = {it.name: getattr(cost, it.name) for it in dataclasses.fields(cost)}
        return cls(**fields, stage=stage, whole=whole)

    def as_result(self) -> dict[str, Any]:
        return super().as_result() | {
            "flops": self.whole.flops,
            "activation_bytes": self.activation_bytes // self.batch_size,
            "waits_for": self.whole.waits_for,
        }

    @property
    def gradient_bytes(self) -> int:
        trained = (it for it in self.rule.model.parameters() if it.requires_grad)
        return bytes_of(it for it in trained if it not in self.stage.untrained)

    @property
    def activation_bytes(self) -> int:
        """With the messages that wait on either side."""
        incoming, outgoing = (self.batch_size * size for size in self._message_bytes)
        if self._is_backprop:
            return self._samples_at_once * self.counted.activation_bytes + incoming + outgoing
        return super().activation_bytes + incoming + MOST_UNDER_WAY * outgoing

    @property
    def _peak_bytes(self) -> int:
        if self._is_backprop:  # the gradients of earlier micro-batches are there throughout
            return bytes_of(self.counted.reached) + self.activation_bytes
        return super()._peak_bytes + self.activation_bytes - super().activation_bytes

    @property
    def _is_backprop(self) -> bool:
        return self.rule.traits.is_backprop

    @property
    def _samples_at_once(self) -> int:
        count = self.settings.micro_batches if self._is_backprop else None
        return max(min(2, self.batch_size), -(-self.batch_size // (count or 1)))

    @functools.cached_property
    def _message_bytes(self) -> tuple[int, int]:
        """For one sample: what the stage receives, and what it sends."""
        received: list[Tensor] = []
        with self.stage.exchanging(functools.partial(_imagined, received)) as sent:
            self._rehearse(super()._pass_on(2))
        return bytes_of(received) // 2, bytes_of(sent) // 2

    def _pass_on(self, samples: int) -> Callable[[], object]:
        plain = super()._pass_on(samples)

        def train() -> None:
            with self.stage.exchanging(functools.partial(_imagined, [])):
                plain()

        self._rehearse(train)  # the first pass with a shape still computes the lower stages
        return functools.partial(self._micro_batches, samples) if self._is_backprop else train

    def _rehearse(self, train: Callable[[], object]) -> None:
        trained: list[Tensor] = [it for it in self.rule.model.parameters() if it.requires_grad]
        with self.rule.passes.probing(trained):
            train()

    def _micro_batches(self, samples: int) -> None:
        """Under 1F1B a rank has one under way for itself, and one for each rank above it."""
        x, y = self._batch(self._longest(samples))
        stage = self.stage

        def receive(like: Tensor) -> Tensor:
            return torch.zeros_like(like).requires_grad_().clone()

        def forward(inputs: Tensor) -> Tensor:
            output = stage(inputs)
            end = self.task.loss(output, y) if stage.is_last else sent[-1].sum()
            return end if end.requires_grad else end.requires_grad_()

        with self._autocast(), stage.exchanging(receive) as sent:
            for _ in range(world_size() - rank() - 1):
                forward(x)
            self.rule.backward(lambda end, _: end, x, y, through=forward)


def _imagined(received: list[Tensor], like: Tensor) -> Tensor:
    received.append(torch.zeros_like(like))
    return received[-1]
