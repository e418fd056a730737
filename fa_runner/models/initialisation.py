"""The initial weights of our chains of layers.

PyTorch's own draw divides the signal's variance by 3 or more in each layer. A few layers learn all
the same, but in a deep chain backprop stays at chance, while a rule with direct signals does not.
"""

import itertools
import math

import torch
from torch import nn

from fa_runner.errors import require_choice

INITS = ("default", "pytorch", "he_uniform", "xavier", "fan_out")
_RECTIFYING = math.sqrt(2)  # He et al. 2015
# The factor on 1/√fan-in that keeps the signal's size. Sigmoid's slope is 1/4 at most.
_GAINS = {
    **dict.fromkeys(["relu", "leaky_relu", "gelu"], _RECTIFYING),
    "silu": 1.5,
    **dict.fromkeys(["tanh", "elu", "identity"], 1.0),
    "sigmoid": 5.0,
}

Weighted = nn.Linear | nn.Conv2d


def initialise(chain: nn.Sequential, init: str, activation: str, norm: str) -> None:
    """Replaces the weights that PyTorch has drawn, if `init` asks for others."""
    require_choice("model.init", init, INITS)
    layers = [module for module in chain if isinstance(module, Weighted)]
    most_hidden = 1 if activation == "sigmoid" else 3
    # Batch norm restores what differs between samples. Layer norm restores only the size.
    if init == "default" and norm != "batch" and len(layers) - 1 > most_hidden:
        _keep_the_signals_size(chain, activation)
    for layer in layers:
        if init == "he_uniform":
            nn.init.kaiming_uniform_(layer.weight)
        elif init == "xavier":
            nn.init.xavier_normal_(layer.weight)
            _zero_bias(layer)
        elif init == "fan_out":
            nn.init.normal_(layer.weight, std=len(layer.weight) ** -0.5)
            _zero_bias(layer)


@torch.no_grad()
def _keep_the_signals_size(chain: nn.Sequential, activation: str) -> None:
    """Draws the layers between the first and the last again, as orthogonal (Saxe et al. 2014).

    Those two stay small. Larger ones make SGD diverge, and feedback rules overshoot.
    """
    between = [module for module in chain if isinstance(module, Weighted)][1:-1]
    for before, layer in itertools.pairwise(chain):
        if isinstance(layer, Weighted) and layer in between:
            kept = 1 - before.p if isinstance(before, nn.Dropout) else 1
            weight = layer.weight
            # A matrix with more rows than columns would have rows shorter than 1.
            widening = max(1, len(weight) / weight[0].numel())
            nn.init.orthogonal_(weight, _GAINS[activation] * math.sqrt(kept * widening))
            if activation == "sigmoid":  # so that its mean of 1/2 cancels
                weight -= weight.mean(tuple(range(1, weight.ndim)), keepdim=True)
            _zero_bias(layer)


def _zero_bias(layer: Weighted) -> None:
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
