"""What one training pass costs, counted from the tensor operations of a real one.

A dispatch mode sees every operation of the forward and the backward pass, under any rule. From them
it adds up the products, follows each new tensor until it is freed, and notes what each result was
computed from. That last tells what the first block's gradient has had to wait for.

A second pass, on another number of samples, tells the activations from what has a weight's size:
only they grow with the batch. So a few samples are enough to count a batch of any size.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Flag, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.allocations import Allocations, dense, place_of, powers_of_growth
from fa_runner.graph.dataflow import Node, upstream
from fa_runner.hooks.attached import AttachedRule
from fa_runner.hooks.in_place import MOST_WAITING_BYTES
from fa_runner.layers.base import Layer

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


@dataclass(frozen=True)
class PassCost:
    flops: int  # for one sample
    activation_bytes: int  # for one sample
    peak_bytes: int  # of all that the pass allocates, for the whole batch
    allocations: int  # how many tensors it makes
    rule_bytes: int
    waits_for: str
    reached: set[Tensor]  # the weights that get a gradient


class _PassCounter(Allocations):
    def __init__(self, is_idle: Callable[[], bool]) -> None:
        super().__init__()
        self.flops = 0
        self.rule_bytes = 0
        self.gradient_origins: dict[Tensor, _Origin] = defaultdict(lambda: _NOTHING)  # by weight
        self._is_idle = is_idle
        self._origins: dict[int, _Origin] = defaultdict(lambda: _NOTHING)  # by storage
        self._waiting: list[Tensor] = []

    def mark(self, value: Any, origin: _Origin) -> None:
        self._origins |= dict.fromkeys(map(place_of, dense(value)), origin)

    def note(self, operator: Any, args: Any, given: list[Tensor], result: Any) -> None:
        if operator in _FLOPS and not self._is_idle():
            self.flops += _FLOPS[operator](args, result)
        name = operator.__name__
        if name.startswith("new_") or name.endswith("_like"):  # these read no values
            return
        origin = _joined([self._origin(tensor) for tensor in given])
        for tensor in dense(result):
            self._origins[place_of(tensor)] |= origin

    def forget(self, place: int) -> None:
        self._origins.pop(place, None)

    def note_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        self.gradient_origins[weight] |= _joined([self._origin(it) for it in dense(gradient)])

    def use_up(self, weight: Tensor, gradient: Tensor) -> None:
        """Holds a gradient as long as a step in place does."""
        self.note_gradient(weight, gradient)
        self._waiting.append(gradient)
        if sum(waiting.nbytes for waiting in self._waiting) >= MOST_WAITING_BYTES:
            self._waiting.clear()

    def _origin(self, tensor: Tensor) -> _Origin:
        return self._origins.get(place_of(tensor), _NOTHING)


def _joined(origins: list[_Origin]) -> _Origin:
    joined = _NOTHING
    for origin in origins:
        joined |= origin
    is_sent_down = _Origin.OUTPUT in joined and _Origin.LATER in origins
    return joined | _Origin.BACKWARD if is_sent_down else joined


def count_pass(
    rule: AttachedRule,
    pass_on: Callable[[int], Callable[[], object]],
    samples: int,
    batch_size: int,
    *,
    in_place: bool = False,
) -> PassCost:
    """The cost at `batch_size`, from passes on at most three or `samples`, which teach nothing.

    `pass_on(n)` gives a function that calls `rule.backward` on n samples.
    """
    other_samples = 3 if samples == 2 else 2
    other = _counted(rule, pass_on(other_samples), in_place)
    counter = _counted(rule, pass_on(samples), in_place)
    powers = powers_of_growth(counter.made, other.made, samples / other_samples)
    scale = batch_size / samples
    sizes = [made.size * scale**power for made, power in zip(counter.made, powers, strict=True)]
    activations = [size if power else 0 for size, power in zip(sizes, powers, strict=True)]
    further_sample = (counter.flops - other.flops) / (samples - other_samples)
    flops = counter.flops + further_sample * (batch_size - samples)
    return PassCost(
        flops=round(flops / batch_size),
        activation_bytes=round(counter.peak(activations) / batch_size),
        peak_bytes=counter.peak(sizes),
        allocations=len(counter.made),
        rule_bytes=counter.rule_bytes,
        waits_for=_waits_for(rule, counter.gradient_origins),
        reached=set(counter.gradient_origins),
    )


def _counted(rule: AttachedRule, train: Callable[[], object], in_place: bool) -> _PassCounter:
    passes = rule.passes
    counter = _PassCounter(lambda: passes.is_cutting)
    _, later = _first_block(rule)
    shared = rule.state.originals()  # a frozen weight in a head never has to be waited for
    weights = [weight for layer in later for weight in layer.parameters() if weight not in shared]
    counter.mark(weights, _Origin.LATER)
    marks = dict.fromkeys(later, _Origin.LATER)
    marks |= {
        layer: _Origin.OUTPUT for layer in rule.plan.layers if layer.name in rule.plan.output_layers
    }
    trained = [w for w in (*rule.model.parameters(), *rule.state.tensors()) if w.requires_grad]

    def mark_output(origin: _Origin, module: nn.Module, args: Any, output: Any) -> None:
        if not passes.is_cutting:
            counter.mark(output, origin)

    with ExitStack() as stack:
        for layer, origin in marks.items():
            hook = layer.module.register_forward_hook(partial(mark_output, origin), prepend=True)
            stack.enter_context(hook)
        use_up = counter.use_up if in_place else None
        gradients = stack.enter_context(passes.probing(trained, use_up=use_up))
        with _without_fused_recurrence(rule.model), counter:
            train()
        counter.rule_bytes = rule.state.held_bytes()
    while gradients:
        counter.note_gradient(*gradients.popitem())
    return counter


def _waits_for(rule: AttachedRule, gradient_origins: dict[Tensor, _Origin]) -> str:
    first, _ = _first_block(rule)
    origins = [gradient_origins.get(p, _NOTHING) for layer in first for p in layer.parameters()]
    if rule.traits.is_backprop and first[0].name not in rule.plan.output_layers:
        origins.append(_Origin.BACKWARD)
    waits = (name for kind, name in _WAITS.items() if any(kind in origin for origin in origins))
    longest = next(waits, None)
    if longest == "backward" or not _goes_back_in_time(rule):
        return longest or "nothing"
    return f"{longest}, back through time" if longest else "back through time"


def _goes_back_in_time(rule: AttachedRule) -> bool:
    """Whether a tap's signal reaches earlier steps of its block, since no tap stands between."""
    flow = rule.plan.flow
    taps = {tap.name for tap in rule.plan.taps}

    def is_tap(node: Node) -> bool:
        return node.port is not None and node.port.name in taps

    for tap in rule.plan.taps:
        block = upstream(flow.visits(tap.name)[-1:], is_tap)
        calls = [node for node in block if node.layer]
        layers = {node.layer for node in calls if node.layer}
        if not any(p.requires_grad for layer in layers for p in layer.parameters()):
            continue
        if tap.over_time and len(calls) > len(layers):
            return True
        # A recurrent layer reads its own earlier output.
        for node in calls if len(calls) > len(layers) else ():
            if any(earlier.layer is node.layer for earlier in upstream([node], is_tap)):
                return True
        # A spiking neuron's potential follows from its earlier one.
        for node in block & flow.thresholded:
            if upstream([node], lambda it: is_tap(it) or it.weighted) & flow.thresholded:
                return True
    return False


def _first_block(rule: AttachedRule) -> tuple[list[Layer], list[Layer]]:
    """The layers from the lowest trained one to its tap, or else it alone; and the hidden rest."""
    taps = {tap.name for tap in rule.plan.taps}
    first = list[Layer]()
    trained = [ly for ly in rule.plan.flow.called if any(p.requires_grad for p in ly.parameters())]
    for node in rule.plan.flow.nodes:
        if first and node.port and node.port.name in taps:
            break
        if node.layer and (first or node.layer in trained):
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
