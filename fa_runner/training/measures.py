"""What is measured beside the training: held-out scores, angles, and the cost of a pass."""

import math
from typing import Any

import torch
from torch import Tensor

from fa_runner.angles import alignment
from fa_runner.config.settings import Settings
from fa_runner.data.splits import Data, Split
from fa_runner.ranks import from_every_rank, rank, world_size
from fa_runner.streams import global_streams_restored, seed_global_streams, stream
from fa_runner.training.setup.assembly import Assembly, assemble, count_on
from fa_runner.training.tasks import Tally, batch_sums

_COUNTED_BYTES = 2**30  # the most that backprop would hold for the batch whose cost is counted
# The largest activation of one evaluation batch. On a CPU, larger ones fall out of the cache.
_CPU_BYTES, _GPU_BYTES = 2**21, 2**26


class Measures:
    def __init__(self, settings: Settings, parts: Assembly) -> None:
        self._seed, self._parts = settings.seed, parts
        train, size = parts.splits.train, settings.batch_size
        order = torch.randperm(len(train), generator=stream(self._seed, "probe"))
        wanted, self.warnings = min(max(2, size), len(train)), list[str]()
        # A model that fits only under its rule has no room for backprop on a whole batch.
        fitting = int(max(0, min(wanted, parts.room_for_angles)))
        self.angle_samples = fitting * (fitting >= min(2, wanted))
        if fitting < wanted and settings.alignment.every:
            self.warnings.append(
                f"Backprop on {wanted} samples may not fit in memory, so "
                + (
                    f"the angles are of {fitting}."
                    if self.angle_samples
                    else "there are no angles."
                )
            )
        self._probe_indices = order[: max(2, fitting)]
        seed_global_streams(self._seed, "probe")
        self._probe = next(train.batches([self._probe_indices]))
        room = _CPU_BYTES if parts.device.type == "cpu" else _GPU_BYTES
        self.batch_size = max(size, room // parts.activations.largest)

    @torch.no_grad()
    def evaluate(self, split: Split, prefix: str) -> dict[str, float | None]:
        parts, task = self._parts, self._parts.task
        if world_size() > 1:
            for buffer in parts.model.buffers():
                torch.distributed.broadcast(buffer, 0)
        positions = torch.arange(len(split)).split(self.batch_size)[rank() :: world_size()]
        tally, kept = Tally(task), []
        parts.model.eval()
        for inputs, targets in split.batches(positions) if positions else ():
            with parts.autocast():
                output = parts.rule.predict(parts.arguments(inputs))
            tally.add(batch_sums(task, output, task.held_out_loss(output, targets), targets))
            if task.own_metric:
                kept.append(task.for_own_metric(output.float().cpu(), targets.cpu()))
        parts.model.train()
        return tally.read(prefix) | self._own_metric(kept, prefix)

    def angles(self) -> dict[str, dict[str, float | None]]:
        """Always on the same training batch and dropout mask, and in full precision."""
        parts = self._parts
        parts.rule.loss_scale = 1.0
        with global_streams_restored(parts.device):
            seed_global_streams(self._seed, "probe")
            (x, y), indices = self._probe, self._probe_indices
            options: Any = {"mask": parts.task.mask(x, y), "preconditioner": parts.kfac}
            return alignment(parts.rule, parts.task.loss, x, y, indices=indices, **options)

    def _own_metric(self, kept: list[tuple[Tensor, Tensor]], prefix: str) -> dict[str, float]:
        task = self._parts.task
        if not task.own_metric:
            return {}
        pairs = [pair for part in from_every_rank(kept) for pair in part]
        output, targets = (torch.cat(side) for side in zip(*pairs, strict=True))
        value = math.nan  # for a run that has diverged, which is not the metric's to report
        if output.isfinite().all():
            value = task.own_metric(output, targets, task.predictions(output))
        return {f"{prefix}/{task.own_metric.metric.name}": value}


def cost_of(settings: Settings, data: Data, parts: Assembly) -> dict[str, Any]:
    """In float32 and on the CPU, since other kernels keep other tensors."""
    with global_streams_restored(parts.device):
        own = parts if parts.device.type == "cpu" else assemble(settings, data, torch.device("cpu"))
        samples = max(2, min(settings.batch_size, _COUNTED_BYTES // own.activations.total))
        try:
            return count_on(own.rule, own.task, own.splits.train, samples, own.device)
        finally:
            if own is not parts:
                own.rule.remove()
