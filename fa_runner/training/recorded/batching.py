"""Making a recorded graph serve several runs at once, by `torch.vmap`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fa_runner.errors import first_line
from fa_runner.torch_compat import map_tensors, quiet_vmap
from fa_runner.training.recorded.check import Check, Unrecordable, outcome
from fa_runner.training.recorded.graph import GradientGraph, PassGraph, state_of
from fa_runner.training.setup.assembly import Assembly

aten = torch.ops.aten
_BATCH_NORMS = (aten.native_batch_norm.default, aten.native_batch_norm_backward.default)


def has_fused_attention(module: fx.GraphModule) -> bool:
    return any("scaled_dot_product" in str(node.target) for node in module.graph.nodes)


@torch.no_grad()
def make_batchable(graph: PassGraph, parts: Assembly) -> None:
    """Changes the graph, and checks it on a stack of two copies of the run."""
    quiet_vmap()
    logged = graph.places_of_logged if isinstance(graph, GradientGraph) else []
    check = Check(parts, graph.module, state_of(parts), graph.example, logged)
    expected = check.outcome_of(graph.module)
    _rewrite(graph.module)
    try:
        pairs = outcome(torch.vmap(graph.module), _doubled(check.state), _doubled(check.rest))
    except RuntimeError as error:
        raise Unrecordable(f"it cannot be batched ({first_line(error)[:100]})") from error
    # What this finds is a write into a copy that had been a view.
    found = [pair[1] for pair in pairs]
    check.require_same(found, expected, "batched, its operations give other results")


def _doubled(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.stack([tensor, tensor]).contiguous() for tensor in tensors]


def _rewrite(module: fx.GraphModule) -> None:
    """Removes what `vmap` cannot take, and what depends on memory layout, which it changes."""
    for node in module.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target in (aten.as_strided.default, aten.as_strided_.default):
            raise Unrecordable("it depends on how its tensors lie in memory")
        elif node.target in _BATCH_NORMS and node.args[0].meta["val"].dtype == torch.bfloat16:
            node.target, node.args = _in_float32, (node.target, *node.args)
        elif "memory_format" in node.kwargs:
            node.kwargs = {k: v for k, v in node.kwargs.items() if k != "memory_format"}
    module.recompile()


def _in_float32(norm: Any, *args: Any) -> tuple[Tensor | None, ...]:
    """Batched, a norm cannot take bf16 beside weights in float32."""
    first, *rest = norm(*map_tensors(Tensor.float, args))
    return (None if first is None else first.bfloat16()), *rest
