"""A step's gradients from its recorded graph: the same kernels, without hooks or autograd."""

from collections.abc import Sequence

import torch

from fa_runner.config.instantiate import targets_in
from fa_runner.config.settings import Settings
from fa_runner.models.stack import Stack
from fa_runner.training.batches import StepInput
from fa_runner.training.step import Step
from fa_runner.training.tally import Sums
from fa_runner.training.traced.gradients import state_of, trace_gradients

LEAST_STEPS = 2000  # recording takes as long as it saves in about a thousand


def replay_pays(settings: Settings, step: Step, steps: int) -> bool:
    """Unasked, only our own code is recorded, and only where that keeps every bit."""
    parts = step.parts
    named = (targets_in(settings.plain[group]) for group in ("model", "mode", "loss"))
    ours = all(name.startswith("fa_runner.") for names in named for name in names)
    return (
        ours
        and isinstance(parts.model, Stack)
        and parts.device.type == "cpu"
        and steps >= LEAST_STEPS
    )


class ReplayedStep:
    def __init__(self, step: Step, examples: Sequence[StepInput]) -> None:
        self._step, self._state = step, state_of(step.parts)
        self._graphs = {len(batch.targets): trace_gradients(step, batch) for batch in examples}
        self._values = [tensor.detach() for tensor in self._state]

    def __call__(self, batch: StepInput) -> Sums:
        graph, device = self._graphs[batch.targets.shape[0]], self._step.parts.device
        draws = [
            draw.fill(torch.empty_like(draw.like, device=device), None) for draw in graph.draws
        ]
        results = graph.module.forward(*self._values, batch.inputs, batch.targets, *draws)
        for place, gradient in zip(graph.trained, results, strict=False):
            self._state[place].grad = gradient
        self._step.update(batch.lr)
        return graph.sums_in(results)
