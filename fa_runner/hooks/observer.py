"""Watching a rule's passes, and making passes that only measure: `rule.passes`."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from fa_runner.hooks import padding
from fa_runner.hooks.context import Context
from fa_runner.hooks.loss.loop_loss import LoopLoss, at_error
from fa_runner.hooks.rule_state import RuleState
from fa_runner.hooks.state import NOTHING, BatchInfo, Phase, Probe
from fa_runner.layers import calls
from fa_runner.layers.base import Layer


class PassObserver:
    """For code such as K-FAC and the angles."""

    def __init__(self, context: Context, kept: RuleState) -> None:
        self._context = context
        self._state = context.state
        self._example = context.plan.samples
        self._kept = kept

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Passes inside meet no hook of the rule's, and leave buffers and random streams alone."""
        with self._state.having(phase=Phase.OBSERVING), calls.untouched(self._context.model):
            yield

    @contextmanager
    def probing(
        self, inputs: list[Tensor], use_up: Callable[[Tensor, Tensor], None] | None = None
    ) -> Iterator[dict[Tensor, Tensor]]:
        """Inside, `backward` puts the gradients of `inputs` into this dict, and changes nothing.

        Or `use_up` gets each weight with its gradient, as the optimizer does in a step in place.
        """
        state = self._state
        probe = Probe(inputs, use_up=use_up)
        changed = {"probe": probe, "latest": replace(state.latest, called=Counter())}
        # Restoring the random streams gives every probe the same dropout masks.
        with (
            self._kept.preserved(),
            state.having(**vars(state) | changed),
            torch.enable_grad(),
            calls.untouched(self._context.model),
        ):
            yield probe.gradients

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

    @property
    def is_cutting(self) -> bool:
        """Whether the pass that runs now is our way to get blocks, and no part of the rule."""
        return self._state.is_cutting

    def given_with(self, targets: Tensor) -> BatchInfo:
        """The indices and the mask that the loop has passed along with these targets."""
        known = self._state.next_targets, self._state.latest.given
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
