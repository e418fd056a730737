from dataclasses import replace
from typing import Any

from torch import Tensor

from fa_runner.errors import SetupError
from fa_runner.rules.base import PROJECTING, TAPPING
from fa_runner.rules.pass_rule import Network, PassRule


class PEPITA(PassRule):
    """Dellaferrera and Kreiman 2022: a second pass runs on x + EF, and each δ is (h − h′) / N.

    E is each sample's error in the first pass, and F is fixed, at 0.05 times the usual draw. The
    output layer gets its true gradient in the second pass.
    """

    tapped = False
    per_layer = True
    ignores = PROJECTING | TAPPING
    refuses = frozenset()
    needs_targets = False
    needs_float32 = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.distribution = replace(self.distribution, gain=0.05 * self.distribution.gain)

    def prepare(self, network: Network) -> None:
        if network.input_shape is None:
            raise SetupError(
                "PEPITA adds each sample's error to its input. That has no meaning for tokens, "
                "for several inputs, or for an output at each position. "
                "Use another rule, such as DFA."
            )
        self.feedback = network.draw("input", network.input_shape)

    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        if not isinstance(x, Tensor):
            raise SetupError("PEPITA adds to the model's input, so give that as one tensor.")
        first = network.observe(x)
        batch = network.batch(first)
        second = network.run(x + self.feedback.project(batch.per_sample(network.error(first))))
        signals = {
            name: network.weighted(name, first.activities[name] - h, batch)
            for name, h in second.activities.items()
        }
        network.backward(network.loss(second), signals)
        return first.output, network.loss(first)
