from typing import Any

from torch import Tensor

from fa_runner.errors import SetupError
from fa_runner.rules.energy import EnergyRule, States
from fa_runner.rules.pass_rule import Network, require_positive


class PC(EnergyRule):
    """Predictive coding (Whittington and Bogacz 2017, Pinchetti et al.), on E = F at β = 1.

    For `steps` steps, all states together: v ← momentum · v + ∂E/∂s, and s ← s − rate · N · v. The
    gradient is then ∂E/∂θ. The error moves down one tap in a step, so by default there are 8 steps
    or twice as many as taps, whichever is more.
    """

    def __init__(
        self, *, steps: int | None = None, rate: float = 0.1, momentum: float = 0.0, **options: Any
    ) -> None:
        super().__init__(**options)
        require_positive(steps=steps, rate=rate)
        if not 0 <= momentum < 1:
            raise SetupError(f"momentum must be at least 0 and below 1, not {momentum}.")
        self.steps, self.rate, self.momentum = steps, rate, momentum

    def prepare(self, network: Network) -> None:
        taps = len(network.sites)
        self.steps = self.steps or max(8, 2 * taps)
        if self.steps < taps:
            raise SetupError(
                f"PC's error moves down one tap in a step, so with steps={self.steps} it would "
                f"never reach the first of these {taps}. Raise steps."
            )

    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        states, velocities = States(network, x), dict[int, Tensor]()
        for step in range(self.steps or 0):
            for index in range(max(0, states.top - step), states.top + 1):  # the rest have no error
                slope = states.slope(index)
                if self.momentum and index in velocities:
                    slope = slope.add(velocities[index], alpha=self.momentum)
                velocities[index] = slope
            for index, velocity in velocities.items():
                states.descend(index, velocity, self.rate)
        network.log("energy", states.energy())
        network.backward(*states.pulls())
        return states.output, states.loss
