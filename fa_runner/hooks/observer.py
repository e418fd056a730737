"""What code that measures a rule's passes, such as K-FAC and the angles, may know of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fa_runner.hooks import padding
from fa_runner.hooks.context import Context
from fa_runner.hooks.loss.loop_loss import LoopLoss, at_error
from fa_runner.hooks.state import NOTHING, Given, Phase, Probe
from fa_runner.layers.base import Layer


class PassObserver:
    def __init__(self, context: Context) -> None:
        self._context, self._state, self._example = context, context.state, context.plan.samples

    @property
    def is_training(self) -> bool:
        """Whether the layers that run now are part of a pass that trains."""
        state = self._state
        is_whole = state.active and state.phase is not Phase.BLOCK
        return is_whole and state.latest.is_training and not state.probing

    @property
    def is_measuring(self) -> bool:
        return self._state.probing

    @property
    def is_looking(self) -> bool:
        """Whether a rule is making a pass that no gradient will go through."""
        return self._state.phase is Phase.OBSERVING

    def given_with(self, targets: Tensor) -> Given:
        """The indices and the mask that the loop has passed along with these targets."""
        known = self._state.offered, self._state.latest.given
        return next((given for given in known if given.targets is targets), NOTHING)

    def on_error(self, logits: Tensor, listener: Callable[[LoopLoss], None]) -> Tensor:
        """The same logits. When their error arrives, `listener` gets the loss."""
        return at_error(logits, self._context.losses, self._state.latest.given, listener)

    @contextmanager
    def own_backward(self, loss: LoopLoss) -> Iterator[None]:
        """For backward passes of other errors than the loop's. The rule learns nothing in them."""
        with self._state.having(probe=Probe([])), self._context.losses.fixed(loss):
            yield

    def at_samples(self, layer: Layer, shape: torch.Size, values: Tensor) -> Tensor | None:
        return padding.at_samples(layer, shape, values, self._example)

    def at_positions(
        self, layer: Layer, shape: torch.Size, values: Tensor, call: int
    ) -> Tensor | None:
        return padding.at_positions(layer, shape, values, self._example, call)
