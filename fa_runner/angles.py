"""How far a rule's updates point from backprop's."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fa_runner.hooks.attached import AttachedRule, require_attached
from fa_runner.layers.base import Layer, Listener, Watcher

Angles = dict[str, dict[str, float | None]]


def alignment(
    rule: AttachedRule,
    loss_fn: Callable[[Any, Tensor], Tensor],
    inputs: Any,
    targets: Tensor,
    *,
    indices: Tensor | Sequence[int] | None = None,
    mask: Tensor | None = None,
    preconditioner: Any = None,
) -> Angles:
    """Each layer's angles to backprop on one batch, in degrees; None where there is no angle.

    "gradient" compares the weight gradients, "delta" the gradients at the layer's output, and
    "weight" the weights with the feedback. A `preconditioner` adds "preconditioned": the rule's
    gradient after it, against backprop's plain one. Training is not disturbed in any way.
    """
    require_attached(rule, "alignment")
    return in_degrees(angle_tensors(rule, loss_fn, inputs, targets, indices, mask, preconditioner))


def in_degrees(angles: Mapping[str, Mapping[str, Tensor | float | None]]) -> Angles:
    return {name: {k: _number(it) for k, it in found.items()} for name, found in angles.items()}


def angle_tensors(
    rule: AttachedRule,
    loss_fn: Callable[[Any, Tensor], Tensor],
    inputs: Any,
    targets: Tensor,
    indices: Tensor | Sequence[int] | None,
    mask: Tensor | None,
    preconditioner: Any,
) -> dict[str, dict[str, Tensor | None]]:
    """As `alignment`, but it reads no value, so that it can be recorded."""
    known = rule.passes.given_with(targets)
    indices = known.indices if indices is None else indices
    mask = known.mask if mask is None else mask

    def train() -> object:
        return rule.backward(loss_fn, inputs, targets, indices, mask=mask)

    gradients, deltas, weight_angles = _measure(rule, train)
    with rule.paused():
        true_gradients, true_deltas, _ = _measure(rule, train, with_weights=False)
    preconditioned = preconditioner.precondition(gradients) if preconditioner else None
    angles = {}
    for layer in rule.plan.flow.called:
        true_gradient = _of_weight(layer, true_gradients)
        angles[layer.name] = {
            "gradient": _angle(_of_weight(layer, gradients), true_gradient),
            "delta": _angle(deltas.get(layer), true_deltas.get(layer)),
            "weight": weight_angles.get(layer),
        }
        if preconditioned is not None:
            after = _of_weight(layer, preconditioned)
            angles[layer.name]["preconditioned"] = _angle(after, true_gradient)
    return angles


def _of_weight(layer: Layer, gradients: Mapping[Tensor, Tensor]) -> Tensor | None:
    """A computed weight is updated through all of its parameters together."""
    parts = [gradients[p].flatten() for p in layer.weight_parameters() if p in gradients]
    return torch.cat(parts) if parts else None


def _number(degrees: Tensor | float | None) -> float | None:
    return None if degrees is None or not math.isfinite(degrees) else float(degrees)


def _angle(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None or first.shape != second.shape:
        return None
    dtype = torch.promote_types(first.dtype, torch.float32)
    a, b = (_direction(tensor.detach().to(dtype)) for tensor in (first, second))
    # Exact near 0° and 180°, where an arc cosine loses half of its digits.
    return (2 * torch.atan2(_length(a - b), _length(a + b))).rad2deg()


def _direction(tensor: Tensor) -> Tensor:
    tensor = tensor / tensor.abs().max()  # so that no square underflows; NaN for a zero vector
    return tensor.div_(_length(tensor))


def _length(tensor: Tensor) -> Tensor:
    return tensor.square().sum().sqrt()


def _measure(
    rule: AttachedRule, train: Callable[[], object], with_weights: bool = True
) -> tuple[dict[Tensor, Tensor], dict[Layer, Tensor], dict[Layer, Tensor | None]]:
    deltas: dict[Layer, list[Tensor]] = {}
    passes = rule.passes

    def listen(layer: Layer, _: Tensor, output: Tensor) -> Listener | None:
        if passes.is_looking:
            return None
        # A use that no signal reaches keeps its zeros, so that both passes line up.
        delta = torch.zeros_like(output, memory_format=torch.contiguous_format)
        deltas.setdefault(layer, []).append(delta)
        return delta.copy_

    layers = rule.plan.flow.called
    parameters = list({p: None for ly in layers for p in ly.parameters() if p.requires_grad})
    watcher = Watcher(layers, listen)
    try:
        with rule.passes.probing([*parameters, watcher.anchor]) as gradients:
            train()
            pairs = rule.state.weights_and_feedback() if with_weights else {}
            weight_angles = {layer: _angle(*pair) for layer, pair in pairs.items()}
    finally:
        watcher.remove()
    joined = {layer: torch.cat([use.flatten() for use in uses]) for layer, uses in deltas.items()}
    return gradients, joined, weight_angles
