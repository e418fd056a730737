"""Compiling a recorded graph with Inductor, checking the result, and capturing it on a GPU."""

import copy
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fa_runner.torch_compat import compile_graph
from fa_runner.training.recorded.check import Check, Program, preserved

aten = torch.ops.aten
_COMPILED: dict[Any, Program] = {}


def compiled(module: fx.GraphModule, check: Check) -> Program:
    """The compiled graph, from a cache. Runs that differ only in seed or rate share it."""
    inputs = [*check.state, *check.rest]
    literals = [getattr(module, n.target).tolist() for n in module.graph.find_nodes(op="get_attr")]
    forms = [(t.shape, t.stride(), t.dtype, t.device) for t in inputs]
    modes = torch.get_num_threads(), torch.get_float32_matmul_precision()
    key = repr((module.code, literals, forms, modes, torch.are_deterministic_algorithms_enabled()))
    if key not in _COMPILED:
        _COMPILED[key] = compile_graph(_with_factors_spelled_out(module), inputs)
    program = _COMPILED[key]
    cause = "the compiled step does not give the gradients of the plain one"
    check.require_same(check.outcome_of(program), check.outcome_of(module), cause)
    return program


def _with_factors_spelled_out(module: fx.GraphModule) -> fx.GraphModule:
    """Inductor turns `a.add(b @ c, alpha=k)` into an `addmm` that has lost its k."""
    graph: Any = copy.deepcopy(module.graph)
    for node in graph.nodes:
        if node.target in (aten.add.Tensor, aten.add_.Tensor) and "alpha" in node.kwargs:
            first, second = node.args
            with graph.inserting_before(node):
                scaled = graph.call_function(operator.mul, (second, node.kwargs["alpha"]))
            node.args = (first, scaled)
            node.kwargs = {}
    return fx.GraphModule(module, graph)


class Captured:
    """One launch for all gradients. The state stays where it is, and the rest is copied in."""

    def __init__(self, program: Program, state: Sequence[Tensor], rest: Sequence[Tensor]) -> None:
        self._rest = [tensor.clone() for tensor in rest]
        self._graph = torch.cuda.CUDAGraph()
        with preserved(state):
            # Kernels are chosen and memory is pooled in the first calls, which cannot be captured.
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):
                    program(*state, *self._rest)
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(self._graph):
                self._results = program(*state, *self._rest)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        for static, tensor in zip(self._rest, tensors[-len(self._rest) :], strict=True):
            static.copy_(tensor)
        self._graph.replay()
        return [result.clone() for result in self._results]
