"""Counting what each part of a job needs, before that part is built."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor, nn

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
from fa_runner.training.setup.step_cost import StepCost
from fa_runner.training.tasks import Task

_DATA = "the data"
_WEIGHTS = "the weights, with gradients and the optimizer's state"
_WEIGHTS_SO_FAR = "the weights and any gradients so far"  # until a step has been counted
_FEEDBACK = "the feedback"
_ACTIVATIONS = "the activations of batch_size samples"
_FEWER_WEIGHTS = "Take a smaller model, or for a pretrained one add model.lora=8."
_REMEDIES = {
    _DATA: "Use a part of the data.",
    _WEIGHTS: _FEWER_WEIGHTS,
    _WEIGHTS_SO_FAR: _FEWER_WEIGHTS,
    _FEEDBACK: "Use fewer taps, as with mode.parts, or a rule with less feedback.",
    _ACTIVATIONS: "Lower batch_size, or under BP add mode.checkpoint=true.",
}
_REMEDIES_UNDER_LORA = _REMEDIES | {
    _WEIGHTS: f"{_REMEDIES[_ACTIVATIONS]} If the weights alone do not fit, take a smaller model.",
    _WEIGHTS_SO_FAR: "Take a smaller model.",
}
# A step is counted only if so many times the weights and the layers' outputs would not fit.
_SURELY_ENOUGH = 32


class Estimate:
    """Its methods are called in their order. Each raises SetupError if the job cannot fit."""

    activations: memory.Activations

    def __init__(self, settings: Settings, data: Data, task: Task, device: torch.device) -> None:
        self._remedies = _REMEDIES_UNDER_LORA if settings.plain["model"].get("lora") else _REMEDIES
        # A pipeline's model is built whole on the host, and only then divided.
        on_host = settings.is_pipeline
        self.budget = memory.Budget(settings, data.held_bytes, self._remedies, on_host)
        self._settings = settings
        self._data = data
        self._task = task
        self._device = device

    def before_building(self, recipe: dict[str, Any]) -> None:
        if not self.budget.is_a_gpus:  # what does not fit there stays on the host
            self.budget.count(_DATA, self._data.held_bytes)
        self._weightless = weightless_model(self._settings, recipe)
        self._weights = memory.bytes_of(self._weightless.parameters()) if self._weightless else 0
        self.budget.count(_WEIGHTS_SO_FAR, self._weights)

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
        self._feedback = memory.feedback_bytes(rule)
        self.budget.count(_FEEDBACK, self._feedback)
        for what, size in rule.state.working_memory(len(train)).items():
            self.budget.count(what, size)

    def before_counting(self, step: StepCost) -> None:
        """The counting holds the gradients too, so they have to fit before it starts."""
        self.budget.count(_WEIGHTS_SO_FAR, step.weight_bytes + step.gradient_bytes)

    def after_dividing(self, rule: AttachedRule, train: Split) -> None:
        """From here on only this rank's stage counts."""
        self.budget = memory.Budget(self._settings, self._data.held_bytes, self._remedies)
        if not self.budget.is_a_gpus:
            self.budget.count(_DATA, self._data.held_bytes)
        self.before_reserving(rule, train)

    def before_training(self, step: StepCost, splits: Splits) -> None:
        budget = self.budget
        task = self._task
        if task.own_metric:
            held_out = max(len(splits.test), len(splits.val or ()))
            budget.count("the outputs that metric gets", 8 * held_out * math.prod(task.shapes[0]))
        gradients = step.gradient_bytes
        outputs = self._batch_size * self.activations.total
        needs = {
            _WEIGHTS: step.weight_bytes + 3 * gradients,
            _FEEDBACK: self._feedback + 3 * memory.bytes_of(step.rule.parameters()),
            _ACTIVATIONS: outputs,
        }
        if _SURELY_ENOUGH * (step.weight_bytes + outputs) > budget.spare:
            with contextlib.suppress(Exception):  # if the pass is at fault, the first step says so
                rest = step.step_bytes - step.activation_bytes - step.rule_bytes
                needs = {_WEIGHTS: rest, _ACTIVATIONS: step.activation_bytes}
        budget.count_all(needs | {_WEIGHTS_SO_FAR: 0})

    @property
    def own_bytes(self) -> float:
        """All that the job needs but the data."""
        return self.budget.total_but(_DATA)


def _rehearsed_feedback(settings: Settings, model: nn.Module, example: Tensor, task: Task) -> int:
    """The feedback's size, from attaching to a model without memory. 0 if that cannot run."""
    with contextlib.suppress(Exception), global_streams_restored(example.device):
        with memory.NothingAllocated():
            rule = attach_rule(settings, model, example.to("meta"), task)
        size = memory.feedback_bytes(rule)
        rule.remove()
        return size
    return 0
