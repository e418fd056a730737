"""Refusing a gradient that backprop has made outside the rule's passes.

A traced or exported copy of the model, or a function such as `F.linear(x, model.fc.weight)`, shares
the weights and has none of the hooks. So when a weight's gradient arrives, the part of the loss's
graph that no call of the model has made is searched. A penalty there combines weights with each
other, or with a vector. A pass applies them to data.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_runner.graph.operations import CUSTOM, LOOKUPS, MIXING, PRODUCTS, operation_of
from fa_runner.hooks.passes import Maker
from fa_runner.hooks.path import Board
from fa_runner.torch_compat import backward_number, backward_roots, output_shape, serial_number

_COMPILED = f"{CUSTOM}CompiledFunctionBackward"


class _Value(NamedTuple):
    """What a node's result is made of."""

    weights: frozenset[Tensor] = frozenset()
    is_activation: bool = False  # a weight has been applied to data
    is_seen: bool = False  # in a call of the model


_CONSTANT, _SEEN = _Value(), _Value(is_activation=True, is_seen=True)


class UnseenPassGuard:
    def __init__(self, board: Board) -> None:
        plan, self._state = board.plan, board.state
        self._name = plan.assignment.default.name
        idle = all(rule.transports or rule.freezes for rule in plan.assignment.rules())
        layers = [] if idle else plan.detached_layers()
        self._weights = list({p: None for layer in layers for p in layer.weight_parameters()})
        self._handles: list[Any] = []
        self._hooked_as = self._searched = -1

    def install(self) -> list[Any]:
        self._hooked_as = id(self)
        trained = (weight for weight in self._weights if weight.requires_grad)
        self._handles = [weight.register_hook(self._at_gradient) for weight in trained]
        return [self]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def follow_copy(self) -> None:
        """A deep copy of a tensor has none of its hooks."""
        if self._handles and self._hooked_as != id(self):
            self.install()

    def _at_gradient(self, gradient: Tensor) -> None:
        state = self._state
        if self._searched == backward_number() or state.open or state.paused or state.probing:
            return
        if torch.compiler.is_compiling():
            return
        self._searched = backward_number()
        sources, seen = self._unseen_part()
        operations = {node: operation_of(node) for node in sources}
        if any(map(_may_mix, operations.values())) and self._has_pass(sources, operations, seen):
            raise RuntimeError(
                f"A gradient came from a pass that {self._name} did not see, so it is backprop's. "
                "A traced, scripted or exported copy of the model has no hooks, nor has a function "
                "of its weights. Call model(x); or if backprop is meant, use rule.paused()."
            )

    def _unseen_part(self) -> tuple[dict[Any, list[Any]], set[Any]]:
        """Each of its nodes with their sources, and the nodes of the model's that it reads."""
        sources: dict[Any, list[Any]] = {}
        seen, pending = set(), backward_roots()
        while pending:
            node = pending.pop()
            if node in sources or node in seen:
                continue
            maker = self._state.makers.of(node)
            if maker is Maker.OBSERVATION:
                raise RuntimeError(
                    f"{self._name} sends a gradient through network.observe, which has no taps, so "
                    "it is backprop's. Learn from network.run, and detach what was observed."
                )
            below = [] if maker is Maker.MODEL else [s for s, _ in node.next_functions if s]
            if maker is None and not (self._state.compiled and operation_of(node) == _COMPILED):
                sources[node] = below
            else:
                seen.add(node)
            pending += below
        return sources, seen

    def _has_pass(
        self, sources: dict[Any, list[Any]], operations: dict[Any, str], seen: set[Any]
    ) -> bool:
        guarded, values = set(self._weights), dict.fromkeys(seen, _SEEN)
        for node in (node for node in sources if hasattr(node, "variable")):
            weight = node.variable
            values[node] = _Value(frozenset([weight])) if weight in guarded else _CONSTANT
        # Between compiled graphs a rule's own nodes are unmarked, and only a weight's use tells.
        strict = not self._state.compiled
        for node in sorted(sources.keys() - values.keys(), key=serial_number):
            operands = [values.get(source, _CONSTANT) for source in sources[node]]
            active = [value for value in operands if value.is_activation]
            bare = [value.weights for value in operands if value.weights and value not in active]
            weights = frozenset[Tensor]().union(*(value.weights for value in operands))
            operation, sides = operations[node], [n for n in output_shape(node) if n > 1]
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
