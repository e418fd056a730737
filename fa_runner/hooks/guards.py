"""Errors in place of a gradient that would be backprop's in silence.

The plan holds for the model that the dry run saw, and for calls that meet the hooks. A module that
is added later would get backprop, which `ModelChangeGuard` refuses. So would an exported copy of
the model, or `F.linear(x, model.fc.weight)` in a loss: they share the weights and have no hooks.
When a weight's gradient arrives, `UnseenPassGuard` therefore searches the part of the loss's graph
that no call of the model has made. A weight penalty there is fine; a weight applied to data is not.
`refusing` marks a tensor so that only a backward pass that really goes through it raises.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_runner import torch_compat
from fa_runner.errors import accept_backprop
from fa_runner.graph.dataflow import CUSTOM, LOOKUPS, MIXING, PRODUCTS, operation_of
from fa_runner.hooks.context import Context
from fa_runner.hooks.state import Maker, Phase
from fa_runner.hooks.weight_hooks import WeightHooks
from fa_runner.layers.calls import alias, tensors_in

SHARDED = (
    "FSDP is not supported: it replaces the weights that the rule has to see. "
    "Use DistributedDataParallel."
)


class ModelChangeGuard:
    def __init__(self, context: Context) -> None:
        model = context.model
        plan = context.plan
        self._state = context.state
        self._modules = [
            (n, m, type(m), dict(torch_compat.children(m))) for n, m in model.named_modules()
        ]
        read = {name for node in plan.flow.nodes for name in node.reads}
        accounted = {parameter for name, parameter in model.named_parameters() if name in read}
        detached = plan.detached_layers()
        self._layers = [ly for ly in detached if accounted.isdisjoint(ly.weight_parameters())]
        trained = (ly for ly in plan.layers if ly not in plan.flow.called and plan.taps)
        self._unplanned = [
            layer for layer in trained if not plan.assignment[layer.name].is_layerwise
        ]
        self._is_backprop = plan.assignment.is_backprop

    def begin_pass(self) -> None:
        for name, module, kind, known in self._modules:
            unchanged = torch_compat.children(module) == known
            if unchanged and type(module) is kind and name:
                continue
            suspects = [module] if unchanged else module.modules()
            if not self._is_backprop and any(map(torch_compat.is_sharded, suspects)):
                raise RuntimeError(SHARDED)
            if not unchanged:
                raise RuntimeError(
                    f"The modules of {repr(name) if name else 'the model'} have changed since the "
                    "rule was attached, and new ones would get backprop. Call rule.remove() and "
                    "attach again."
                )

    def end_pass(self, output: Any) -> None:
        called = self._state.latest.called
        if late := [ly for ly in self._unplanned if ly in called and ly.weight.requires_grad]:
            reached = _leaves(output)
            for layer in (layer for layer in late if layer.weight not in reached):
                raise RuntimeError(
                    f"No signal reaches '{layer.name}', which the example did not use. Attach the "
                    "rule with an example that does."
                )
        idle = {
            p: ly.name for ly in self._layers if ly not in called for p in ly.weight_parameters()
        }
        if not idle:
            return
        for layer in called:
            for parameter in layer.weight_parameters():
                idle.pop(parameter, None)
        for weight in _leaves(output) & idle.keys():
            raise RuntimeError(
                f"The weight of '{idle[weight]}' was used without calling that layer, so backprop "
                f"would pass through it. {accept_backprop([idle[weight]])}."
            )


def _leaves(output: Any) -> set[Tensor]:
    seen: set[Any] = set()
    pending: list[Any] = [tensor.grad_fn for tensor in tensors_in(output)]
    while pending:
        function = pending.pop()
        if function is not None and function not in seen:
            seen.add(function)
            pending += [source for source, _ in function.next_functions]
    return {function.variable for function in seen if hasattr(function, "variable")}


_COMPILED = f"{CUSTOM}CompiledFunctionBackward"


class _Value(NamedTuple):
    """What a node's result is made of."""

    weights: frozenset[Tensor] = frozenset()
    is_activation: bool = False  # a weight has been applied to data
    is_seen: bool = False  # in a call of the model


_CONSTANT = _Value()
_SEEN = _Value(is_activation=True, is_seen=True)


