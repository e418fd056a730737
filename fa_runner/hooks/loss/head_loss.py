"""The task's loss on a head's logits: the very loss that the loop has on the model's."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from fa_runner.hooks.loss.loop_loss import LoopLoss, nonzero
from fa_runner.planning.taps import Tap

_SET_HEAD_LOSS = "pass the loss to rule.backward, or give attach head_loss=, its function"
LossFunction = Callable[[Tensor, Tensor], Tensor]


class Rows(Protocol):
    """The rows of a tap: samples, or the real positions of sequences."""

    tap: Tap
    kept: Tensor | None

    def spread(self, values: Tensor) -> Tensor: ...


class HeadLoss:
    """Calling it gives a mean loss, which `scaled` brings to the size of the loop's.

    It is `head_loss` if there is one, or else the `loss_fn` of `rule.backward`, or else the
    standard loss that was read from the error.
    """

    def __init__(self, loss: LoopLoss, head_loss: LossFunction | None, rows: Rows) -> None:
        self._loss, self._head_loss, self._rows = loss, head_loss, rows
        self._as_in_loop: dict[Tensor, Tensor] = {}  # by the mean loss that was returned

    def __call__(self, logits: Tensor) -> Tensor:
        loss, readout = self._loss, self._loss.readout
        if self._head_loss:
            mean = self._applied(self._head_loss, logits)
            self._as_in_loop[mean] = mean * loss.factor_over(self._head_loss)
            return mean
        function = loss.given.loss_fn if readout.gives_output else None
        if function is None or not self._suits_function():
            return loss.of_rows(logits, self._rows.spread, _SET_HEAD_LOSS)
        own = self._applied(lambda z, y: function(readout.as_returned(z), y), logits)
        mean = own / nonzero(loss.scale(needed=False))
        self._as_in_loop[mean] = own
        return mean

    def scaled(self, objective: Tensor) -> Tensor:
        """The task's loss alone needs no reading, so a head can learn any loss that it is given."""
        as_in_loop = self._as_in_loop.get(objective)
        return objective * self._loss.scale() if as_in_loop is None else as_in_loop

    def _suits_function(self) -> bool:
        """Given more rows than the output has, a function may sum them, or lack their weights."""
        rows, loss = self._rows, self._loss
        as_output = not rows.tap.sequence or (rows.tap.aligned and rows.kept is None)
        if as_output or loss.is_declared:
            return True
        if loss.reading().kind is None:
            loss.weights()  # which raises, unless the loop has said that it is a mean
        return loss.reading().kind is None

    def _applied(self, function: LossFunction, logits: Tensor) -> Tensor:
        rows, shape, targets = self._rows, self._loss.like.shape, self._loss.given.targets
        assert targets is not None
        targets = targets.to(logits.device)
        if not rows.tap.aligned:
            return function(logits.view(-1, *shape[1:]), rows.spread(targets))
        if rows.kept is None:
            return function(logits.view(shape), targets)
        return function(logits[None], rows.spread(targets)[None])
