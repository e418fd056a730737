from typing import Any

from torch import Tensor

from fa_runner.rules.energy import EnergyRule, States
from fa_runner.rules.pass_rule import Network, require_positive


class EP(EnergyRule):
    """Equilibrium propagation (Scellier and Bengio 2017, Kerjan et al.), with a centred difference.

    For β = ±nudge, the states start at the forward pass, and `steps` sweeps from the top tap down
    set s ← s − N · ∂F/∂s. The gradient is [∂F/∂θ(+β) − ∂F/∂θ(−β)] / 2β. By default there are as
    many sweeps as taps, which the states need to settle. They pass through no activation.
    """

    def __init__(self, *, steps: int | None = None, nudge: float = 0.02, **options: Any) -> None:
        super().__init__(**options)
        require_positive(steps=steps, nudge=nudge)
        self.steps, self.nudge = steps, nudge

    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        states, losses, signals = States(network, x), [], dict[Tensor, Any]()
        for nudge in (-self.nudge, self.nudge):
            states.reset(nudge)
            for _ in range(self.steps or states.top + 1):
                for index in range(states.top, -1, -1):
                    states.descend(index, states.slope(index))
            loss, own = states.pulls(1 / (2 * nudge))
            losses.append(loss)
            signals |= {h: signal + signals.get(h, 0) for h, signal in own.items()}
        network.log("energy", states.energy())
        network.backward(losses[0] + losses[1], signals)
        return states.output, states.loss
