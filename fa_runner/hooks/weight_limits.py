"""Forward weights as a device with few bits and with noise would hold them.

A pass has W′ = round(W) + noise · max|W| · n in the place of each matrix or kernel W, with n
normal. The gradient at W′ goes to W, which keeps its full precision. W′ is written into the
parameter itself while the pass lasts, so that every rule, layer and backward pass sees it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from fa_runner.errors import SetupError, listing
from fa_runner.hooks.context import Context
from fa_runner.hooks.guards import refusing
from fa_runner.layers.calls import ForwardWrap
from fa_runner.rules.feedback import Channel, quantise
from fa_runner.streams import stream
from fa_runner.torch_compat import map_tensors

_NEEDS_BACKWARD = (
    "Under weight_bits and weight_noise the backward pass needs the weights that the forward pass "
    "had. In place of loss.backward(), call rule.backward(loss_fn, x, y)."
)


class WeightLimits:
    def __init__(self, context: Context, bits: int | None, noise: float) -> None:
        if bits is not None and bits not in range(1, 33):
            raise SetupError(f"weight_bits must be a whole number from 1 to 32, not {bits}.")
        if not 0 <= noise < torch.inf:
            raise SetupError(f"weight_noise must be 0 or more, not {noise}.")
        if computed := [layer.name for layer in context.plan.layers if layer.computed]:
            raise SetupError(
                f"weight_bits and weight_noise cannot reach the weight of {listing(computed)}, "
                "which is computed from other parameters."
            )
        self._context = context
        self._bits = bits
        self._noise = noise
        self._is_applied = False
        in_layers = {p for layer in context.plan.layers for p in layer.weight_parameters()}
        self._weights = [
            p for p in context.model.parameters() if p in in_layers or p.squeeze().ndim > 1
        ]
        self.channel = Channel("weights", context.stream.limits, context.seed)

    def install(self) -> list[Any]:
        return [ForwardWrap(self._context.model, self._at_call)]

    @contextmanager
    def applied(self, trains: bool) -> Iterator[None]:
        """Each training pass has new noise, the same on all ranks. All others share one draw."""
        if self._is_applied:
            yield
            return
        reference = self._context.reference
        weights = [weight.data for weight in self._weights]
        generator = stream(self.channel.seed, "weights", device=reference.device)
        if trains and self._noise:
            generator = self.channel.generator(like=reference)
        exact = [weight.clone() for weight in weights]
        for weight, own in zip(weights, exact, strict=True):
            weight.copy_(quantise(own, self._bits))
            if self._noise:
                noise = own.new_empty(own.shape).normal_(0, self._noise, generator=generator)
                weight.addcmul_(noise, own.abs().max())
        # A rule that owns its pass may update the weights in it.
        updates = trains and self._context.plan.assignment.default.owns_pass
        limited = [weight.clone() if updates else weight for weight in weights]
        torch.clear_autocast_cache()
        self._is_applied = True
        try:
            yield
        finally:
            self._is_applied = False
            for weight, own, before in zip(weights, exact, limited, strict=True):
                weight.copy_(own + (weight - before) if updates else own)
            torch.clear_autocast_cache()

    def _at_call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_applied:
            return forward(*args, **kwargs)
        with self.applied(trains=False):
            return map_tensors(partial(refusing, message=_NEEDS_BACKWARD), forward(*args, **kwargs))
