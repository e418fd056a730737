"""Sums over batches, which stay on the device until they are read."""

import torch
from torch import Tensor

from fa_runner.ranks import from_every_rank
from fa_runner.training.tasks import Task

Sums = dict[str, Tensor | int]


def batch_sums(task: Task, output: Tensor, loss: Tensor, targets: Tensor) -> Sums:
    """Its "loss" is the batch's mean."""
    return {"loss": loss, "rows": task.rows(targets), **task.sums(output.detach(), targets)}


class Tally:
    def __init__(self, task: Task) -> None:
        self._task = task
        self.totals: Sums = {}

    def add(self, sums: Sums) -> None:
        totals, rows, loss = self.totals, sums["rows"], torch.as_tensor(sums["loss"])
        before = totals["loss"] if totals else torch.zeros_like(loss)
        for name, value in sums.items():
            if name != "loss":
                totals[name] = totals[name] + value if name in totals else value
        if isinstance(rows, Tensor):
            totals["loss"] = before + loss * rows
        else:
            totals["loss"] = torch.add(before, loss, alpha=rows)

    def on_host(self) -> Sums:
        return {k: v.cpu() if isinstance(v, Tensor) else v for k, v in self.totals.items()}

    def read(self, prefix: str) -> dict[str, float | None]:
        """The metrics over all ranks."""
        parts = [part for part in from_every_rank(self.on_host()) if part]
        numbers = {name: sum(_exact(part[name]) for part in parts) for name in parts[0]}
        return {f"{prefix}/{name}": value for name, value in self._task.metrics(numbers).items()}


def _exact(total: Tensor | int) -> Tensor | float:
    return total.double() if isinstance(total, Tensor) and total.ndim else float(total)
