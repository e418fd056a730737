from typing import Any

import torch
from torch import Tensor

from fa_runner.rules.energy import EnergyRule, Rate, States, Steps
from fa_runner.rules.pass_rule import Network

_PUBLISHED_RATE = 0.001
_RATE_TIMES_CURVATURE = 0.02  # so that five steps remove about a tenth of the output's error


class EPC(EnergyRule):
    """Error-based predictive coding (Goemaere et al.). It uses backprop by definition.

    The errors are the variables, zero at first, and s_l = f_l(s_(l−1)) + e_l. With PC's energy E,
    each step is e ← e − rate · N · ∂E/∂e, by a whole backward pass. Block l then receives
    −e_l / (N · min(1, rate · steps)), and the output layer its true gradient at the final states.

    At the published 5 steps of 0.001, this is almost backprop. "auto" is that rate, or less for a
    batch on which its steps would not be small, as where small activities enter a norm.
    """

    name = "ePC"
    needs_float32 = False  # it holds each error as it is, and takes no difference for it

    def __init__(self, *, steps: Steps = 5, rate: Rate = "auto", **options: Any) -> None:
        super().__init__(**options)
        self.steps = steps
        self.rate = rate

    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        states = States(network, x)
        slopes = states.loss_slopes()
        rate = self._rate_for(states, slopes)
        errors = [-rate * slope for slope in slopes]
        states.set_errors(errors)
        for _ in range(self.steps - 1):
            pairs = zip(errors, states.loss_slopes(), strict=True)
            errors = [error - rate * (error + slope) for error, slope in pairs]
            states.set_errors(errors)
        network.log("energy", states.energy())
        loss, signals = states.pulls()
        size = (rate * self.steps).clamp(max=1)
        network.backward(loss, {h: signal / size for h, signal in signals.items()})
        return states.output, states.loss

    def _rate_for(self, states: States, slopes: list[Tensor]) -> Tensor:
        if self.rate == "auto" and slopes:
            small = _RATE_TIMES_CURVATURE / states.joint_curvature(slopes)
            return small.clamp(max=_PUBLISHED_RATE)
        rate = _PUBLISHED_RATE if self.rate == "auto" else self.rate
        return torch.tensor(rate, dtype=torch.float64)
