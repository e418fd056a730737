"""Noticing when the model stops being the one that the dry run saw."""

from typing import Any

from torch import Tensor, nn

from fa_runner.hooks.layerwise import Cut
from fa_runner.layers.calls import tensors_in
from fa_runner.planning.plan import Plan


class Guards:
    def __init__(self, model: nn.Module, plan: Plan, cuts: list[Cut]) -> None:
        self._children = [(n, m, dict(m._modules)) for n, m in model.named_modules() if m._modules]
        read = {name for node in plan.flow.nodes for name in node.reads}
        accounted = {parameter for name, parameter in model.named_parameters() if name in read}
        self._cuts = [cut for cut in cuts if cut.layer.weight not in accounted]

    def begin_pass(self) -> None:
        for name, module, children in self._children:
            if module._modules != children:
                raise RuntimeError(
                    f"The modules of {repr(name) if name else 'the model'} have changed since the "
                    "rule was attached, and new ones would get backprop. Call rule.remove() and "
                    "attach again."
                )
        for cut in self._cuts:
            cut.was_called = False

    def end_pass(self, output: Any) -> None:
        idle = {cut.layer.weight: cut.layer.name for cut in self._cuts if not cut.was_called}
        if not idle:
            return
        for cut in self._cuts:
            if cut.was_called:
                idle.pop(cut.layer.weight, None)
        for weight in _leaves(output) & idle.keys():
            raise RuntimeError(
                f"The weight of '{idle[weight]}' was used without calling that layer, so backprop "
                f"would pass through it. Accept that with backprop=['{idle[weight]}']."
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
