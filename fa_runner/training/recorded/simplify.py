"""Making a recorded graph quicker to run from Python, without changing one bit of its results.

In a small step, calling an operator and allocating its result take as long as its arithmetic.
"""

import operator
from typing import Any

import torch
from torch import fx

from fa_runner.torch_compat import returns_alias, writes_in_place
from fa_runner.training.recorded.graph import remove_dead_calls

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar)
_CONSTANTS = (aten.scalar_tensor.default, aten.arange.default, aten.ones.default)
_ARITHMETIC = {getattr(aten, name).Tensor: name for name in ("add", "sub", "mul")}
# Python's own bindings reach the same kernels sooner.
_BINDINGS = _ARITHMETIC | {getattr(aten, name).default: name for name in ("t", "mm", "addmm")}


def simplified(module: fx.GraphModule) -> fx.GraphModule:
    graph = module.graph
    _skip_idle_calls(graph, _Memory(graph))
    _merge_repeats(graph, _Memory(graph))
    remove_dead_calls(graph)
    _make_constants_once(module, _Memory(graph))
    _call_directly(graph, _Memory(graph))
    module.recompile()
    return module


class _Memory:
    """Which results share their memory, and which of that is changed in place or is returned."""

    def __init__(self, graph: fx.Graph) -> None:
        self.owners = {node: node for node in graph.nodes}
        self._exposed: set[fx.Node] = set()
        for node in graph.nodes:
            sources = [self.owners[source] for source in node.all_input_nodes]
            if sources and (node.target is operator.getitem or returns_alias(node.target)):
                self.owners[node] = sources[0]
            if node.op == "output" or writes_in_place(node.target):
                self._exposed.update(sources)

    def is_private(self, node: fx.Node) -> bool:
        return self.owners[node] not in self._exposed


def _skip_idle_calls(graph: fx.Graph, memory: _Memory) -> None:
    for node in graph.nodes:
        value = node.meta.get("val")
        is_same_view = node.target in _VIEWS and value.shape == node.args[0].meta["val"].shape
        if is_same_view or (node.target in _PRODUCTS and _is_times_one(node, memory)):
            node.replace_all_uses_with(node.args[0])
        elif node.target is aten.ones_like.default and not value.ndim:
            # A backward pass starts from this, and may need nothing else of the loss's value.
            node.target = aten.ones.default
            node.args = ([],)
            node.kwargs = {"dtype": value.dtype, "device": value.device}


def _is_times_one(node: Any, memory: _Memory) -> bool:
    """`vmap` spells out both factors of an `addmm`."""
    first, factor = node.args
    is_one = type(factor) is int and factor == 1 and _form(first) == _form(node)
    return is_one and memory.is_private(node) and memory.is_private(first)


def _merge_repeats(graph: fx.Graph, memory: _Memory) -> None:
    first: dict[str, fx.Node] = {}
    for node in graph.nodes:
        if node.op == "call_function" and all(
            map(memory.is_private, (node, *node.all_input_nodes))
        ):
            earlier = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)


def _make_constants_once(module: fx.GraphModule, memory: _Memory) -> None:
    for node in list(module.graph.nodes):
        if node.target in _CONSTANTS and memory.is_private(node):
            setattr(module, node.name, node.target(*node.args, **node.kwargs))
            node.op = "get_attr"
            node.target = node.name
            node.args = ()
            node.kwargs = {}
        elif node.target in _ARITHMETIC and isinstance(node.args[1], float):
            tensor, number = node.args
            if tensor.meta["val"].dtype == torch.float32:  # to which each call would round it
                module.register_buffer(name := f"number_{node.name}", torch.tensor(number).float())
                with module.graph.inserting_before(node):
                    node.args = tensor, module.graph.get_attr(name)


def _call_directly(graph: fx.Graph, memory: _Memory) -> None:
    """Arithmetic writes into its first operand, if nothing reads that afterwards."""
    last_readers = {memory.owners[it]: n for n in graph.nodes for it in n.all_input_nodes}
    for node in graph.nodes:
        if name := _BINDINGS.get(node.target):
            first = node.args[0]
            is_spare = first.op == "call_function" and last_readers.get(first) is node
            is_alone = all(memory.owners.get(it) is not first for it in node.args[1:])
            if node.target in _ARITHMETIC and is_spare and is_alone and _form(first) == _form(node):
                node.op = "call_method"
                node.target = f"{name}_"
            else:
                node.target = getattr(torch, name)


def _form(node: fx.Node) -> tuple[Any, ...]:
    value = node.meta["val"]
    return value.shape, value.stride(), value.dtype, value.device
