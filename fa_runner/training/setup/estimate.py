"""Counting what each part of a job needs, before that part is built."""

import contextlib
import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.cost import count_cost, distinct_batch_size
from fa_runner.data.batches import Split, Splits
from fa_runner.data.splits import Data
from fa_runner.hooks.attached import AttachedRule
from fa_runner.schema import Settings
from fa_runner.streams import global_streams_restored
from fa_runner.training.setup import memory
from fa_runner.training.setup.model import (
    weightless_model,
)
from fa_runner.training.setup.rule import attach_rule
from fa_runner.training.tasks import Task

_DATA = "the data"
_FEEDBACK = "the feedback"
_ACTIVATIONS = "the activations of batch_size samples"
# Angles hold backprop's graph and two δ for each layer, and the limit knows nothing of the process.
_ANGLES_OVER_BACKPROP = 6


class Estimate:
    """Its methods are called in their order. Each raises SetupError if the job cannot fit."""

    activations: memory.Activations
    step_bytes: int
    room_for_angles: float  # in samples

    def __init__(self, settings: Settings, data: Data, task: Task, device: torch.device) -> None:
        self.budget = memory.Budget(settings)
        self._settings = settings
        self._data = data
        self._task = task
        self._device = device

    def before_building(self, recipe: dict[str, Any]) -> None:
        if not self.budget.is_a_gpus:  # what does not fit there stays on the host
            self.budget.count(_DATA, self._data.held_bytes)
        self._weightless = weightless_model(self._settings, recipe)
        self._weights = memory.bytes_of(self._weightless.parameters()) if self._weightless else 0
        what = "the weights, with gradients and the optimizer's state"
        self.budget.count(what, 4 * self._weights)

    def before_attaching(self, model: nn.Module, example: Tensor, train: Split) -> None:
        self.activations = memory.measure_activations(model, example)
        self._batch_size = min(self._settings.batch_size, len(train))
        # No rule holds less than its largest activation. The rest is counted once it is attached.
        self.budget.count(_ACTIVATIONS, self._batch_size * self.activations.largest)
        # If a matrix from the output to every unit might not fit, see what the rule would draw.
        most_feedback = self._weights + self._data.outputs * self.activations.total
        if self._weightless and 5 * most_feedback > self.budget.spare:
            size = _rehearsed_feedback(self._settings, self._weightless, example, self._task)
            self.budget.count(_FEEDBACK, size)

    def before_reserving(self, rule: AttachedRule, train: Split) -> None:
        self.budget.count(_FEEDBACK, memory.feedback_bytes(rule))
        for what, size in rule.state.working_memory(len(train)).items():
            self.budget.count(what, size)

    def before_training(self, rule: AttachedRule, splits: Splits, example: Tensor) -> None:
        budget = self.budget
        task = self._task
        if task.own_metric:
            held_out = max(len(splits.test), len(splits.val or ()))
            budget.count("the outputs that metric gets", 8 * held_out * math.prod(task.shapes[0]))
        held = self.activations.total
        largest = self.activations.largest
        if self._batch_size * (held - largest) > budget.spare:
            cost = count_on(rule, task, splits.train, len(example), self._device)
            held = min(held, cost["activation_bytes"])
        spare_for_angles = budget.spare + self._batch_size * largest - 3 * self._weights
        self.room_for_angles = spare_for_angles / (_ANGLES_OVER_BACKPROP * self.activations.total)
        budget.count(_ACTIVATIONS, self._batch_size * held)
        self.step_bytes = round(self.own_bytes)

    @property
    def own_bytes(self) -> float:
        """All that the job needs but the data."""
        return self.budget.total_but(_DATA)


def count_on(
    rule: AttachedRule, task: Task, train: Split, samples: int, device: torch.device
) -> dict[str, Any]:
    """The cost of a pass on about so many samples."""
    samples = distinct_batch_size(rule, min(samples, len(train)), len(train))
    indices = torch.arange(samples)
    with global_streams_restored(device):
        x, y = next(train.batches([indices]))
        step = functools.partial(rule.backward, task.loss, x, y, indices, mask=task.mask(x, y))
        return count_cost(rule, step, samples)


def _rehearsed_feedback(settings: Settings, model: nn.Module, example: Tensor, task: Task) -> int:
    """The feedback's size, from attaching to a model without memory. 0 if that cannot run."""
    with contextlib.suppress(Exception), global_streams_restored(example.device):
        with memory.NothingAllocated():
            rule = attach_rule(settings, model, example.to("meta"), task)
        size = memory.feedback_bytes(rule)
        rule.remove()
        return size
    return 0
