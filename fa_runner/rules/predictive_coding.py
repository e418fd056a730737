from typing import Any, ClassVar

import torch
from torch import Tensor

from fa_runner.errors import SetupError
from fa_runner.options import Fraction
from fa_runner.rules.energy import EnergyRule, Rate, States, Steps
from fa_runner.rules.pass_rule import Network

# Descent is stable below 2 / curvature. The states are coupled, and each estimate is from below.
_RATE_TIMES_CURVATURE = 0.5


class DescendingRule(EnergyRule):
    """All states descend the energy together, for `steps` steps.

    The error moves down one tap in a step, so by default there are 8 steps or twice as many as
    taps, whichever is more.

    Under `rate="auto"`, each state has the `largest_rate`, or 0.5 over the largest curvature that
    it has met in this batch if that is less. The weights learn to raise that curvature, since that
    lowers the energy, so any fixed rate may diverge in the end.
    """

    largest_rate: ClassVar[float]

    def __init__(self, *, steps: Steps | None = None, rate: Rate = "auto", **options: Any) -> None:
        super().__init__(**options)
        self.steps = steps
        self.rate = rate

    def prepare(self, network: Network) -> None:
        taps = len(network.sites)
        self.steps = self.steps or max(8, 2 * taps)
        if self.steps < taps:
            raise SetupError(
                f"{self.name}'s error moves down one tap in a step, so with steps={self.steps} it "
                f"would never reach the first of these {taps}. Raise steps."
            )

    def descend(self, states: States, slopes: dict[int, Tensor], rates: dict[int, Any]) -> None:
        """Moves the states against these slopes. `rates` has each state's rate so far."""
        for index in slopes:
            if self.rate == "auto":
                stable = _RATE_TIMES_CURVATURE / states.curvature(index)
                rates[index] = torch.clamp(stable, max=rates.get(index, self.largest_rate))
        for index, slope in slopes.items():
            states.descend(index, slope, rates.get(index, self.rate))


class PC(DescendingRule):
    """Predictive coding (Whittington and Bogacz 2017, Pinchetti et al.), on E = F at β = 1.

    For `steps` steps, all states together: v ← momentum · v + ∂E/∂s, and s ← s − rate · N · v. The
    gradient is then ∂E/∂θ.
    """

    largest_rate = 0.1

    def __init__(self, *, momentum: Fraction = 0.0, **options: Any) -> None:
        super().__init__(**options)
        self.momentum = momentum

    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        states = States(network, x)
        velocities = dict[int, Tensor]()
        rates: dict[int, Any] = {}
        for step in range(self.steps or 0):
            for index in states.reached(step):
                slope = states.slope(index)
                if self.momentum and index in velocities:
                    slope = slope.add(velocities[index], alpha=self.momentum)
                velocities[index] = slope
            self.descend(states, velocities, rates)
        network.log("energy", states.energy())
        network.backward(*states.pulls())
        return states.output, states.loss
