"""Compiling a recorded graph with Inductor, checking the result, and capturing it on a GPU."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fa_runner.streams import stream
from fa_runner.torch_compat import compile_graph
from fa_runner.training.recorded.graph import Unrecordable, preserved

aten = torch.ops.aten
Program = Callable[..., Sequence[Tensor]]
_COMPILED: dict[Any, Program] = {}


def compiled(
    module: fx.GraphModule,
    state: Sequence[Tensor],
    rest: Sequence[Tensor],
    precision: str,
    unchecked: Sequence[int],
) -> Program:
    """The compiled graph, from a cache. Runs that differ only in seed or rate share it.

    The results at the `unchecked` places may differ from those of the plain graph.
    """
    literals = [getattr(module, n.target).tolist() for n in module.graph.find_nodes(op="get_attr")]
    forms = [(t.shape, t.stride(), t.dtype, t.device) for t in (*state, *rest)]
    modes = torch.get_num_threads(), torch.get_float32_matmul_precision()
    key = repr((module.code, literals, forms, modes, torch.are_deterministic_algorithms_enabled()))
    if key not in _COMPILED:
        _COMPILED[key] = compile_graph(_with_factors_spelled_out(module), [*state, *rest])
    rounding = 2.0**-21 if precision == "fp32" else 2.0**-9
    _require_same_results(_COMPILED[key], module, state, rest, rounding, unchecked)
    return _COMPILED[key]


def _with_factors_spelled_out(module: fx.GraphModule) -> fx.GraphModule:
    """Inductor turns `a.add(b @ c, alpha=k)` into an `addmm` that has lost its k."""
    graph: Any = copy.deepcopy(module.graph)
    for node in graph.nodes:
        if node.target in (aten.add.Tensor, aten.add_.Tensor) and "alpha" in node.kwargs:
            first, second = node.args
            with graph.inserting_before(node):
                scaled = graph.call_function(operator.mul, (second, node.kwargs["alpha"]))
            node.args, node.kwargs = (first, scaled), {}
    return fx.GraphModule(module, graph)


def _require_same_results(
    program: Program,
    module: Program,
    state: Sequence[Tensor],
    rest: Sequence[Tensor],
    rounding: float,
    unchecked: Sequence[int],
) -> None:
    """Compiled code rounds otherwise, and some gradients are all rounding.

    So the graph also runs on a state that is off by a rounding error, to see what that can do.
    """

    def results(function: Program, error: float = 0.0) -> list[Tensor]:
        generator = stream(0, "rounding", device=state[0].device)
        with preserved(state):
            for tensor in (it for it in state if error and it.is_floating_point()):
                noise = torch.empty_like(tensor).uniform_(-error, error, generator=generator)
                tensor.mul_(1 + noise)
            found = [*function(*state, *map(Tensor.clone, rest)), *state]
            found = [it for place, it in enumerate(found) if place not in unchecked]
            return [it.float().nan_to_num() for it in found if it.is_floating_point()]

    each = zip(results(program), results(module), results(module, rounding), strict=True)
    for ours, exact, rounded in each:
        if (ours - exact).norm() > 0.05 * exact.norm() + 5 * (rounded - exact).norm() + 1e-12:
            raise Unrecordable("the compiled step does not give the gradients of the plain one")


class Captured:
    """One launch for all gradients. The state stays where it is, and the rest is copied in."""

    def __init__(self, program: Program, state: Sequence[Tensor], rest: Sequence[Tensor]) -> None:
        self._rest, self._graph = [tensor.clone() for tensor in rest], torch.cuda.CUDAGraph()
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
