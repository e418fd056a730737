"""The `cost` of a run's result."""

from typing import Any

import torch

from fa_runner.data.splits import Data
from fa_runner.schema import Settings
from fa_runner.streams import global_streams_restored
from fa_runner.training.setup.assembly import Assembly, assemble
from fa_runner.training.setup.estimate import count_on

_COUNTED_BYTES = 2**30  # the most that backprop would hold for the batch whose cost is counted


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
