"""Naming, while the dry run goes on, the calls of functions after which a hook can stand."""

from collections import Counter
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from fa_runner.graph.dataflow import Call, Node, Port
from fa_runner.graph.operations import THINNING_FUNCTIONS, is_passive, operation_of
from fa_runner.layers.calls import function_name
from fa_runner.layers.origins import Frame, common_start
from fa_runner.torch_compat import is_view


class CallSearch:
    def __init__(self) -> None:
        self._after: str | None = None
        self._stack: tuple[Frame, ...] = ()  # at the last return
        self._anchors: dict[str, dict[nn.Module, None]] = {}
        self._visits, self._ordinals = Counter[str](), Counter[str]()
        self._nodes: list[Node] = []

    def returned(self, name: str, module: nn.Module, stack: tuple[Frame, ...]) -> None:
        self._after, self._stack = name, stack
        self._anchors.setdefault(name, {})[module] = None
        self._visits[name] += 1
        self._ordinals.clear()

    def called(self, func: Any, result: object, stack: tuple[Frame, ...]) -> Node | None:
        """The node of a port at this result, if a tap could have a use for one."""
        function = function_name(func)
        self._ordinals[function] += 1
        if self._after is None or not isinstance(result, Tensor) or result.grad_fn is None:
            return None
        operation = operation_of(result.grad_fn)
        inputs = sum(source is not None for source, _ in result.grad_fn.next_functions)
        # Instance norm ends in a view.
        wanted = function in THINNING_FUNCTIONS or function == "instance_norm"
        if not wanted and (is_passive(operation, inputs) or is_view(result)):
            return None
        return self.node(function, result, stack)

    def node(self, function: str | None, result: Tensor, stack: tuple[Frame, ...]) -> Node:
        assert self._after is not None
        shared = common_start([self._stack, stack])
        entered = tuple(name for name, _ in stack[len(shared) :])
        visit, ordinal = self._visits[self._after], self._ordinals[function or ""]
        call = Call(self._after, (), visit, 0, function, ordinal, entered, False)
        self._nodes.append(Node("port", port=Port.at(result, shared[-1][0], call=call)))
        return self._nodes[-1]

    def finish(self, lengths: set[int]) -> None:
        """`lengths` are the sizes that the example's sequences may have."""
        for node in self._nodes:
            assert node.port and node.port.call
            after = node.port.call.after
            visits, anchors = self._visits[after], tuple(self._anchors[after])
            stepwise = visits > 1 and visits in lengths
            call = replace(node.port.call, anchors=anchors, visits=visits, stepwise=stepwise)
            # Only the model itself is sure to see every visit.
            node.port = replace(node.port, call=call, module="" if visits > 1 else node.port.module)
