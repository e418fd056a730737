"""What one training pass costs, counted from the tensor operations of a real one.

A dispatch mode sees every operation of the forward and the backward pass, under any rule. From them
it adds up the products, follows each new tensor until it is freed, and notes what each result was
computed from. That last tells what the first block's gradient has had to wait for.
"""

import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Flag, auto
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.hooks.attached import AttachedRule
from fa_runner.layers.base import Layer
from fa_runner.layers.calls import tensors_in
from fa_runner.torch_compat import TorchDispatchMode

aten = torch.ops.aten


def _product(first: Tensor, second: Tensor, *_: Any) -> int:
    return 2 * first.numel() * (second.shape[-1] if second.ndim > 1 else 1)


def _convolution(inputs: Tensor, weight: Tensor, output: Tensor, is_transposed: bool) -> int:
    places = inputs if is_transposed else output
    return 2 * weight.numel() * places.numel() // places.shape[1]


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> int:
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])


# From an operator's arguments and its result. torch's `flop_registry` lacks the CPU's attention and
# products with vectors, and ignores a convolution's groups in the gradient of its weight.
_FLOPS: dict[Any, Callable[[Any, Any], int]] = {
    **dict.fromkeys([aten.mm, aten.bmm, aten.mv, aten.dot], lambda a, _: _product(*a)),
    **dict.fromkeys([aten.addmm, aten.baddbmm, aten.addmv], lambda a, _: _product(*a[1:])),
    **dict.fromkeys([aten.addmm_, aten.baddbmm_], lambda a, _: _product(*a[1:])),
    aten.convolution: lambda a, result: _convolution(a[0], a[1], result, a[6]),
    aten.convolution_backward: lambda a, _: _convolution(a[1], a[2], a[0], a[7]) * sum(a[10][:2]),
    aten._scaled_dot_product_flash_attention_for_cpu: lambda a, _: _attention(*a),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda a, _: 2 * _attention(*a[1:]),
}


class _Origin(Flag):
    """What a tensor's values depend on."""

    LATER = auto()  # a weight or an activity of a hidden layer above the first block
    OUTPUT = auto()  # the logits
    BACKWARD = auto()  # something of the logits that has then met such a layer


_NOTHING = _Origin(0)
# The longest wait comes first.
_WAITS = {_Origin.BACKWARD: "backward", _Origin.OUTPUT: "output", _Origin.LATER: "later layers"}


class PassCounter(TorchDispatchMode):
    """Tensors with as many entries as one of the `weights` count as weights, not as activations."""

    def __init__(self, weights: Iterable[Tensor], is_idle: Callable[[], bool] = bool) -> None:
        super().__init__()
        self.flops = self.peak_bytes = self._held_bytes = 0
        self._weight_sizes = {weight.numel() for weight in weights}
        self._is_idle = is_idle
        self._origins: dict[int, _Origin] = defaultdict(lambda: _NOTHING)  # by storage

    def origin(self, tensor: Tensor) -> _Origin:
        return self._origins.get(_place(tensor), _NOTHING)

    def mark(self, value: Any, origin: _Origin) -> None:
        self._origins |= dict.fromkeys(map(_place, _dense(value)), origin)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operator = func.overloadpacket
        given = _dense((args, kwargs))
        is_counted = not self._is_idle()
        if is_counted and operator in _FLOPS:
            self.flops += _FLOPS[operator](args, result)
        name = operator.__name__
        known = set(map(_place, given))
        reads_values = not (name.startswith("new_") or name.endswith("_like"))
        origin = _joined([self.origin(tensor) for tensor in given] * reads_values)
        for tensor in _dense(result):
            if _place(tensor) not in known:
                self._follow(tensor)
            self._origins[_place(tensor)] |= origin
        return result

    def _follow(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        size = storage.nbytes() * (tensor.numel() not in self._weight_sizes)
        self._held_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._held_bytes)
        weakref.finalize(storage, self._release, _place(tensor), size)

    def _release(self, place: int, size: int) -> None:
        self._held_bytes -= size
        self._origins.pop(place, None)


