from typing import Any, Literal

import torch
from torch import Tensor

from fa_runner.errors import SetupError
from fa_runner.options import Fraction, Positive
from fa_runner.rules.energy import EnergyRule, States, Steps
from fa_runner.rules.pass_rule import Network

_LARGEST_RATE = 0.1
# Descent is stable below 2 / curvature. The states are coupled, and each estimate is from below.
_RATE_TIMES_CURVATURE = 0.5


class PC(EnergyRule):
    """Predictive coding (Whittington and Bogacz 2017, Pinchetti et al.), on E = F at β = 1.

    For `steps` steps, all states together: v ← momentum · v + ∂E/∂s, and s ← s − rate · N · v. The
    gradient is then ∂E/∂θ. The error moves down one tap in a step, so by default there are 8 steps
    or twice as many as taps, whichever is more.

    Under `rate="auto"`, each state has the rate 0.1, or 0.5 over the largest curvature that it has
    met in this batch if that is less. The weights learn to raise that curvature, since that lowers
    E, so any fixed rate may diverge in the end.
    """

    def __init__(
        self,
        *,
        steps: Steps | None = None,
        rate: Positive | Literal["auto"] = "auto",
        momentum: Fraction = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.steps = steps
        self.rate = rate
        self.momentum = momentum

    def prepare(self, network: Network) -> None:
        taps = len(network.sites)
        self.steps = self.steps or max(8, 2 * taps)
        if self.steps < taps:
            raise SetupError(
                f"PC's error moves down one tap in a step, so with steps={self.steps} it would "
                f"never reach the first of these {taps}. Raise steps."
            )

    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        states = States(network, x)
        velocities = dict[int, Tensor]()
        rates: dict[int, Any] = {}
        for step in range(self.steps or 0):
            for index in range(max(0, states.top - step), states.top + 1):  # the rest have no error
                slope = states.slope(index)
                if self.momentum and index in velocities:
                    slope = slope.add(velocities[index], alpha=self.momentum)
                velocities[index] = slope
                rates[index] = self._rate_of(states, index, rates.get(index, _LARGEST_RATE))
            for index, velocity in velocities.items():
                states.descend(index, velocity, rates[index])
        network.log("energy", states.energy())
        network.backward(*states.pulls())
        return states.output, states.loss

    def _rate_of(self, states: States, index: int, so_far: float | Tensor) -> float | Tensor:
        if self.rate != "auto":
            return self.rate
        return torch.clamp(_RATE_TIMES_CURVATURE / states.curvature(index), max=so_far)
