"""The energy that predictive coding and equilibrium propagation share.

A state s_l stands at each tap, and ε_l = s_l − f_l(s_(l−1)) is its error. With the loop's mean loss
C at the last block's logits, F = Σ_l ‖ε_l‖² / 2N + βC.
"""

from typing import Any

import torch
from torch import Tensor

from fa_runner.rules.base import DRAWING, PROJECTING
from fa_runner.rules.pass_rule import Network, PassRule


class EnergyRule(PassRule):
    """These rules use the transposed weights by definition."""

    needs_blocks, default_inner = True, "BP"
    ignores = DRAWING | PROJECTING
    needs_targets, needs_float32 = False, True


class States:
    """The states of one batch. They start at the forward pass h, where every ε is zero.

    A state is kept as its distance from h, since far from the output that is too small to survive
    a sum with h. A block runs again only when its input has moved, and None stands for a zero.
    """

    def __init__(self, network: Network, x: Any) -> None:
        self._network, self._blocks = network, network.blocks
        self.top = len(self._blocks) - 2  # the index of the last state
        self._at_rest: list[tuple[Any, Tensor]] = []  # each block's input and output
        for block in self._blocks:
            self._at_rest.append((x, h := block(x)))
            x = h.detach().requires_grad_()
        self.output, self.loss = network.output(h), network.loss(h)
        self._weight = network.batch(h).mean_weight  # 1/N, times any factor on the loop's loss
        self._scale = self._weight * network.batch(h).size
        self.reset(1.0)

    def reset(self, nudge: float) -> None:
        self.nudge = nudge  # β
        self._shifts: list[Tensor | None] = [None] * (self.top + 1)
        self._calls: list[tuple[Any, Tensor] | None] = [*self._at_rest]

    def move(self, index: int, step: Tensor) -> None:
        shift = self._shifts[index]
        self._shifts[index], self._calls[index + 1] = step if shift is None else shift + step, None

    def slope(self, index: int) -> Tensor:
        """N · ∂F/∂s = ε − ε′J, where ε′ and the Jacobian J are those of the block above.

        The state above has to have moved, unless this one is the last.
        """
        inputs, output = self._call(index + 1)
        above: Any
        if index == self.top:
            above = self._network.error(output).view(output.shape)
            factor = self.nudge / self._weight
        else:
            above, factor = self._error(index + 1), -1
        (sent,) = torch.autograd.grad(output, inputs, above, retain_graph=True)
        sent, error = self._blocks[index].masked(sent), self._error(index)
        if error is None:
            return sent * factor
        return (
            error + sent * factor if isinstance(factor, Tensor) else error.add(sent, alpha=factor)
        )

    def pulls(self, factor: float = 1.0) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """A loss and signals that give `factor` times ∂F/∂θ, at the scale of the loop's loss."""
        signals = {
            self._call(index)[1]: error * (-factor * self._weight)
            for index, error in self._errors().items()
        }
        return self._network.loss(self._call(self.top + 1)[1]) * (factor * self.nudge), signals

    @torch.no_grad()
    def energy(self) -> Tensor:
        squares = sum(error.square().sum() for error in self._errors().values())
        loss = self._network.loss(self._call(self.top + 1)[1])
        return (squares * self._weight / 2 + self.nudge * loss) / self._scale

    def _call(self, index: int) -> tuple[Any, Tensor]:
        if (call := self._calls[index]) is None:
            shift = self._shifts[index - 1]
            state = (self._at_rest[index][0].detach() + shift).requires_grad_()
            with torch.enable_grad():
                call = self._calls[index] = state, self._blocks[index](state)
        return call

    def _errors(self) -> dict[int, Tensor]:
        errors = {index: self._error(index) for index in range(self.top + 1)}
        return {index: error for index, error in errors.items() if error is not None}

    def _error(self, index: int) -> Tensor | None:
        shift = self._shifts[index]
        if self._calls[index] is self._at_rest[index]:
            return shift
        fall = self._at_rest[index][1].detach() - self._call(index)[1].detach()
        return self._blocks[index].masked(fall if shift is None else shift + fall)