def _dense(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.layout == torch.strided]


def _place(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


def _joined(origins: list[_Origin]) -> _Origin:
    joined = _NOTHING
    for origin in origins:
        joined |= origin
    is_sent_down = _Origin.OUTPUT in joined and _Origin.LATER in origins
    return joined | _Origin.BACKWARD if is_sent_down else joined


def distinct_batch_size(rule: AttachedRule, wanted: int, available: int) -> int:
    """A size near `wanted` that divides no weight's, so that no activation passes for a weight."""
    sizes = {tensor.numel() for tensor in _weights(rule)}
    candidates = itertools.chain(range(wanted, 1, -1), range(wanted + 1, available + 1))
    return next((n for n in candidates if all(size % n for size in sizes)), wanted)


def count_cost(rule: AttachedRule, train: Callable[[], object], samples: int) -> dict[str, Any]:
    """`train` calls `rule.backward` on so many samples. Nothing is learned from that pass."""
    weights = _weights(rule)
    passes = rule.passes
    counter = PassCounter(weights, lambda: passes.is_cutting)
    first, later = _first_block(rule)
    counter.mark([layer.parameters() for layer in later], _Origin.LATER)
    marks = dict.fromkeys(later, _Origin.LATER)
    marks |= {
        layer: _Origin.OUTPUT for layer in rule.plan.layers if layer.name in rule.plan.output_layers
    }
    with ExitStack() as stack:
        for layer, origin in marks.items():
            hook = layer.module.register_forward_hook(
                lambda _, __, output, origin=origin: counter.mark(output, origin), prepend=True
            )
            stack.enter_context(hook)
        gradients = stack.enter_context(
            rule.passes.probing([w for w in weights if w.requires_grad])
        )
        with _without_fused_recurrence(rule.model), counter:
            train()
        rule_bytes = rule.state.held_bytes()
    signals = (gradients[p] for layer in first for p in layer.parameters() if p in gradients)
    origins = [counter.origin(gradient) for gradient in signals]
    if rule.traits.is_backprop and first[0].name not in rule.plan.output_layers:
        origins.append(_Origin.BACKWARD)
    waits = (name for kind, name in _WAITS.items() if any(kind in origin for origin in origins))
    return {
        "flops": round(counter.flops / samples),
        "activation_bytes": round(counter.peak_bytes / samples),
        "rule_bytes": rule_bytes,
        "waits_for": next(waits, "nothing"),
    }


def _weights(rule: AttachedRule) -> list[Tensor]:
    return [*rule.model.parameters(), *rule.model.buffers(), *rule.state.tensors()]


def _first_block(rule: AttachedRule) -> tuple[list[Layer], list[Layer]]:
    """The lowest trained layers up to their tap, or else the lowest alone; and the hidden rest."""
    taps = {tap.name for tap in rule.plan.taps}
    first = list[Layer]()
    trained = [ly for ly in rule.plan.flow.called if any(p.requires_grad for p in ly.parameters())]
    for node in rule.plan.flow.nodes:
        if first and node.port and node.port.name in taps:
            break
        if node.layer and node.layer in trained:
            first.append(node.layer)
    else:
        first = trained[:1] or rule.plan.flow.called[-1:]
    above = rule.plan.flow.called[rule.plan.flow.called.index(first[0]) :]
    return first, [ly for ly in above if ly not in first and ly.name not in rule.plan.output_layers]


@contextmanager
def _without_fused_recurrence(model: nn.Module) -> Iterator[None]:
    """oneDNN's kernel hides its products, and only some machines have it."""
    backend: Any = torch.backends.mkldnn
    was_enabled = backend.enabled
    backend.enabled = was_enabled and not any(isinstance(m, nn.RNNBase) for m in model.modules())
    try:
        yield
    finally:
        backend.enabled = was_enabled
