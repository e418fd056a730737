"""The lower stages' copy of the output layer, through which heads with a shared readout read.

It is fresh at the start of an epoch. Later copies are sent at fixed steps and put to use some steps
after that, so no stage has to wait, and a run's result does not depend on the speed of its ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fa_runner.hooks.families.copied_blocks import SharedReadout
from fa_runner.hooks.stage import Stage
from fa_runner.ranks import world_size
from fa_runner.training.pipeline.link import Traffic
from fa_runner.training.setup.assembly import Assembly

_LEAST_STEPS_PER_COPY = 50
_STEPS_PER_PART = 4  # by which a stage can be ahead of the next
_TAG = 1


class ReadoutCopy:
    def __init__(self, parts: Assembly, stage: Stage, traffic: Traffic, part_count: int) -> None:
        modules = (it for head in parts.rule.modules.values() for it in head.modules())
        layer = next((it.layer for it in modules if isinstance(it, SharedReadout)), None)
        weights = layer.weight_parameters() if layer and world_size() > 1 else []
        self._weights = [weight for weight in weights if weight.requires_grad]
        self._is_source = stage.is_last
        self._traffic = traffic
        self._delay = _STEPS_PER_PART * part_count
        self._period = max(_LEAST_STEPS_PER_COPY, 2 * self._delay)
        self._copies: list[Tensor] = []
        self._transfers: list[Any] = []

    @property
    def is_under_way(self) -> bool:
        return bool(self._transfers)

    def refresh(self) -> None:
        """While no batch is under way."""
        self._begin_transfer()
        self.finish_transfer()

    def before_step(self, step: int) -> None:
        """`step` counts from the start of the epoch."""
        if step and step % self._period == 0:
            self._begin_transfer()
        elif step % self._period == self._delay:
            self.finish_transfer()

    def finish_transfer(self) -> None:
        if self._transfers:
            self._traffic.wait_for(self._transfers)
            self.load(self._copies)
            self._transfers = []
            self._copies = []

    def state(self) -> list[Tensor]:
        return [] if self._is_source else [weight.detach() for weight in self._weights]

    @torch.no_grad()
    def load(self, copies: Sequence[Tensor]) -> None:
        for weight, copy in zip(self.state(), copies, strict=False):
            weight.copy_(copy)

    def _begin_transfer(self) -> None:
        """Through the host, so that no GPU has a transfer open for several steps."""
        last = world_size() - 1
        self._copies = [torch.empty(it.shape, dtype=it.dtype) for it in self._weights]
        for copy, weight in zip(self._copies, self._weights, strict=True):
            if self._is_source:
                copy.copy_(weight.detach())
                self._transfers += [dist.isend(copy, lower, tag=_TAG) for lower in range(last)]
                self._traffic.bytes_down += last * copy.nbytes
            else:
                self._transfers.append(dist.irecv(copy, last, tag=_TAG))
