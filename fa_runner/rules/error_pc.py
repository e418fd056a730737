from typing import Any

from torch import Tensor

from fa_runner.options import Positive
from fa_runner.rules.energy import EnergyRule, States, Steps
from fa_runner.rules.pass_rule import Network


class EPC(EnergyRule):
    """Error-based predictive coding (Goemaere et al.). It uses backprop by definition.

    The errors are the variables, zero at first, and s_l = f_l(s_(l−1)) + e_l. With PC's energy E,
    each step is e ← e − rate · N · ∂E/∂e, by a whole backward pass. Block l then receives
    −e_l / (N · min(1, rate · steps)), and the output layer its true gradient at the final states.
    The defaults are the published ones, at which this is almost backprop.
    """

    name = "ePC"
    needs_float32 = False  # it holds each error as it is, and takes no difference for it

    def __init__(self, *, steps: Steps = 5, rate: Positive = 0.001, **options: Any) -> None:
        super().__init__(**options)
        self.steps = steps
        self.rate = rate

    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        states = States(network, x)
        errors: list[Any] = [0.0] * (states.top + 1)
        for _ in range(self.steps):
            pairs = zip(errors, states.loss_slopes(), strict=True)
            errors = [error - self.rate * (error + slope) for error, slope in pairs]
            states.set_errors(errors)
        network.log("energy", states.energy())
        loss, signals = states.pulls()
        size = min(1.0, self.rate * self.steps)
        network.backward(loss, {h: signal / size for h, signal in signals.items()})
        return states.output, states.loss
