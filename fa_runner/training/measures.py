"""What is measured between steps: a split's metrics, and the angles to backprop."""

import torch
from torch import nn

from fa_runner.angles import alignment
from fa_runner.config.settings import Settings
from fa_runner.data.splits import Split
from fa_runner.ranks import rank, world_size
from fa_runner.streams import global_streams_restored, seed_global_streams, stream
from fa_runner.training.assembly import Assembly
from fa_runner.training.tally import Tally, batch_sums

_EVALUATED_NUMBERS = 2**19  # inputs in one evaluation batch; larger ones fall out of the cache


class Measures:
    def __init__(self, settings: Settings, parts: Assembly) -> None:
        self._seed, self._parts = settings.seed, parts
        train, size = parts.splits.train, settings.batch_size
        order = torch.randperm(len(train), generator=stream(self._seed, "probe"))
        self._probe_indices = order[: max(2, size)]
        seed_global_streams(self._seed, "probe")
        self._probe = next(train.batches([self._probe_indices]))
        convolves = any(isinstance(module, nn.Conv2d) for module in parts.model.modules())
        if not (convolves and parts.device.type == "cpu"):
            size = max(size, _EVALUATED_NUMBERS // self._probe[0][0].numel())
        self._batch_size = size

    @torch.no_grad()
    def evaluate(self, split: Split, prefix: str) -> dict[str, float | None]:
        parts, task = self._parts, self._parts.task
        if world_size() > 1:
            for buffer in parts.model.buffers():
                torch.distributed.broadcast(buffer, 0)
        positions = torch.arange(len(split)).split(self._batch_size)[rank() :: world_size()]
        tally = Tally(task)
        parts.model.eval()
        for inputs, targets in split.batches(positions) if positions else ():
            with parts.autocast():
                output = parts.rule.predict(parts.arguments(inputs))
            tally.add(batch_sums(task, output, task.loss(output, targets), targets))
        parts.model.train()
        return tally.read(prefix)

    def angles(self) -> dict[str, dict[str, float | None]]:
        """Always on the same training batch and dropout mask, and in full precision."""
        parts = self._parts
        with global_streams_restored(parts.device):
            seed_global_streams(self._seed, "probe")
            return alignment(
                parts.rule,
                parts.task.loss,
                *self._probe,
                indices=self._probe_indices,
                preconditioner=parts.kfac,
            )
