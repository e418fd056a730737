"""Rules under which a layer passes its δ down through B."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.by_hand.chain import Chain, Pass, apply_layer


def layerwise(rule: str, chain: Chain) -> Pass:
    feedback = [torch.empty_like(it.weight).copy_(_draw(it.weight)) for it in chain.layers]
    if rule in ("uSF", "frSF"):  # these keep only the magnitudes
        feedback = [b.abs() if rule == "frSF" else b.square().mean().sqrt() for b in feedback]
    for layer, b in zip(chain.layers, feedback, strict=True):
        layer.forward = _forward_of(layer, b.requires_grad_(rule == "KP"), _MATRICES[rule])
    learned = feedback if rule == "KP" else []
    return Pass(lambda: chain.loss(chain.logits()).backward(), learned, feedback)


def _forward_of(layer: Any, b: Tensor, matrix: Callable[..., Tensor]) -> Callable:
    return lambda x: _Product.apply(x, layer.weight, layer.bias, matrix(b, layer, x), layer)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, b: Tensor, layer: Any) -> Tensor:
        ctx.save_for_backward(x, b)
        ctx.layer = layer
        return apply_layer(layer, x, weight, bias)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, ...]:
        x, b = ctx.saved_tensors
        down, weight, bias = _gradients(ctx.layer, delta, x, b, ctx.needs_input_grad[:3])
        return down, weight, bias, weight if ctx.needs_input_grad[3] else None, None


def _gradients(layer: Any, delta: Tensor, x: Tensor, b: Tensor, wanted: tuple[bool, ...]) -> Any:
    """Those of the input, the weight and the bias."""
    if isinstance(layer, nn.Linear):
        rows = delta.flatten(0, -2)
        down = delta @ b if wanted[0] else None
        return down, rows.T @ x.flatten(0, -2), rows.sum(0) if wanted[2] else None
    geometry = (layer.stride, layer.padding, (1, 1), False, (0, 0), 1)
    return torch.ops.aten.convolution_backward(delta, x, b, [len(b)], *geometry, wanted)


def _draw(weight: Tensor) -> Tensor:
    bound = math.sqrt(6 * len(weight) / weight.numel())
    return torch.empty(weight.shape, dtype=torch.float32).uniform_(-bound, bound)


def _signed(magnitudes: Tensor, layer: Any, x: Tensor) -> Tensor:
    return layer.weight.detach().sign().mul_(magnitudes)


@torch.no_grad()
def _mirrored(b: Tensor, layer: Any, x: Tensor) -> Tensor:
    shape = (512, x.shape[-1])
    if isinstance(layer, nn.Conv2d):
        shape = (math.ceil(512 / math.prod(x.shape[2:])), *x.shape[1:])
    noise = torch.randn(shape)
    echo = apply_layer(layer, noise, layer.weight, None)
    _, correlation, _ = _gradients(layer, echo, noise, b, (False, True, False))
    return b.mul_(0.98).add_(correlation, alpha=0.02 * len(b) / echo.numel())


_MATRICES = {
    "FA": lambda b, layer, x: b,
    "KP": lambda b, layer, x: b,
    "uSF": _signed,
    "frSF": _signed,
    "brSF": lambda b, layer, x: _signed(_draw(b).abs_(), layer, x),
    "WM": _mirrored,
}
