"""Bias gradients summed as a fixed-point accumulator sums them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fa_runner.errors import SetupError, listing
from fa_runner.graph.dataflow import upstream
from fa_runner.hooks.state import PassState
from fa_runner.layers.base import Layer, Listener, Watcher
from fa_runner.planning.plan import Plan


class FixedPointBiases:
    """Each δ is rounded to `bits` fractional bits, half to even, and added in int64.

    Integer addition is associative, so the sum does not depend on order, threads or device.
    """

    def __init__(self, plan: Plan, bits: int, state: PassState) -> None:
        if bits not in range(63):
            raise SetupError(f"bias_fraction_bits must be a whole number from 0 to 62, not {bits}.")
        if loose := _biases_outside_layers(plan):
            raise SetupError(
                f"bias_fraction_bits cannot sum the gradient of {listing(loose)}, which is added "
                "after its layer. Pass it as the bias, as in F.linear(x, w, b)."
            )
        self.sums: dict[str, Tensor] = {}
        self._layers = [ly for ly in plan.layers if ly.bias is not None and ly.bias.requires_grad]
        self._unit = 2.0**bits
        self._state = state
        self._running: dict[int, tuple[Tensor, float]] = {}  # by bias: the sum, and a bound on it

    def install(self) -> list[Any]:
        biased = ((layer, layer.bias) for layer in self._layers if layer.bias is not None)
        hooks = [bias.register_hook(partial(self._replace, layer)) for layer, bias in biased]
        return [Watcher(self._layers, self._listen), *hooks]

    def _listen(self, layer: Layer, inputs: Tensor, output: Tensor) -> Listener | None:
        return partial(self._add, layer) if self._state.active else None

    def _add(self, layer: Layer, delta: Tensor) -> None:
        if self._state.probing:
            return
        rows = delta.movedim(layer.channel_axis, -1).reshape(-1, delta.shape[layer.channel_axis])
        scaled = (rows.double() * self._unit).round()
        total, bound = self._running.pop(id(layer.bias), (0, 0.0))
        bound += float(scaled.abs().sum(0).max())
        if not bound < 2**63:
            raise FloatingPointError(
                f"The bias gradient of '{layer.name}' does not fit in int64. "
                "The run has diverged, or bias_fraction_bits is too high."
            )
        self._running[id(layer.bias)] = scaled.to(torch.int64).sum(0) + total, bound

    def _replace(self, layer: Layer, gradient: Tensor) -> Tensor:
        if self._state.probing or id(layer.bias) not in self._running:
            return gradient
        self.sums[layer.name] = self._running.pop(id(layer.bias))[0]
        return (self.sums[layer.name].double() / self._unit).to(gradient.dtype)


def _biases_outside_layers(plan: Plan) -> list[str]:
    """Such as the b of `x @ w + b`."""
    found = []
    for node in plan.flow.nodes:
        if node.operation == "AddBackward0" and node.reads:
            below = upstream([node], lambda source: not source.port)
            if any(source.layer and source.layer.bias is None for source in below):
                found += [name for name in node.reads if name in plan.flow.vectors]
    return found
