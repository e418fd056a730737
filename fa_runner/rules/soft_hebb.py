from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fa_runner.errors import SetupError
from fa_runner.options import NotNegative, Whole
from fa_runner.ranks import average_over_ranks
from fa_runner.rules.base import DRAWING, PROJECTING, TAPPING
from fa_runner.rules.pass_rule import Network, PassRule, Product


class SoftHebb(PassRule):
    """Journé et al. 2023: Δw_k = Σ y_k (x − u_k w_k) over the patches x, with u = Wx.

    y is softmax(τu) over the units, negated for all but the winner. Δw is divided by the layer's
    largest magnitude, and unit k adds it at the rate η √|‖w_k‖ − 1|, past the optimizer. After
    `unsupervised_epochs` the hidden layers freeze, and the output layer learns from the labels.

    `sharpness` is τ and `rate` is η: one number, or one for each hidden layer.
    """

    tapped = False
    per_layer = True
    needs_products = True
    ignores = DRAWING | PROJECTING | TAPPING | {"seed"}
    needs_targets = False
    needs_float32 = True

    def __init__(
        self,
        *,
        unsupervised_epochs: Whole = 1,
        sharpness: NotNegative | Sequence[NotNegative] = 10.0,
        rate: NotNegative | Sequence[NotNegative] = 0.01,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.freezes_after = unsupervised_epochs
        self._given = (sharpness, rate)

    def prepare(self, network: Network) -> None:
        if network.input_shape is None:
            raise SetupError(
                "SoftHebb finds the typical patterns in one input of real numbers. That has no "
                "meaning for tokens, for several inputs, or for an output at each position. "
                "Use another rule, such as local."
            )
        names = [site.name for site in network.sites]
        each = [it if isinstance(it, Sequence) else [it] * len(names) for it in self._given]
        if any(len(values) != len(names) for values in each):
            raise SetupError(
                "SoftHebb needs sharpness and rate to be one number, or one for each "
                f"of the {len(names)} hidden layers."
            )
        self.sharpness, self.rate = (dict(zip(names, values, strict=True)) for values in each)

    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        trace, products = network.products(x)
        shared = not network.batch(trace).probing  # one rank may measure angles on its own
        for name, layer in products.items():
            if self.rate[name]:
                step = hebbian_step(layer, self.sharpness[name], self.rate[name], shared)
                network.update(layer.weight, layer.as_weight(step))
        return trace.output, network.loss(trace)


def hebbian_step(layer: Product, sharpness: float, rate: float, shared: bool) -> Tensor:
    x = layer.inputs
    u = layer.outputs
    w = layer.matrix
    y = (sharpness * u).softmax(-1)
    winner = u.argmax(-1, keepdim=True)
    y = (-y).scatter_(-1, winner, y.gather(-1, winner))
    change = (y.mT @ x).addcmul_((y * u).sum(1)[..., None], w, value=-1)
    if shared:
        average_over_ranks(change)
    largest = torch.linalg.vector_norm(change, torch.inf).clamp(min=1e-30)
    return change.mul_(rate * (w.norm(dim=-1, keepdim=True) - 1).abs().sqrt() / largest)