class UnseenPassGuard(WeightHooks):
    def __init__(self, context: Context) -> None:
        super().__init__()
        plan = context.plan
        self._state = context.state
        self._context = context
        self._name = plan.assignment.default.name
        idle = all(rule.uses_transposed_weights or rule.freezes for rule in plan.assignment.rules())
        layers = [] if idle else plan.detached_layers()
        self._weights = list({p: None for layer in layers for p in layer.weight_parameters()})
        self._searched = -1

    def install(self) -> list[Any]:
        return self._install_on(self._weights)

    def _hook(self, weight: Tensor) -> Any:
        return weight.register_hook(self._at_gradient)

    def _at_gradient(self, gradient: Tensor) -> None:
        if self._searched == torch_compat.backward_number():
            return
        state = self._state
        if state.phase is not Phase.IDLE or state.probing or torch.compiler.is_compiling():
            return
        self._searched = torch_compat.backward_number()
        sources, seen = self._unseen_part()
        operations = {node: operation_of(node) for node in sources}
        if any(map(_may_mix, operations.values())) and self._has_pass(sources, operations, seen):
            raise RuntimeError(
                f"A gradient came from a pass that {self._name} did not see, so it is backprop's. "
                "A traced, scripted or exported copy of the model has no hooks, nor has a function "
                "of its weights. Call model(x); or if backprop is meant, use rule.paused()."
            )

    def _unseen_part(self) -> tuple[dict[Any, list[Any]], set[Any]]:
        """The nodes made outside the model, with their sources; and the model's that they read."""
        sources: dict[Any, list[Any]] = {}
        seen = set()
        pending = torch_compat.backward_roots()
        while pending:
            node = pending.pop()
            if node in sources or node in seen:
                continue
            maker = self._context.makers.of(node)
            if maker is Maker.OBSERVATION:
                raise RuntimeError(
                    f"{self._name} sends a gradient through network.observe, which has no taps, so "
                    "it is backprop's. Learn from network.run, and detach what was observed."
                )
            below = [] if maker is Maker.MODEL else [s for s, _ in node.next_functions if s]
            if maker is None and not (self._context.compiled and operation_of(node) == _COMPILED):
                sources[node] = below
            else:
                seen.add(node)
            pending += below
        return sources, seen

    def _has_pass(
        self, sources: dict[Any, list[Any]], operations: dict[Any, str], seen: set[Any]
    ) -> bool:
        guarded = set(self._weights)
        values = dict.fromkeys(seen, _SEEN)
        for node in (node for node in sources if hasattr(node, "variable")):
            weight = node.variable
            values[node] = _Value(frozenset([weight])) if weight in guarded else _CONSTANT
        # Compiling hides who made a node, so then only a signal through a weight is proof.
        strict = not self._context.compiled
        for node in sorted(sources.keys() - values.keys(), key=torch_compat.serial_number):
            operands = [values.get(source, _CONSTANT) for source in sources[node]]
            active = [value for value in operands if value.is_activation]
            bare = [value.weights for value in operands if value.weights and value not in active]
            weights = frozenset[Tensor]().union(*(value.weights for value in operands))
            operation = operations[node]
            sides = [n for n in torch_compat.output_shape(node) if n > 1]
            applies = operation in LOOKUPS or (operation in PRODUCTS and len(bare) == 1)
            if _may_mix(operation):
                unseen = strict and any(not value.is_seen for value in active)
                if active and not weights <= frozenset().union(*(v.weights for v in active)):
                    return True  # a signal passes a transposed weight
                if unseen and not bare and math.prod(sides) > 1:
                    return True  # or a frozen one
                if strict and operation not in PRODUCTS and len(weights) > 1:
                    return True  # a fused or scripted part of a network
                if strict and applies and not seen and len(sides) > 1:
                    return True  # a layer, in a loss that no call of the model has a part in
            if active or applies:
                values[node] = _Value(
                    weights, True, bool(active) and all(v.is_seen for v in active)
                )
            else:  # a weight that is reduced to a vector no longer mixes features
                values[node] = _Value(weights) if len(sides) > 1 else _CONSTANT
        return False


def _may_mix(operation: str) -> bool:
    return operation in MIXING or operation.startswith((CUSTOM, "CppFunction"))


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, message: str) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        raise RuntimeError(ctx.message)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *others: Tensor) -> Tensor:
        ctx.others = len(others)
        return alias(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.others


@torch.compiler.disable
def refusing(tensor: Tensor, message: str) -> Tensor:
    """The same values, through which no gradient may pass."""
    return _Refusal.apply(tensor, message) if tensor.is_floating_point() else tensor


@torch.compiler.disable
def refusing_inputs(output: Tensor, inputs: tuple[Tensor, ...], message: str) -> Tensor:
    """The same output. A backward pass from it raises if it is meant to reach these inputs."""
    if not output.is_floating_point():
        return output
    return _Tie.apply(output, *(refusing(tensor, message) for tensor in inputs))


def refuse_second_derivative(name: str) -> None:
    """Raises in a backward pass that builds a graph, as with `create_graph=True`."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise RuntimeError(
            f"{name}'s signal is no derivative, so the rule has no second one (create_graph=True). "
            "Compute a gradient penalty, and its backward pass, under rule.paused()."
        )
