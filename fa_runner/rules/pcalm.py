from typing import Any

from torch import Tensor

from fa_runner.options import NotNegative
from fa_runner.rules.energy import States
from fa_runner.rules.pass_rule import Network
from fa_runner.rules.predictive_coding import DescendingRule


class PCALM(DescendingRule):
    """Predictive coding with an augmented Lagrangian (Sakana AI's PC-ALM).

    Each state has a multiplier m, zero at first. With r_l = s_l − f_l(s_(l−1)), the energy is
    E = Σ_l ‖r_l + m_l‖² / 2N + C. In each step all states move by −rate · N · ∂E/∂s, and between
    two steps m ← m + dual_rate · r. The gradient is then ∂E/∂θ. The multipliers keep what PC's
    errors lose on their way down, and at rest they are backprop's δ.
    """

    # The signal crosses about √(rate · dual_rate) taps in a step, and the default steps allow two.
    largest_rate = 0.25

    def __init__(self, *, dual_rate: NotNegative = 1.0, **options: Any) -> None:
        super().__init__(**options)
        self.dual_rate = dual_rate

    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        states = States(network, x)
        rates: dict[int, Any] = {}
        for step in range(self.steps or 0):
            states.raise_multipliers(self.dual_rate)  # before the first step, no state has an r
            slopes = {index: states.slope(index) for index in states.reached(step)}
            self.descend(states, slopes, rates)
        network.log("energy", states.energy())
        network.backward(*states.pulls())
        return states.output, states.loss
