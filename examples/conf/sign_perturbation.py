"""A pattern for a rule that owns its pass.

fa-run --config-dir examples/conf mode=signNP
"""

from typing import Any

import torch
from torch import Tensor

import fa_runner
from fa_runner.rules import Network


class SignNP(fa_runner.PassRule):
    """Each tap adds noise v, and h learns only whether that has made its sample's loss rise."""

    name = "signNP"

    def __init__(self, *, epsilon: float = 1e-3, **options: Any) -> None:
        super().__init__(**options)
        self.epsilon = epsilon

    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        noise = {}

        def perturb(name: str, h: Tensor) -> Tensor:
            noise[name] = torch.empty_like(h).normal_(generator=network.generator())
            return h + self.epsilon * noise[name]

        with torch.no_grad():
            perturbed = network.losses(network.observe(x, perturb))
        trace = network.run(x)
        rose, batch = (perturbed - network.losses(trace).detach()).sign(), network.batch(trace)
        signals = {
            name: network.weighted(name, network.scaled(name, v, rose), batch)
            for name, v in noise.items()
        }
        network.log("share_that_rose", (rose > 0).float().mean())
        network.backward(loss := network.loss(trace), signals)
        return trace.output, loss
