"""The energy that all forms of predictive coding share with equilibrium propagation.

A state s_l stands at each tap, and ε_l = s_l − f_l(s_(l−1)) is its error. With the loop's mean loss
C at the last block's logits, F = Σ_l ‖ε_l‖² / 2N + βC. Where a state has a multiplier m_l, that
is added to its error.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from fa_runner.layers.calls import as_type
from fa_runner.options import Positive
from fa_runner.rules.base import DRAWING, PROJECTING
from fa_runner.rules.pass_rule import Network, PassRule

Steps = Annotated[int, Field(ge=1, le=10**5)]
Rate = Positive | Literal["auto"]


class EnergyRule(PassRule):
    """These rules use the transposed weights by definition."""

    needs_blocks = True
    default_inner = "BP"
    ignores = DRAWING | PROJECTING
    needs_targets = False
    needs_float32 = True


class States:
    """The states of one batch. They start at the forward pass h, where every ε is zero.

    A state is kept as its distance from h, since far from the output that is too small to survive
    a sum with h. A block runs again only when its input has moved, and None stands for a zero.
    """

    def __init__(self, network: Network, x: Any) -> None:
        self._network = network
        self._blocks = network.blocks
        self.top = len(self._blocks) - 2  # the index of the last state
        self._at_rest: list[tuple[Any, Tensor]] = []  # each block's input and output
        for block in self._blocks:
            self._at_rest.append((x, h := block(x)))
            x = h.detach().requires_grad_()
        self.output = network.output(h)
        self.loss = network.loss(h)
        self._batch = network.batch(h)
        self.reset(1.0)

    def reset(self, nudge: float | Tensor) -> None:
        self.nudge = nudge  # β
        self._shifts: list[Tensor | None] = [None] * (self.top + 1)
        self._calls: list[tuple[Any, Tensor] | None] = [*self._at_rest]
        self._multipliers: dict[int, Tensor] = {}
        self._residuals: dict[int, Tensor] = {}  # s − f(s′), as far as they have been computed
        # By state: what its last slope sent down through the block above, and what arrived.
        self._sent: dict[int, tuple[Tensor, Tensor]] = {}
        self._sent_at_rest: dict[int, Tensor] = {}  # what arrived before it moved

    def descend(self, index: int, slope: Tensor, rate: float | Tensor = 1.0) -> None:
        self._shifts[index] = _plus(self._shifts[index], slope, -rate)
        self._calls[index + 1] = None
        self._residuals = {}

    def reached(self, step: int) -> range:
        """The states that have a slope in this step. The error moves down one tap in each."""
        return range(max(0, self.top - step), self.top + 1)

    def raise_multipliers(self, rate: float) -> None:
        """m ← m + rate · (s − f(s′))"""
        for index in range(self.top + 1):
            if (residual := self._residual(index)) is not None:
                self._multipliers[index] = _plus(self._multipliers.get(index), residual, rate)

    def set_errors(self, errors: Sequence[Tensor]) -> None:
        """Moves each state, from the lowest up, to where it has this ε."""
        for index, error in enumerate(errors):
            self._shifts[index] = error - self._fall(index) if index else error
            self._calls[index + 1] = None
        self._residuals = dict(enumerate(errors))

    def loss_slopes(self) -> list[Tensor]:
        """N · ∂C/∂ε for each state, with the other errors held. That is a whole backward pass."""
        slopes: list[Tensor] = []
        for index in range(self.top, -1, -1):
            slopes.insert(0, self._send_down(index, slopes[0] if slopes else None))
        return slopes

    @torch.no_grad()
    def joint_curvature(self, loss_slopes: Sequence[Tensor]) -> Tensor:
        """An estimate of N · ∂²F/∂ε² for all errors together, from the gain that these show."""
        error = self._blocks[-1].per_sample(self._sent[self.top][0], self._batch)
        gains = torch.stack([length_ratio(slope, error) for slope in loss_slopes])
        return 1 + gains.square().sum()

    def slope(self, index: int) -> Tensor:
        """N · ∂F/∂s = ε − ε′J, where ε′ and the Jacobian J are those of the block above.

        The state above has to have moved, unless this one is the last.
        """
        if index == self.top:
            return _plus(self._error(index), self._send_down(index, None), self.nudge)
        return _plus(self._error(index), self._send_down(index, self._error(index + 1)), -1.0)

    @torch.no_grad()
    def curvature(self, index: int) -> Tensor:
        """An estimate of N · ∂²F/∂s², from what the state's last `slope` has computed anyway.

        It is 1 + σ², with σ the gain that the block above has shown: on the error that it sent
        down, or on the state's move. For the last state, the change of the loss's slope counts.
        """
        (signal, sent) = self._sent[index]
        shift = self._shifts[index]
        if self._is_weighted(index):
            signal = self._blocks[index + 1].per_sample(signal, self._batch)
        squared_gain = length_ratio(sent, signal).square()
        if shift is None:
            self._sent_at_rest[index] = sent
            return 1 + squared_gain
        h, resting_output = self._at_rest[index + 1]
        rounding = 8 * torch.finfo(h.dtype).eps * h.norm()  # a smaller move shows no gain
        if index == self.top:
            on_move = length_ratio(sent - self._sent_at_rest[index], shift, rounding)
        else:
            change = self._blocks[index + 1].masked(self._call(index + 1)[1] - resting_output)
            on_move = length_ratio(change, shift, rounding).square()
        return 1 + torch.maximum(squared_gain, on_move)

    @torch.no_grad()
    def largest_move_at_rest(self) -> Tensor:
        """After one sweep: about how far a state will move from h in the end, as a share of h.

        A state moves by its own ε, and by those below it, which the blocks between magnify.
        """
        shares = [self.loss.new_zeros(())]
        squares = 0.0
        for shift, (_, h) in zip(self._shifts, self._at_rest, strict=False):
            assert shift is not None
            length = shift.norm()
            squares = squares + length.square()
            shares.append(squares / (length * h.norm()).clamp(min=1e-30))
        return torch.stack(shares).max()

    def errors_and_balances(self) -> list[tuple[Tensor, Tensor]]:
        """Each state's ε, and the one at which its last `slope` would have been zero."""
        return [
            (error, self._sent[index][1] * (-self.nudge if index == self.top else 1))
            for index, error in self._errors().items()
        ]

    def pulls(self, factor: float | Tensor = 1.0) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """A loss and signals that give `factor` times ∂F/∂θ, at the scale of the loop's loss."""
        signals = {
            self._call(index)[1]: self._blocks[index].weighted(error * -factor, self._batch)
            for index, error in self._errors().items()
        }
        return self._network.loss(self._call(self.top + 1)[1]) * (factor * self.nudge), signals

    @torch.no_grad()
    def energy(self) -> Tensor:
        total = self.nudge * self._network.loss(self._call(self.top + 1)[1])
        for index, error in self._errors().items():
            total = total + self._blocks[index].weighted(error.square(), self._batch).sum() / 2
        return total / self._batch.total_weight

    def _send_down(self, index: int, above: Tensor | None) -> Tensor:
        """above · J, for the block behind this state. The last state gets N · ∂C/∂s."""
        (inputs, output) = self._call(index + 1)
        block = self._blocks[index]
        batch = self._batch
        weighs = self._is_weighted(index)
        if index == self.top:
            signal = self._network.error(output).view(output.shape)
        else:
            assert above is not None
            signal = self._blocks[index + 1].weighted(above, batch) if weighs else above
        (sent,) = torch.autograd.grad(output, inputs, signal, retain_graph=True)
        sent = block.per_sample(sent, batch) if weighs else block.masked(sent)
        self._sent[index] = signal, sent
        return sent

    def _is_weighted(self, index: int) -> bool:
        """Where all samples have one weight in the loss, that weight cancels between two states."""
        return index == self.top or isinstance(self._batch.sample_weights, Tensor)

    def _call(self, index: int) -> tuple[Any, Tensor]:
        if (call := self._calls[index]) is None:
            shift = self._shifts[index - 1]
            h = self._at_rest[index][0].detach()
            state = as_type(h + shift, h.dtype).requires_grad_()
            with torch.enable_grad():
                call = self._calls[index] = state, self._blocks[index](state)
        return call

    def _errors(self) -> dict[int, Tensor]:
        errors = {index: self._error(index) for index in range(self.top + 1)}
        return {index: error for index, error in errors.items() if error is not None}

    def _error(self, index: int) -> Tensor | None:
        multiplier = self._multipliers.get(index)
        residual = self._residual(index)
        return residual if multiplier is None or residual is None else multiplier + residual

    def _residual(self, index: int) -> Tensor | None:
        shift = self._shifts[index]
        if shift is None or self._calls[index] is self._at_rest[index]:  # states move top first
            return shift
        if index not in self._residuals:
            self._residuals[index] = self._fall(index) + shift
        return self._residuals[index]

    def _fall(self, index: int) -> Tensor:
        """h − f(s′): how far a block's output has moved with its input."""
        fall = self._at_rest[index][1].detach() - self._call(index)[1].detach()
        return self._blocks[index].masked(fall)


def _plus(start: Tensor | None, direction: Tensor, factor: float | Tensor) -> Tensor:
    if start is None:
        return direction * factor
    if isinstance(factor, Tensor):
        return start.addcmul(direction, factor)
    return start.add(direction, alpha=factor)


def length_ratio(upper: Tensor, lower: Tensor, floor: float | Tensor = 0.0) -> Tensor:
    """Of two lengths. It is 0 where their squares underflow."""
    return upper.norm() / (lower.norm() + floor + torch.finfo(lower.dtype).tiny ** 0.5)
