"""Rules whose states lower an energy. They take their rates and nudges as `auto` does."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.by_hand.chain import Chain, Pass


class _States:
    """Each is kept as its shift from the forward pass, and None stands for a zero."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.blocks = [*chain.blocks, chain.output]
        self.top = len(chain.blocks) - 1
        self.rest = []  # each block's input and output
        x = chain.x
        for block in self.blocks:
            self.rest.append((x, h := block(x)))
            x = h.detach().requires_grad_()
        self.h = [h.detach() for _, h in self.rest]
        self.reset()

    def reset(self) -> None:
        self.shifts: list[Any] = [None] * (self.top + 1)
        self.calls: list[Any] = list(self.rest)

    def move(self, index: int, step: Tensor) -> None:
        self.shifts[index] = _plus(step, self.shifts[index])
        self.calls[index + 1] = None

    def call(self, index: int) -> tuple[Tensor, Tensor]:
        """A block runs again only if its input has moved."""
        if self.calls[index] is None:
            state = (self.h[index - 1] + self.shifts[index - 1]).requires_grad_()
            self.calls[index] = state, self.blocks[index](state)
        return self.calls[index]

    def fall(self, index: int) -> Tensor:
        """How far a block's output lies below that at rest."""
        return self.h[index] - self.call(index)[1].detach()

    def residual(self, index: int) -> Any:
        if self.calls[index] is self.rest[index]:
            return self.shifts[index]
        return self.fall(index) + self.shifts[index]

    def output_error(self) -> Tensor:
        return self.chain.error(self.call(self.top + 1)[1])

    def send_down(self, index: int, signal: Tensor) -> Tensor:
        state, output = self.call(index + 1)
        return torch.autograd.grad(output, state, signal, retain_graph=True)[0]

    def pulls(self, errors: list[Tensor], factor: Any) -> dict[Tensor, Tensor]:
        """By block output: the signal that gives `factor` times ∂F/∂θ."""
        scale = -factor / self.chain.y.numel()
        return {self.call(index)[1]: error * scale for index, error in enumerate(errors)}

    def loss(self) -> Tensor:
        return self.chain.loss(self.call(self.top + 1)[1])


def pc(rule: str, chain: Chain) -> Pass:
    taps = len(chain.blocks)

    def train() -> None:
        states = _States(chain)
        rates: list[Any] = [0.1 if rule == "PC" else 0.25] * taps
        multipliers: list[Any] = [None] * taps
        errors: list[Any] = [None] * taps
        first_sent = None
        steps = max(8, 2 * taps)
        for step in range(steps):
            reached = range(max(0, taps - 1 - step), taps)
            signals = [*errors[1:], -states.output_error()]
            moves = {}
            for index in reached:
                sent = states.send_down(index, signals[index])
                first_sent = sent if first_sent is None else first_sent
                gain = _squared_gain(states, index, signals[index], sent, first_sent)
                rates[index] = (0.5 / (1 + gain)).clamp(max=rates[index])
                moves[index] = _minus(sent, errors[index]) * rates[index]
            for index, move in moves.items():
                states.move(index, move)
            for index in reached:
                residual = states.residual(index)
                if rule == "PCALM" and step < steps - 1:
                    multipliers[index] = _plus(residual, multipliers[index])
                errors[index] = _plus(residual, multipliers[index])
        _backward(chain, states.loss(), states.pulls(errors, 1))

    return Pass(train)


def _squared_gain(
    states: _States, index: int, signal: Tensor, sent: Tensor, first_sent: Tensor
) -> Tensor:
    """What the block above a state has shown, on the error or on the state's move."""
    on_error = _ratio(sent, signal).square()
    if (shift := states.shifts[index]) is None:
        return on_error
    rounding = 8 * torch.finfo(shift.dtype).eps * states.h[index].norm()
    if index == states.top:
        return on_error.maximum(_ratio(sent - first_sent, shift, rounding))
    return on_error.maximum(_ratio(states.fall(index + 1), shift, rounding).square())


def ep(rule: str, chain: Chain) -> Pass:
    taps = len(chain.blocks)

    def sweep(states: _States, nudge: Any) -> None:
        signal = states.output_error() * -nudge
        for index in reversed(range(taps)):
            states.move(index, _minus(states.send_down(index, signal), states.residual(index)))
            signal = states.residual(index)

    def train() -> None:
        states = _States(chain)
        sweep(states, 1.0)
        shifts = torch.stack([shift.norm() for shift in states.shifts])
        lengths = torch.stack([h.norm() for h in states.h[:-1]])
        shares = shifts.square().cumsum(0) / (shifts * lengths).clamp(min=1e-30)
        size = (5e-5 / shares.max()).clamp(max=0.02)
        loss: Any = 0
        signals: dict[Tensor, Tensor] = {}
        for nudge in (-size, size):
            states.reset()
            for _ in range(taps):
                sweep(states, nudge)
            loss = loss + states.loss() / 2
            errors = [states.residual(index) for index in range(taps)]
            for h, signal in states.pulls(errors, 0.5 / nudge).items():
                signals[h] = _plus(signal, signals.get(h))
        _backward(chain, loss, signals)

    return Pass(train)


def epc(rule: str, chain: Chain) -> Pass:
    def slopes_at(first: Tensor, errors: list[Any]) -> tuple[Tensor, tuple[Tensor, ...]]:
        states = [_plus(first.detach(), errors[0]).requires_grad_()]
        for block, error in zip(chain.blocks[1:], errors[1:], strict=True):
            states.append(_plus(block(states[-1]), error))
        logits = chain.output(states[-1])
        signal = chain.error(logits)
        return signal, torch.autograd.grad(logits, states, signal)

    def train() -> None:
        outputs = [chain.blocks[0](chain.x)]
        signal, slopes = slopes_at(outputs[0], [None] * len(chain.blocks))
        gains = torch.stack([slope.norm() for slope in slopes]) / signal.norm()
        rate = (0.02 / (1 + gains.square().sum())).clamp(max=0.001)
        errors = [-rate * slope for slope in slopes]
        for _ in range(4):
            _, slopes = slopes_at(outputs[0], errors)
            errors = [e - rate * (e + slope) for e, slope in zip(errors, slopes, strict=True)]
        for block, error in zip([*chain.blocks[1:], chain.output], errors, strict=True):
            outputs.append(block(outputs[-1].detach() + error))
        scale = -1 / (5 * rate * chain.y.numel())
        signals = [error * scale for error in errors]
        torch.autograd.backward([chain.loss(outputs.pop()), *outputs], [None, *signals])

    return Pass(train)


def _backward(chain: Chain, loss: Tensor, signals: dict[Tensor, Tensor]) -> None:
    """To the weights alone, since the states need no more gradients."""
    weights = list(chain.model.parameters())
    torch.autograd.backward([loss, *signals], [None, *signals.values()], inputs=weights)


def _plus(tensor: Tensor, other: Tensor | None) -> Tensor:
    return tensor if other is None else tensor + other


def _minus(tensor: Tensor, other: Tensor | None) -> Tensor:
    return tensor if other is None else tensor - other


def _ratio(upper: Tensor, lower: Tensor, floor: float | Tensor = 0.0) -> Tensor:
    return upper.norm() / (lower.norm() + (floor + torch.finfo(lower.dtype).tiny ** 0.5))
