"""How far a rule's updates point from backprop's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from fa_runner.graph.dataflow import downstream, upstream
from fa_runner.hooks.attached import AttachedRule
from fa_runner.layers import calls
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
    preconditioner: Preconditioner | None = None,
) -> dict[str, dict[str, float | None]]:
    """Each layer's angles to backprop on one batch, in degrees; None where there is no angle.

    "gradient" compares the weight gradients, "delta" the gradients at the layer's output, and
    "weight" the weights with the feedback. A `preconditioner` adds "preconditioned": the rule's
    gradient after it, against backprop's plain one. Training is not disturbed in any way.
    """
    if indices is None:
        indices = _known_indices(rule, targets)
    with _probing(rule):
        rule.set_targets(targets, indices=indices)
        gradients, deltas = _measure(rule, loss_fn, inputs, targets)
        weight_angles = _weight_angles(rule)
        with rule.paused():
            true_gradients, true_deltas = _measure(rule, loss_fn, inputs, targets)
    preconditioned = preconditioner.precondition(gradients) if preconditioner else None
    angles = {}
    for layer in rule.plan.flow.called:
        true_gradient = true_gradients.get(layer.weight)
        angles[layer.name] = {
            "gradient": angle(gradients.get(layer.weight), true_gradient),
            "delta": angle(deltas.get(layer), true_deltas.get(layer)),
            "weight": weight_angles.get(layer),
        }
        if preconditioned is not None:
            after = preconditioned.get(layer.weight)
            angles[layer.name]["preconditioned"] = angle(after, true_gradient)
    return angles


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


def _known_indices(rule: AttachedRule, targets: Tensor) -> Tensor | None:
    """Those that `set_targets` was given with this very batch."""
    offers = (rule.passes.offered, rule.passes.taken)
    return next((offer[1] for offer in offers if offer and offer[0] is targets), None)


@contextmanager
def _probing(rule: AttachedRule) -> Iterator[None]:
    passes, state = dict(vars(rule.passes)), {k: v.clone() for k, v in rule.state_dict().items()}
    rule.passes.probing, rule.passes.loss_scale = True, 1.0
    try:
        with torch.enable_grad():
            yield
    finally:
        vars(rule.passes).update(passes)
        rule.load_state_dict(state)


def _measure(
    rule: AttachedRule, loss_fn: Callable[[Any, Tensor], Tensor], inputs: Any, targets: Tensor
) -> tuple[dict[Tensor, Tensor], dict[Layer, Tensor]]:
    deltas: dict[Layer, list[Tensor]] = {}

    def listen(layer: Layer, _: Tensor, output: Tensor) -> Listener:
        # A use that no signal reaches keeps its zeros, so that both passes line up.
        delta = torch.zeros_like(output, memory_format=torch.contiguous_format)
        deltas.setdefault(layer, []).append(delta.view(-1))
        return delta.copy_

    layers = rule.plan.flow.called
    parameters = list({p: None for ly in layers for p in ly.parameters() if p.requires_grad})
    watcher = Watcher(layers, listen)
    try:
        # Restoring the random streams gives both passes the same dropout masks.
        with calls.untouched(rule.model):
            args, kwargs = calls.as_arguments(inputs)
            loss = loss_fn(rule.model(*args, **kwargs), targets)
            *found, _ = torch.autograd.grad(loss, [*parameters, watcher.anchor], allow_unused=True)
    finally:
        watcher.remove()
    gradients = {p: g for p, g in zip(parameters, found, strict=True) if g is not None}
    return gradients, {layer: torch.cat(uses) for layer, uses in deltas.items()}


def _weight_angles(rule: AttachedRule) -> dict[Layer, float | None]:
    angles = {
        path.layer: angle(path.layer.weight, path.feedback.effective())
        for path in rule.circuit.layerwise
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
        lower = rule.circuit.feedback[tapped[below[0]].name].effective().flatten(1)
        if above:
            product = rule.circuit.feedback[tapped[above[0]].name].effective().flatten(1).T @ lower
        else:
            product = rule.plan.taps[tapped[below[0]]].output_sign * lower
        angles[node.layer] = angle(node.layer.as_matrix(node.layer.weight)[0], product)
    return angles
