"""How far a rule's updates point from backprop's."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fa_runner.hooks.attached import AttachedRule, require_attached
from fa_runner.layers.base import Layer, Listener, Watcher
from fa_runner.store.format import PROJECTION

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
    projection: bool = False,
) -> Angles:
    """Each layer's angles to backprop on one batch, in degrees; None where there is no angle.

    "gradient" compares the weight gradients, "delta" the gradients at the layer's output, and
    "weight" the weights with the feedback. A `preconditioner` adds "preconditioned": the rule's
    gradient after it, against backprop's plain one. Training is not disturbed in any way.

    `projection` adds ⟨ĝ, g⟩ / ‖g‖² under that name, for the rule's weight gradient ĝ and
    backprop's g. Its mean over many batches is 1 for a rule that is noisy but unbiased.
    """
    require_attached(rule, "alignment")
    angles = angle_tensors(rule, loss_fn, inputs, targets, indices, mask, preconditioner)
    if not projection:
        for found in angles.values():
            del found[PROJECTION]
    return in_degrees(angles)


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
    updates = {"gradient": gradients}
    if preconditioner:
        updates["preconditioned"] = preconditioner.precondition(gradients)
    with rule.paused():
        angles = _Comparison(rule, updates, deltas).with_backprop(train)
    kinds = ["gradient", "delta", "weight", *list(updates)[1:], PROJECTION]
    return {
        layer.name: dict.fromkeys(kinds) | found | {"weight": weight_angles.get(layer)}
        for layer, found in angles.items()
    }


class _Comparison:
    """Takes each angle as soon as backprop has its side, so that backprop's results never pile up.

    Only those of a layer with several uses, or with several parameters, wait for the pass to end.
    """

    def __init__(
        self,
        rule: AttachedRule,
        updates: Mapping[str, Mapping[Tensor, Tensor]],
        deltas: dict[Layer, list[Tensor]],
    ) -> None:
        self._rule = rule
        self._updates = updates  # the rule's, by the kind of angle
        self._deltas = deltas  # the rule's, for each use of a layer
        self._true_deltas: dict[Layer, list[Tensor]] = {}
        self._uses = Counter[Layer]()
        self._layers = rule.plan.flow.called
        self._angles: dict[Layer, dict[str, Tensor | None]] = {ly: {} for ly in self._layers}

    def with_backprop(self, train: Callable[[], object]) -> dict[Layer, dict[str, Tensor | None]]:
        alone = self._layers_by_sole_weight()
        with ExitStack() as stack:
            watcher = Watcher(self._layers, self._listen)
            stack.callback(watcher.remove)
            for weight, layers in alone.items():
                stack.enter_context(weight.register_hook(partial(self._on_gradient, layers)))
            with self._rule.passes.probing(_inputs(watcher, self._layers)) as gradients:
                train()
        compared = {layer for layers in alone.values() for layer in layers}
        for layer in self._layers:
            if layer not in compared:
                self._compare_gradients(layer, _of_weight(layer, gradients))
            if uses := self._true_deltas.pop(layer, None):
                self._compare_deltas(layer, _joined(uses))
        return self._angles

    def _layers_by_sole_weight(self) -> dict[Tensor, list[Layer]]:
        """The trained parameters that are the whole weight of each layer that has them."""
        if self._rule.traits.recomputes_blocks:  # a weight's hook may then be called twice
            return {}
        users: dict[Tensor, list[Layer]] = {}
        for layer in self._layers:
            for weight in layer.weight_parameters():
                users.setdefault(weight, []).append(layer)
        return {
            weight: layers
            for weight, layers in users.items()
            if weight.is_leaf and weight.requires_grad
            if all(len(layer.weight_parameters()) == 1 for layer in layers)
        }

    def _on_gradient(self, layers: list[Layer], gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        for layer in layers:
            self._compare_gradients(layer, gradient.flatten())
        return gradient.new_zeros(()).expand_as(gradient)  # which autograd keeps in its place

    def _listen(self, layer: Layer, _: Tensor, output: Tensor) -> Listener | None:
        if self._rule.passes.is_looking or layer not in self._deltas:
            return None
        self._uses[layer] += 1
        if len(self._deltas[layer]) == 1:
            return partial(self._on_delta, layer)
        return _keeping(self._true_deltas.setdefault(layer, []), output)

    def _on_delta(self, layer: Layer, delta: Tensor) -> None:
        if self._uses[layer] == 1:  # as under the rule, or the two do not line up
            self._compare_deltas(layer, delta.flatten())

    def _compare_deltas(self, layer: Layer, true_delta: Tensor | None) -> None:
        self._angles[layer]["delta"] = _angle(_joined(self._deltas[layer]), true_delta)

    def _compare_gradients(self, layer: Layer, true_gradient: Tensor | None) -> None:
        for kind, gradients in self._updates.items():
            update = _of_weight(layer, gradients)
            self._angles[layer][kind] = _angle(update, true_gradient)
            if kind == "gradient":
                self._angles[layer][PROJECTION] = _projection(update, true_gradient)


def _of_weight(layer: Layer, gradients: Mapping[Tensor, Tensor]) -> Tensor | None:
    """A computed weight is updated through all of its parameters together."""
    return _joined([gradients[p] for p in layer.weight_parameters() if p in gradients])


def _joined(parts: Sequence[Tensor]) -> Tensor | None:
    if len(parts) == 1:
        return parts[0].flatten()
    return torch.cat([part.flatten() for part in parts]) if parts else None


def _number(degrees: Tensor | float | None) -> float | None:
    return None if degrees is None or not math.isfinite(degrees) else float(degrees)


def _angle(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None or first.shape != second.shape:
        return None
    dtype = torch.promote_types(first.dtype, torch.float32)
    a, b = (_direction(tensor.detach().to(dtype)) for tensor in (first, second))
    # Exact near 0° and 180°, where an arc cosine loses half of its digits.
    return (2 * torch.atan2(_length(a - b), _length(a + b))).rad2deg()


def _projection(gradient: Tensor | None, true_gradient: Tensor | None) -> Tensor | None:
    if gradient is None or true_gradient is None or gradient.shape != true_gradient.shape:
        return None
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    own, true = (tensor.detach().to(dtype) for tensor in (gradient, true_gradient))
    direction = _direction(true)
    return (own * direction).sum() / (true * direction).sum()


def _direction(tensor: Tensor) -> Tensor:
    tensor = tensor / tensor.abs().max()  # so that no square underflows; NaN for a zero vector
    return tensor.div_(_length(tensor))


def _length(tensor: Tensor) -> Tensor:
    return tensor.square().sum().sqrt()


def _measure(
    rule: AttachedRule, train: Callable[[], object]
) -> tuple[dict[Tensor, Tensor], dict[Layer, list[Tensor]], dict[Layer, Tensor | None]]:
    """The rule's gradients, its δ for each use of a layer, and the weights' angles."""
    deltas: dict[Layer, list[Tensor]] = {}
    passes = rule.passes

    def listen(layer: Layer, _: Tensor, output: Tensor) -> Listener | None:
        return None if passes.is_looking else _keeping(deltas.setdefault(layer, []), output)

    layers = rule.plan.flow.called
    watcher = Watcher(layers, listen)
    try:
        with passes.probing(_inputs(watcher, layers)) as gradients:
            train()
            pairs = rule.state.weights_and_feedback()
            weight_angles = {layer: _angle(*pair) for layer, pair in pairs.items()}
    finally:
        watcher.remove()
    return gradients, deltas, weight_angles


def _keeping(uses: list[Tensor], output: Tensor) -> Listener:
    """A use that no signal reaches keeps its zeros, so that both passes line up."""
    uses.append(torch.zeros_like(output, memory_format=torch.contiguous_format))
    return uses[-1].copy_


def _inputs(watcher: Watcher, layers: list[Layer]) -> list[Tensor]:
    parameters = {p: None for layer in layers for p in layer.parameters() if p.requires_grad}
    return [*parameters, watcher.anchor]
