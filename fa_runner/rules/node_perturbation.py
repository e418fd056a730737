from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from fa_runner.options import Positive
from fa_runner.rules.pass_rule import Network, PassRule


class NP(PassRule):
    """Node perturbation: in a second pass each tap adds ε · v, with v normal and always fresh.

    h receives v times the change of that sample's loss over ε, over N. `samples` averages several
    such passes. The output layer has its true gradient.
    """

    needs_targets = draws_at_taps = False
    needs_float32 = True

    def __init__(
        self,
        *,
        epsilon: Positive = 1e-3,
        samples: Annotated[int, Field(ge=1, le=10**4)] = 4,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.epsilon = epsilon
        self.samples = samples

    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        noise: dict[str, Tensor] = {}
        tried = []

        def perturb(name: str, h: Tensor) -> Tensor:
            noise[name] = h.new_empty(h.shape).normal_(generator=network.generator())
            return h.add(noise[name], alpha=self.epsilon)

        with torch.no_grad():
            for _ in range(self.samples):
                tried.append((network.losses(network.observe(x, perturb)), dict(noise)))
        trace = network.run(x)
        signals = dict[str, Any]()
        unperturbed = network.losses(trace).detach()
        for losses, draws in tried:
            slopes = (losses - unperturbed) / (self.epsilon * len(losses) * self.samples)
            for name, v in draws.items():
                signals[name] = network.scaled(name, v, slopes) + signals.get(name, 0)
        network.backward(loss := network.loss(trace), signals)
        return trace.output, loss
