"""Running a recorded step: for several runs at once, compiled, or replayed as it is.

`graph.py` records the first run's gradients. For a stack of 8, `torch.vmap` turns its products of
(batch, n) by (n, m) into ones of (8, batch, n) by (8, n, m). `compiler.py` can compile that graph.
The host prepares the batch and the random draws, and calls the optimizer's fused kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fa_runner.config.instantiate import impure_code, is_built_in
from fa_runner.models.sequential import Chain
from fa_runner.schema import Settings
from fa_runner.torch_compat import without_autograd
from fa_runner.training.recorded import graph as graphs
from fa_runner.training.recorded.batching import has_fused_attention, make_batchable
from fa_runner.training.recorded.check import Check, Program, Unrecordable, preserved
from fa_runner.training.recorded.compiler import Captured, compiled
from fa_runner.training.recorded.graph import GradientGraph
from fa_runner.training.recorded.kernels import with_quicker_kernels
from fa_runner.training.recorded.optimizer import JointOptimizer, require_stackable, take_step
from fa_runner.training.recorded.simplify import simplified
from fa_runner.training.step import Step, StepInput
from fa_runner.training.tasks import Sums


class RecordedStep:
    """With several runs, every tensor has a first axis for them, and so has each of the sums."""

    def __init__(
        self, steps: Sequence[Step], examples: Sequence[StepInput], settings: Settings
    ) -> None:
        """`examples` are batches of the first run, one of each size, with the usual size first."""
        first = steps[0]
        self._runs = len(steps)
        self._first = first
        self._device = first.parts.device
        self._compiles = settings.compile
        self._channels = [step.parts.rule.state.channels() for step in steps]
        if self._runs > 1:
            require_stackable(first.parts.optimizer)
        if cause := impure_code(settings):
            raise Unrecordable(cause)
        if first.parts.splits.train.trims:
            raise Unrecordable("each batch has the length of its own longest text")
        if first.parts.rule.traits.recomputes_blocks:
            raise Unrecordable("a recording would keep the activations that checkpoint frees")
        if settings.precision == "tf32" and first.parts.rule.traits.owns_pass:
            raise Unrecordable("a recording would use TF32 in the passes that have to do without")
        traced = [graphs.record_gradients(first, example) for example in examples]
        if self._runs > 1 and has_fused_attention(traced[0].module):
            with sdpa_kernel(SDPBackend.MATH):  # since the fused kernels cannot be batched
                traced = [graphs.record_gradients(first, example) for example in examples]
        for graph in traced if self._runs > 1 else ():
            make_batchable(graph, first.parts)
        own = graphs.state_of(first.parts)
        self._trained = [own[place] for place in traced[0].trained]
        self.joint = JointOptimizer(steps, traced[0].trained) if self._runs > 1 else None
        self.state = self.joint.tensors if self.joint else [tensor.detach() for tensor in own]
        # None is the global one.
        self.generators: list[Any] = [self.joint and torch.Generator(self._device) for _ in steps]
        self._programs: dict[int, tuple[GradientGraph, Program]] = {}
        try:
            for graph, example in zip(traced, examples, strict=True):
                program = self._program(graph, settings, usual=example is examples[0])
                self._programs[len(example.targets)] = graph, program
        except Exception:
            if self.joint:
                self.joint.release()
            raise

    def __call__(self, batches: Sequence[StepInput]) -> Sums:
        graph, program = self._programs[batches[0].targets.shape[0]]
        prepared = self._prepared(graph, batches)
        with without_autograd():
            results = program(*self.state, *prepared)
        if self.joint:
            self.joint.step(results[: len(graph.trained)], [batch.lr for batch in batches])
        else:
            for weight, gradient in zip(self._trained, results, strict=False):
                if self._compiles and gradient.stride() != weight.stride():
                    gradient = torch.empty_like(weight).copy_(gradient)  # for the fused kernels
                weight.grad = gradient
            self._first.set_rate(batches[0].lr)
            take_step(self._first.parts.optimizer)
        return graph.sums_in(results)

    def _prepared(self, graph: GradientGraph, batches: Sequence[StepInput]) -> list[Tensor]:
        """The host's part: the batch and the random draws."""
        each = [graphs.tensors_of(batch, self._first.parts) for batch in batches]
        if self._compiles and not self.joint:  # which counts on the alignment it was made for
            each = [[tensor.clone() for tensor in each[0]]]
        for run, own in enumerate(each) if graph.draws else ():
            own += graph.drawn(self._channels[run], self._device, self.generators[run])
        return [torch.stack(alike) for alike in zip(*each, strict=True)] if self.joint else each[0]

    @torch.no_grad()
    def _program(self, graph: GradientGraph, settings: Settings, usual: bool) -> Program:
        """An epoch's short last batch is not worth a second recording, or a compilation."""
        module = graph.module
        compiles = settings.compile and usual
        if self.joint and not usual:
            return torch.vmap(module)
        rest = [
            torch.stack([it] * self._runs) if self.joint else it.clone() for it in graph.example
        ]
        with preserved(self.state):
            if self.joint:
                module = graphs.record(torch.vmap(module), [*self.state, *rest])
            if not compiles:
                return with_quicker_kernels(simplified(module)).forward
            module = with_quicker_kernels(module, for_compiler=True)
            module = graphs.record(module, [*self.state, *rest])
        check = Check(self._first.parts, module, self.state, rest, graph.places_of_logged)
        program = compiled(module, check)
        return Captured(program, self.state, rest) if settings.cuda_graphs else program


LEAST_STEPS = 2000  # recording takes as long as it saves in about a thousand


def replay_pays(settings: Settings, step: Step, steps: int) -> bool:
    """Whether to replay a step unasked: only our own chains of layers, on the CPU."""
    parts = step.parts
    ours = is_built_in(settings, "model", "mode", "loss")
    if parts.steps_in_place:  # a replay would hold every gradient
        return False
    if parts.rule.traits.recomputes_blocks:
        return False
    is_chain = isinstance(parts.model, Chain)
    is_long = steps >= LEAST_STEPS
    return ours and is_chain and parts.device.type == "cpu" and is_long and parts.cost.is_short
