"""Turning a whole step's graph into kernels, once for a sweep, and replaying it on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fa_runner.torch_compat import compile_graph
from fa_runner.training.traced.graphs import preserved

Program = Callable[..., Sequence[Tensor]]
_COMPILED: dict[Any, Program] = {}


def compiled(module: fx.GraphModule, inputs: Sequence[Tensor]) -> Program:
    """Weights and rates are inputs, so runs that differ in seed or rate have the same code."""
    literals = [getattr(module, n.target).tolist() for n in module.graph.find_nodes(op="get_attr")]
    forms = [(t.shape, t.stride(), t.dtype, t.device) for t in inputs]
    modes = torch.get_num_threads(), torch.get_float32_matmul_precision()
    key = repr((module.code, literals, forms, modes, torch.are_deterministic_algorithms_enabled()))
    if key not in _COMPILED:
        _COMPILED[key] = compile_graph(module, list(inputs))
    return _COMPILED[key]


class Captured:
    """One launch for the whole step. The state stays where it is, and the rest is copied in."""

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
