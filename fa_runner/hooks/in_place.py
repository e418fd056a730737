"""Stepping each weight as soon as its gradient is known, so that the gradients never pile up.

An optimizer passes over a weight that has no `.grad`. So one call steps just the weights that are
ready, by the optimizer's own formula.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fa_runner.ranks import average_gradients

# Smaller gradients wait for each other, since each call of the optimizer has a fixed cost.
MOST_WAITING_BYTES = 2**22


class InPlaceStep:
    """One step of an optimizer, in as many calls as it takes."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._waiting: list[Tensor] = []
        self._waiting_bytes = 0
        self._given: set[Tensor] = set()
        if any(weight.grad is not None for weight in self._weights()):
            raise RuntimeError(
                "With an optimizer, rule.backward takes the step itself, so gradients cannot be "
                "accumulated. Call optimizer.zero_grad() before it."
            )

    def note_gradient(self, weight: Tensor) -> None:
        """Its `.grad` is complete."""
        if weight in self._given:
            raise RuntimeError(
                "A rule with steps_in_place has to give each weight its whole gradient in one "
                "call of network.add_gradient."
            )
        self._given.add(weight)
        self._waiting.append(weight)
        self._waiting_bytes += weight.nbytes
        if self._waiting_bytes >= MOST_WAITING_BYTES:
            average_gradients(self._waiting)
            self.step_the_rest()

    def require_unstepped(self) -> None:
        if self._given:
            raise RuntimeError(
                "A rule with steps_in_place has to make all its passes before it calls "
                "network.add_gradient, which may change the weight at once."
            )

    def step_the_rest(self) -> None:
        self._optimizer.step()
        for weight in (*self._weights(), *self._waiting):
            weight.grad = None
        self._waiting.clear()
        self._waiting_bytes = 0

    def _weights(self) -> Iterator[Tensor]:
        return (weight for group in self._optimizer.param_groups for weight in group["params"])
