"""Counting the real training steps, for `batch.step` and `network.step`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fa_runner.hooks.state import PassState
from fa_runner.hooks.weight_hooks import WeightHooks


class StepCounter(WeightHooks):
    """A call of the model opens a step, and the first gradient that a weight keeps counts it."""

    def __init__(self, state: PassState) -> None:
        super().__init__()
        self.taken = 0
        self.reads = 0  # how often a rule has asked
        self._state = state
        self._is_open = False

    def install(self, weights: Iterable[Tensor]) -> list[Any]:
        """Needed only to count the steps of a plain loop."""
        return self._install_on(weights)

    def _hook(self, weight: Tensor) -> Any:
        return weight.register_post_accumulate_grad_hook(self._at_weight)

    def open(self) -> None:
        # A compiled graph repeats this, so it must not read the count.
        if not (self._state.probing or self._state.paused):
            self._is_open = True

    def close(self) -> None:
        if self._is_open and not (self._state.probing or self._state.paused):
            self._is_open = False
            self.taken += 1

    def so_far(self) -> int:
        self.reads += 1
        return self.taken

    @torch.compiler.disable
    def before_this_pass(self) -> int:
        """The same throughout a backward pass, in the middle of which its step is counted."""
        is_counted = not (self._is_open or self._state.probing)
        return max(0, self.so_far() - int(is_counted))

    def state_dict(self) -> dict[str, Tensor]:
        return {"taken": torch.tensor(self.taken)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.taken = int(state["taken"])

    def _at_weight(self, weight: Tensor) -> None:
        self.close()
