import functools
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from fa_runner.errors import SetupError
from fa_runner.options import Positive
from fa_runner.rules.energy import EnergyRule, States, Steps, length_ratio
from fa_runner.rules.pass_rule import Network

_LARGEST_NUDGE = 0.02
_MOVE = 5e-5  # as a share of a state's length. Larger ones cross kinks, and smaller ones round.
_MOST_UNREST = 0.25  # on average, which puts that tap's gradient about 15° from the one at rest
_ONE_BAD_BATCH = 0.7  # is allowed for besides


class EP(EnergyRule):
    """Equilibrium propagation (Scellier and Bengio 2017, Kerjan et al.), with a centred difference.

    For β = ±nudge, the states start at the forward pass, and `steps` sweeps from the top tap down
    set s ← s − N · ∂F/∂s. The gradient is [∂F/∂θ(+β) − ∂F/∂θ(−β)] / 2β. A sweep settles one more
    state, so by default there are as many as taps. The states pass through no activation.

    That gradient holds only at rest. A state that crosses a kink of ReLU or max-pooling unsettles
    those above it, so "auto" chooses each batch's nudge to keep the moves small. The rule stops if
    the states do not rest even so.
    """

    def __init__(
        self,
        *,
        steps: Steps | None = None,
        nudge: Positive | Literal["auto"] = "auto",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.steps = steps
        self.nudge = nudge

    def prepare(self, network: Network) -> None:
        taps = len(network.sites)
        if self.steps and self.steps < taps:
            raise SetupError(
                f"A sweep of EP settles one more state, so with steps={self.steps} these {taps} "
                "would not come to rest. Raise steps."
            )

    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        states = States(network, x)
        losses = []
        signals = dict[Tensor, Any]()
        ends = []
        size = _suitable_nudge(states) if self.nudge == "auto" else self.nudge
        for nudge in (-size, size):
            states.reset(nudge)
            for _ in range(self.steps or states.top + 1):
                _sweep(states)
            ends.append(states.errors_and_balances())
            loss, own = states.pulls(1 / (2 * nudge))
            losses.append(loss)
            signals |= {h: signal + signals.get(h, 0) for h, signal in own.items()}
        network.log("energy", states.energy())
        network.log("unrest", _unrest(*ends))
        network.backward(losses[0] + losses[1], signals)
        return states.output, states.loss

    def review(self, logged: Mapping[str, float], steps: int) -> None:
        if logged["unrest"] > _MOST_UNREST + _ONE_BAD_BATCH / steps:
            raise SetupError(
                f"EP's states do not come to rest on this model at nudge={self.nudge}: at one "
                f"tap, {logged['unrest']:.0%} of the error is still unbalanced. The blocks magnify "
                "each kink that a state crosses, and the rounding. Use fewer taps or a smooth "
                "activation."
            )


def _sweep(states: States) -> None:
    for index in range(states.top, -1, -1):
        states.descend(index, states.slope(index))


def _suitable_nudge(states: States) -> Tensor:
    """A first sweep moves the states in proportion to β, so one at β = 1 shows the scale."""
    _sweep(states)
    return (_MOVE / states.largest_move_at_rest()).clamp(max=_LARGEST_NUDGE)


@torch.no_grad()
def _unrest(down: list[tuple[Tensor, Tensor]], up: list[tuple[Tensor, Tensor]]) -> Tensor:
    """How far the centred difference of ε is from its balance, as a share, at the worst tap."""
    shares = [torch.zeros(())]
    for (error_down, balance_down), (error_up, balance_up) in zip(down, up, strict=True):
        balance = balance_up - balance_down
        shares.append(length_ratio(error_up - error_down - balance, balance))
    return functools.reduce(torch.maximum, shares).clamp(max=1)
