"""A random stream for each part of a model, so that its dropout need not wait for the others'.

With one stream, a step's first mask would follow from the last mask of the step before.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fa_runner import streams
from fa_runner.data.batches import Split
from fa_runner.graph.dataflow import Port
from fa_runner.graph.ports import hook_port
from fa_runner.hooks.attached import AttachedRule
from fa_runner.ranks import replica
from fa_runner.training.tasks import Task


class PartStreams:
    def __init__(self, rule: AttachedRule, cuts: Sequence[Port], seed: int) -> None:
        self._rule = rule
        self._seed = seed
        self._device: torch.device | None = None  # None between the steps
        self._origin = 0  # from the streams' position as the model was called
        rule.model.register_forward_pre_hook(self._at_call)
        rule.model.register_forward_hook(self._after_call, always_call=True)
        for port in cuts:
            hook_port(rule.model, port, partial(self._at_cut, port.name), always=True)

    @contextmanager
    def of_step(self, device: torch.device) -> Iterator[None]:
        """Draws inside follow from the step's number, and move none of the data's."""
        step = self._rule.state.steps.taken
        with streams.separate_streams(device, self._seed, "step", step, replica()):
            self._device = device
            try:
                yield
            finally:
                self._device = None

    @torch.compiler.disable
    def _at_call(self, *_: Any) -> None:
        if self._device and not self._rule.passes.is_cutting:
            self._origin = streams.position_of_global_stream()

    @torch.compiler.disable
    def _at_cut(self, name: str, tensor: Tensor) -> Tensor:
        self._begin_stream(name)
        return tensor

    @torch.compiler.disable
    def _after_call(self, *_: Any) -> None:
        self._begin_stream(None)

    def _begin_stream(self, after: str | None) -> None:
        if self._device and not self._rule.passes.is_cutting:
            streams.seed_streams_of(self._device, self._origin, after)


def needs_part_streams(rule: AttachedRule, task: Task, train: Split) -> bool:
    """Whether a run in one process is in parts, and draws. It then has a pipeline's masks."""
    if not rule.plan.assignment.parts or rule.traits.owns_pass:
        return False
    weights: list[Tensor] = [it for it in rule.model.parameters() if it.requires_grad]
    device = weights[0].device
    with suppress(Exception), rule.passes.probing(weights):  # the first step will name a fault
        x, y = train.head(2)
        before = streams.global_positions(device)
        rule.backward(task.loss, x, y, torch.arange(len(y)), mask=task.mask(x, y))
        return streams.global_positions(device) != before
    return False
