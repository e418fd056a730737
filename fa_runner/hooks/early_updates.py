"""`update_in_forward`: the loss that it counts on before there is one, and checking that later."""

import torch
from torch import Tensor, nn

from fa_runner.hooks.loss.loop_loss import LoopLoss, at_error
from fa_runner.hooks.loss.reader import Backward
from fa_runner.hooks.path import Board
from fa_runner.torch_compat import version

_OTHER_LOSS = (
    "The loss is not the one that update_in_forward assumed, so the hidden layers' gradients are "
    "wrong. Pass the loss to rule.backward. In a plain loop, set rule.loss_scale to the factor on "
    "your mean loss before each forward pass, and give a rule with heads head_loss=..."
)


class EarlyUpdates:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._loss: LoopLoss | None = None

    def begin_pass(self) -> None:
        self._loss = None

    def assumed_loss(self, activity: Tensor) -> LoopLoss:
        """`loss_fn` is asked about made-up logits. Without one, the loss is taken for a mean."""
        if self._loss is None:
            given, readout = self._board.state.taken, self._board.losses.reader.readout
            assert given.targets is not None
            like = activity.new_zeros(()).expand(readout.shape_for(given.targets))
            asks = given.loss_fn is not None and readout.gives_output
            see = (lambda: self._asked(like)) if asks else None
            self._loss = LoopLoss(self._board.losses, given, like, see)
        return self._loss

    @torch.compiler.disable
    def checked(self, logits: Tensor) -> Tensor:
        """The same logits. Their backward pass raises if the early gradients do not stand."""
        assumed, self._loss = self._loss, None
        if assumed is None or not logits.requires_grad:
            return logits
        parameters = self._board.model.parameters()
        filled = next(((p, version(p.grad)) for p in parameters if p.grad is not None), None)

        def check(loss: LoopLoss) -> None:
            if filled:
                _require_unchanged(*filled)
            self._board.state.checks.require(assumed.holds_for(loss), _OTHER_LOSS)

        return at_error(logits, self._board.losses, assumed.given, check)

    @torch.enable_grad()
    def _asked(self, like: Tensor) -> Backward:
        given, readout = self._board.state.taken, self._board.losses.reader.readout
        assert given.loss_fn is not None and given.targets is not None
        dtype = torch.promote_types(like.dtype, torch.float32)
        steps = torch.arange(like.numel(), dtype=dtype, device=like.device).view(like.shape)
        logits = steps.requires_grad_().cos()
        loss = given.loss_fn(readout.as_returned(logits), given.targets)
        (error,) = torch.autograd.grad(loss, logits)
        return Backward(logits.detach(), error, logits.grad_fn, loss)


def _require_unchanged(parameter: nn.Parameter, seen: int) -> None:
    if parameter.grad is None or version(parameter.grad) != seen:
        raise RuntimeError(
            "The gradients from the forward pass were erased. With update_in_forward, "
            "call zero_grad() before model(x), not after it."
        )
