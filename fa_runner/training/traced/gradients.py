"""A step's gradients as a graph, with the proof that it does what the step does."""

import contextlib
import pickle
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from fa_runner.errors import first_line
from fa_runner.ranks import world_size
from fa_runner.streams import global_streams_restored
from fa_runner.torch_compat import buffers, parameters
from fa_runner.training.assembly import Assembly
from fa_runner.training.batches import StepInput
from fa_runner.training.step import Step
from fa_runner.training.tally import Sums
from fa_runner.training.traced.graphs import (
    Draw,
    Untraceable,
    preserved,
    record,
    with_state_as_inputs,
)


@dataclass
class GradientGraph:
    module: fx.GraphModule  # (*state, inputs, targets, *draws) to (*gradients, *sums)
    draws: list[Draw]
    trained: list[int]  # the places in the state of the tensors that have a gradient
    sums: list[str]
    counts: dict[str, int]  # the sums that the batch's shape decides

    def sums_in(self, results: Sequence[Tensor]) -> Sums:
        last = results[len(results) - len(self.sums) :]
        return {**dict(zip(self.sums, last, strict=True)), **self.counts}


def state_of(parts: Assembly) -> list[Tensor]:
    """Every tensor that a step reads or changes, but for the optimizer's own."""
    return [*parts.model.parameters(), *parts.model.buffers(), *parts.rule.tensors()]


def trace_gradients(step: Step, batch: StepInput) -> GradientGraph:
    """Leaves the run as it was."""
    parts, state = step.parts, state_of(step.parts)
    if world_size() > 1:
        raise Untraceable("torchrun spreads each run over its ranks")
    if parts.task.own_loss and any(
        (r.tapped and r.reads_loss) or r.owns_pass for r in parts.rule.circuit.paths
    ):
        raise Untraceable("its rule reads the loss anew in each step")
    if parts.kfac:
        raise Untraceable("K-FAC updates its factors only in some steps")
    graph = GradientGraph(fx.GraphModule(nn.Module(), fx.Graph()), [], [], [], {})
    expected: list[Tensor] = []

    def gradients(inputs: Tensor, targets: Tensor) -> list[Tensor]:
        sums = step.gradients(batch._replace(inputs=inputs, targets=targets))
        # An optimizer's hook would give a Kolen-Pollack matrix its weight's clipped gradient.
        twins = parts.rule.twins()
        found = {i: twins.get(t, t).grad for i, t in enumerate(state) if t.requires_grad}
        graph.trained = [place for place, gradient in found.items() if gradient is not None]
        graph.sums = [name for name, value in sums.items() if isinstance(value, Tensor)]
        graph.counts = {name: n for name, n in sums.items() if not isinstance(n, Tensor)}
        results: list[Any] = [*map(found.get, graph.trained), *map(sums.get, graph.sums)]
        expected[:] = results
        return results

    before, rule_state = _host_state(parts), parts.rule.state_dict()
    try:
        with preserved(state), _in_place_only(parts), global_streams_restored(parts.device):
            graph.module = record(gradients, [batch.inputs, batch.targets])
            changed = _host_state(parts) != before
    except Untraceable:
        raise
    except Exception as error:
        if "data-dependent" in str(error) or "_local_scalar_dense" in str(error):
            raise Untraceable("it reads a tensor's value in Python") from error
        raise Untraceable(f"recording it fails ({first_line(error)[:100]})") from error
    finally:
        parts.rule.load_state_dict(rule_state)
        step.clear_gradients()
    if changed:
        raise Untraceable("it draws noise in Python")
    graph.draws = with_state_as_inputs(graph.module, state)
    _require_same_results(graph, parts, batch, expected)
    return graph


@contextlib.contextmanager
def _in_place_only(parts: Assembly) -> Iterator[None]:
    """A graph repeats what is written into a tensor, but not that another takes its place."""
    modules = list(parts.model.modules())
    tables: list[Any] = [table for m in modules for table in (parameters(m), buffers(m))]
    held, storage = list(map(dict, tables)), [(t, t.data) for t in state_of(parts)]
    try:
        yield
        now = state_of(parts)
        kept = len(now) == len(storage) and all(
            tensor is own and tensor.data_ptr() == data.data_ptr()
            for tensor, (own, data) in zip(now, storage, strict=True)
        )
    finally:
        for table, entries in zip(tables, held, strict=True):
            table.update(entries)
        for tensor, data in storage:
            tensor.data = data
    if not kept:
        raise Untraceable("it replaces a weight or a buffer, and does not change it in place")


def _host_state(parts: Assembly) -> list[Any]:
    draws = [int(value) for key, value in parts.rule.state_dict().items() if key.endswith("/draws")]
    return [draws, torch.initial_seed(), random.getstate(), pickle.dumps(np.random.get_state())]


@torch.no_grad()
def _require_same_results(
    graph: GradientGraph, parts: Assembly, batch: StepInput, expected: list[Tensor]
) -> None:
    state = state_of(parts)
    with preserved(state), global_streams_restored(parts.device):
        draws = [d.fill(torch.empty_like(d.like, device=parts.device), None) for d in graph.draws]
        found = graph.module(*state, batch.inputs, batch.targets, *draws)
    # A GPU may sum in another order each time, which moves a result by a unit of its precision.
    tolerance = 4 * torch.finfo(torch.bfloat16).eps if parts.bf16 else 1e-3
    for mine, theirs in zip(found, expected, strict=True):
        if (mine - theirs).abs().max() > tolerance * theirs.abs().max() + 1e-6:
            raise Untraceable("its recorded operations do not give its gradients")
