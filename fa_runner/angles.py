"""How far a rule's updates point from backprop's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fa_runner.graph.dataflow import downstream, upstream
from fa_runner.hooks.attached import AttachedRule, require_attached
from fa_runner.hooks.passes import NOTHING
from fa_runner.layers.base import Layer
from fa_runner.layers.linear import Linear
from fa_runner.layers.watch import Listener, Watcher


class Preconditioner(Protocol):
    def precondition(self, gradients: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]: ...


def alignment(
    rule: AttachedRule,
    loss_fn: Callable[[Any, Tensor], Tensor],
    inputs: Any,
    targets: Tensor,
    *,
    indices: Tensor | Sequence[int] | None = None,
    mask: Tensor | None = None,
    preconditioner: Preconditioner | None = None,
) -> dict[str, dict[str, float | None]]:
    """Each layer's angles to backprop on one batch, in degrees; None where there is no angle.

    "gradient" compares the weight gradients, "delta" the gradients at the layer's output, and
    "weight" the weights with the feedback. A `preconditioner` adds "preconditioned": the rule's
    gradient after it, against backprop's plain one. Training is not disturbed in any way.
    """
    require_attached(rule, "alignment")
    state = rule.board.state
    known = next((g for g in (state.offered, state.taken) if g.targets is targets), NOTHING)
    indices = known.indices if indices is None else indices
    mask = known.mask if mask is None else mask

    def train() -> object:
        return rule.backward(loss_fn, inputs, targets, indices, mask=mask)

    gradients, deltas, weight_angles = _measure(rule, train)
    with rule.paused():
        true_gradients, true_deltas, _ = _measure(rule, train)
    preconditioned = preconditioner.precondition(gradients) if preconditioner else None
    angles = {}
    for layer in rule.plan.flow.called:
        true_gradient = _of_weight(layer, true_gradients)
        angles[layer.name] = {
            "gradient": angle(_of_weight(layer, gradients), true_gradient),
            "delta": angle(deltas.get(layer), true_deltas.get(layer)),
            "weight": weight_angles.get(layer),
        }
        if preconditioned is not None:
            after = _of_weight(layer, preconditioned)
            angles[layer.name]["preconditioned"] = angle(after, true_gradient)
    return angles


def _of_weight(layer: Layer, gradients: Mapping[Tensor, Tensor]) -> Tensor | None:
    """A computed weight is updated through all of its parameters together."""
    parts = [gradients[p].flatten() for p in layer.weight_parameters() if p in gradients]
    return torch.cat(parts) if parts else None


def angle(first: Tensor | None, second: Tensor | None) -> float | None:
    if first is None or second is None or first.shape != second.shape:
        return None
    dtype = torch.promote_types(first.dtype, torch.float32)
    a, b = (_direction(tensor.detach().to(dtype)) for tensor in (first, second))
    # Exact near 0° and 180°, where an arc cosine loses half of its digits.
    degrees = (2 * torch.atan2(_length(a - b), _length(a + b))).rad2deg()
    return float(degrees) if degrees.isfinite() else None


def _direction(tensor: Tensor) -> Tensor:
    tensor = tensor / tensor.abs().max()  # so that no square underflows; NaN for a zero vector
    return tensor.div_(_length(tensor))


def _length(tensor: Tensor) -> Tensor:
    return tensor.square().sum().sqrt()


def _measure(
    rule: AttachedRule, train: Callable[[], object]
) -> tuple[dict[Tensor, Tensor], dict[Layer, Tensor], dict[Layer, float | None]]:
    deltas: dict[Layer, list[Tensor]] = {}
    state = rule.board.state

    def listen(layer: Layer, _: Tensor, output: Tensor) -> Listener | None:
        if state.observing:
            return None
        # A use that no signal reaches keeps its zeros, so that both passes line up.
        delta = torch.zeros_like(output, memory_format=torch.contiguous_format)
        deltas.setdefault(layer, []).append(delta.view(-1))
        return delta.copy_

    layers = rule.plan.flow.called
    parameters = list({p: None for ly in layers for p in ly.parameters() if p.requires_grad})
    watcher = Watcher(layers, listen)
    try:
        with rule.probing([*parameters, watcher.anchor]) as gradients:
            train()
            weight_angles = {} if state.paused else _weight_angles(rule)
    finally:
        watcher.remove()
    return gradients, {layer: torch.cat(uses) for layer, uses in deltas.items()}, weight_angles


def _weight_angles(rule: AttachedRule) -> dict[Layer, float | None]:
    feedback = rule.circuit.feedback
    by_weight = {link.layer.weight_identity: link for link in rule.circuit.links if link.layer}
    angles = {
        layer: angle(layer.weight, by_weight[layer.weight_identity].effective())
        for layer in rule.plan.layers
        if layer.weight_identity in by_weight and layer.name in feedback
    }
    tapped = rule.plan.tapped_nodes()
    for node in rule.plan.flow.nodes:
        if not isinstance(node.layer, Linear) or node.layer in angles:
            continue
        # W_l against B_lᵀ B_(l−1), for a layer that stands alone between two taps.
        below, above = (
            [
                n
                for n in walk([node], lambda n: n.weighted or n in tapped)
                if n.weighted or n in tapped
            ]
            for walk in (upstream, downstream)
        )
        if len(below) != 1 or len(above) > 1 or any(n not in tapped for n in below + above):
            continue
        if any(tapped[n].name not in feedback for n in below + above):
            continue
        lower = feedback[tapped[below[0]].name].effective().flatten(1)
        if above:
            product = feedback[tapped[above[0]].name].effective().flatten(1).T @ lower
        else:
            product = getattr(rule.plan.taps[tapped[below[0]]], "output_sign", 1) * lower
        angles[node.layer] = angle(node.layer.as_matrix(node.layer.weight)[0], product)
    return angles
