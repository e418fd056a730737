"""The step of one run, or of several at once, from the recorded graph of the first."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fa_runner.config.settings import Settings
from fa_runner.errors import first_line
from fa_runner.training.batches import StepInput
from fa_runner.training.step import Step
from fa_runner.training.tally import Sums
from fa_runner.training.traced import graphs
from fa_runner.training.traced.compiling import Captured, Program, compiled
from fa_runner.training.traced.gradients import GradientGraph, trace_gradients
from fa_runner.training.traced.graphs import Untraceable
from fa_runner.training.traced.joint import JointState
from fa_runner.training.traced.purity import impure_code
from fa_runner.training.traced.updates import update_of


class TracedStep:
    """With several runs, every tensor has a first axis for them, and so has each of the sums."""

    def __init__(
        self, steps: Sequence[Step], examples: Sequence[StepInput], settings: Settings
    ) -> None:
        """`examples` are batches of the first run, one of each size, with the usual size first."""
        first, self._runs = steps[0], len(steps)
        self._device = first.parts.device
        update_of(first.parts.optimizer)
        if cause := impure_code(settings):
            raise Untraceable(cause)
        if settings.precision == "tf32" and first.parts.rule.plan.assignment.default.owns_pass:
            raise Untraceable("a recording would use TF32 in the passes that have to do without")
        traced = [trace_gradients(first, example) for example in examples]
        if self._runs > 1 and graphs.has_fused_attention(traced[0].module):
            with sdpa_kernel(SDPBackend.MATH):  # since the fused kernels cannot be batched
                traced = [trace_gradients(first, example) for example in examples]
        self.state = JointState([step.parts for step in steps], traced[0].trained)
        self._optimizer = None if settings.compile else self.state.optimizer([s.lr for s in steps])
        self._steps = self.state.steps()
        self.generators: list[Any] = [None]  # the global one
        if self._runs > 1:
            self.generators = [torch.Generator(self._device) for _ in steps]
        self._programs: dict[int, tuple[GradientGraph, Program]] = {}
        try:
            for graph, example in zip(traced, examples, strict=True):
                program = self._program(graph, example, settings, usual=example is examples[0])
                self._programs[len(example.targets)] = graph, program
        except Untraceable:
            self.state.release()
            raise

    @torch.no_grad()
    def __call__(self, batches: Sequence[StepInput]) -> Sums:
        graph, program = self._programs[batches[0].targets.shape[0]]
        results = program(*self._held, *self._prepared(graph, batches, self.generators))
        if self._optimizer:
            self._optimizer.step(results[: len(graph.trained)], [batch.lr for batch in batches])
        self._steps += 1
        return graph.sums_in(results)

    @property
    def _held(self) -> list[Tensor]:
        return self.state.tensors if self._optimizer else self.state.with_moments

    def _prepared(
        self, graph: GradientGraph, batches: Sequence[StepInput], generators: list[Any]
    ) -> list[Tensor]:
        """The host's part: the batch, the random draws and the rate."""
        if self._runs == 1:
            # Compiled code counts on the alignment and the strides that it was made for.
            prepared = [batches[0].inputs.clone(), batches[0].targets.clone()]
        else:
            prepared = [torch.stack([batch[part] for batch in batches]) for part in (0, 1)]  # type: ignore[misc]
        for draw in graph.draws:
            each = [
                draw.fill(torch.empty_like(draw.like, device=self._device), g) for g in generators
            ]
            prepared.append(each[0] if self._runs == 1 else torch.stack(each))
        if not self._optimizer:
            corrections = self.state.update.corrections(
                self.state.trained[0].group, self._steps + 1
            )
            rows = torch.tensor([[batch.lr, *corrections] for batch in batches])
            prepared.append(
                (rows if self._runs > 1 else rows[0]).to(self._device, non_blocking=True)
            )
        return prepared

    @torch.no_grad()
    def _program(
        self, graph: GradientGraph, example: StepInput, settings: Settings, usual: bool
    ) -> Program:
        spare = [torch.Generator(self._device)] * self._runs
        held, rest = self._held, self._prepared(graph, [example] * self._runs, spare)
        function: Any = graph.module if self._optimizer else self._whole_step(graph)
        if self._runs > 1:
            graphs.free_of_layouts(graph.module)
            function = torch.vmap(function)
        try:
            with graphs.preserved(held), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                module = graphs.record(function, [*held, *rest])
        except RuntimeError as error:
            raise Untraceable(f"it cannot be batched ({first_line(error)[:100]})") from error
        # An epoch's short last batch is not worth a compilation of its own.
        if not (settings.compile and usual):
            return graphs.without_idle_calls(module).forward
        program = compiled(module, [*held, *rest])
        return Captured(program, held, rest) if settings.cuda_graphs else program

    def _whole_step(self, graph: GradientGraph) -> Program:
        state, moments = self.state, len(self.state.with_moments)

        def whole_step(*tensors: Tensor) -> Sequence[Tensor]:
            own, (rate, *corrections) = tensors[: len(state.tensors)], tensors[-1].unbind()
            results = graph.module(*own, *tensors[moments:-1])
            remaining = iter(tensors[len(own) : moments])
            for trained, gradient in zip(state.trained, results, strict=False):
                its_moments = itertools.islice(remaining, len(trained.moments))
                scaled = rate * trained.group.get("lr_scale", 1), *corrections
                state.update.apply(
                    trained.group, scaled, own[trained.place], gradient, *its_moments
                )
            return results[len(graph.trained) :]

        return whole_step
