"""Noticing when the model stops being the one that the dry run saw."""

from typing import Any

from torch import Tensor

from fa_runner.hooks.path import Board
from fa_runner.layers.advice import accept_backprop
from fa_runner.layers.calls import tensors_in
from fa_runner.torch_compat import children, is_sharded

SHARDED = (
    "FSDP is not supported: it replaces the weights that the rule has to see. "
    "Use DistributedDataParallel."
)


class Guards:
    def __init__(self, board: Board) -> None:
        model, plan, self._state = board.model, board.plan, board.state
        self._modules = [(n, m, type(m), dict(children(m))) for n, m in model.named_modules()]
        read = {name for node in plan.flow.nodes for name in node.reads}
        accounted = {parameter for name, parameter in model.named_parameters() if name in read}
        self._layers = [
            layer
            for layer in plan.detached_layers()
            if accounted.isdisjoint(layer.weight_parameters())
        ]
        trained = (ly for ly in plan.layers if ly not in plan.flow.called and plan.taps)
        self._unplanned = [layer for layer in trained if not plan.assignment[layer.name].relays]
        self._is_backprop = plan.assignment.is_backprop

    def begin_pass(self) -> None:
        for name, module, kind, known in self._modules:
            unchanged = children(module) == known
            if unchanged and type(module) is kind and name:
                continue
            suspects = [module] if unchanged else module.modules()
            if not self._is_backprop and any(map(is_sharded, suspects)):
                raise RuntimeError(SHARDED)
            if not unchanged:
                raise RuntimeError(
                    f"The modules of {repr(name) if name else 'the model'} have changed since the "
                    "rule was attached, and new ones would get backprop. Call rule.remove() and "
                    "attach again."
                )

    def end_pass(self, output: Any) -> None:
        called = self._state.called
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
