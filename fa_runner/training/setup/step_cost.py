"""What a run's training step costs: its pass, and all that is held beside it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fa_runner.allocations import Allocations, storage_bytes
from fa_runner.cost import PassCost, count_pass
from fa_runner.data.batches import Split
from fa_runner.data.source import InMemory
from fa_runner.hooks.attached import AttachedRule
from fa_runner.kfac.preconditioner import KFAC
from fa_runner.schema import Settings
from fa_runner.streams import global_streams_restored
from fa_runner.training.setup.memory import Activations, bytes_of
from fa_runner.training.setup.model import optimizer_for
from fa_runner.training.tasks import Task

_COUNTED_BYTES = 2**26  # about the most that backprop would hold for the samples that are counted
_MOST_RECORDED = 10_000  # results of operations. Recording takes up to 100 kB for each.
_MOST_FLOPS_OF_SMALL = 2 * 10**6  # in an operation, on average
_MOST_BYTES_OF_SMALL = 2**24  # in the whole step, since FLOPs count only products


@dataclass
class StepCost:
    """It is counted when it is first asked for, from passes that change nothing."""

    settings: Settings
    rule: AttachedRule
    task: Task
    train: Split
    activations: Activations
    kfac: KFAC | None
    optimizer: torch.optim.Optimizer
    steps_in_place: bool
    device: torch.device

    def as_result(self) -> dict[str, Any]:
        counted = self.counted
        return {
            "flops": counted.flops,
            "step_bytes": self.step_bytes,
            "activation_bytes": counted.activation_bytes,
            "rule_bytes": counted.rule_bytes,
            "waits_for": counted.waits_for,
        }

    @property
    def batch_size(self) -> int:
        return min(self.settings.batch_size, len(self.train))

    @functools.cached_property
    def step_bytes(self) -> int:
        """The peak comes either in the pass, or in the update that follows it."""
        counted = self.counted
        state, working = self._optimizer_bytes(counted.reached)
        gradients = 0 if self.steps_in_place else bytes_of(counted.reached)
        if self.kfac:
            state += self.kfac.held_bytes
            working = max(working, gradients)  # the preconditioned ones
        batch = self.batch_size * bytes_of(self._batch(self._longest(1)))
        peak = max(self._peak_bytes, gradients + working)
        return self.weight_bytes + self.rule_bytes + state + batch + peak

    @property
    def weight_bytes(self) -> int:
        return storage_bytes([*self.rule.model.parameters(), *self.rule.model.buffers()])

    @property
    def gradient_bytes(self) -> int:
        trained = bytes_of(p for p in self.rule.model.parameters() if p.requires_grad)
        return 0 if self.steps_in_place else trained

    @property
    def rule_bytes(self) -> int:
        state = self.rule.state
        return storage_bytes([*state.tensors(), *self.rule.parameters()])

    @property
    def activation_bytes(self) -> int:
        return self.batch_size * self.counted.activation_bytes

    @property
    def is_short(self) -> bool:
        """Whether it has few enough operations to be recorded unasked."""
        try:
            return self.counted.allocations <= _MOST_RECORDED
        except Exception:  # if the pass itself is at fault, the first step will say so
            return False

    @property
    def has_small_operations(self) -> bool:
        if self.kfac or not self.is_short:
            return False
        flops = self.counted.flops * self.batch_size / self.counted.allocations
        return flops <= _MOST_FLOPS_OF_SMALL and self.step_bytes <= _MOST_BYTES_OF_SMALL

    @property
    def _peak_bytes(self) -> int:
        return self.counted.peak_bytes

    @property
    def _samples_at_once(self) -> int:
        return self.batch_size

    @functools.cached_property
    def counted(self) -> PassCost:
        size = self._samples_at_once
        samples = min(size, max(3, _COUNTED_BYTES // self.activations.total))
        with global_streams_restored(self.device):
            return count_pass(self.rule, self._pass_on, samples, size, in_place=self.steps_in_place)

    def _pass_on(self, samples: int) -> Callable[[], object]:
        indices = self._longest(samples)
        x, y = self._batch(indices)
        mask = self.task.mask(x, y)

        def train() -> None:
            with self._autocast():
                self.rule.backward(self.task.loss, x, y, indices, mask=mask)

        return train

    def _autocast(self) -> AbstractContextManager[Any]:
        is_bf16 = self.settings.precision == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_bf16)

    def _batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        with global_streams_restored(self.device):
            return next(self.train.batches([indices]))

    def _longest(self, samples: int) -> Tensor:
        """Positions in the split. Only padded texts differ in length."""
        if self.task.padded and isinstance(self.train.samples, InMemory):
            return self.train.lengths().argmax().repeat(samples)
        return torch.arange(samples) % len(self.train)

    def _optimizer_bytes(self, reached: set[Tensor]) -> tuple[int, int]:
        """Its state, and the most that it needs besides. Each shape is stepped once, on zeros."""
        state = 0
        working = 0
        for group in self.optimizer.param_groups:
            step = functools.cache(functools.partial(self._trial_update, group))
            for weight in filter(reached.__contains__, group["params"]):
                held, peak = step(weight.shape, weight.dtype)
                state += held
                working = max(working, peak - held)
        return state, working

    def _trial_update(
        self, group: dict[str, Any], shape: torch.Size, dtype: torch.dtype
    ) -> tuple[int, int]:
        weight = torch.zeros(shape, dtype=dtype, device=self.device, requires_grad=True)
        weight.grad = weight.detach()  # which takes no memory of its own
        with global_streams_restored(self.device), Allocations() as allocations:
            optimizer = optimizer_for(self.settings, [group | {"params": [weight]}], self.device)
            optimizer.step()
        weight.grad = None
        return allocations.held(), allocations.peak()
