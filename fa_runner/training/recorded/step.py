"""Running a recorded step: for several runs at once, compiled, or replayed as it is.

`graph.py` records the first run's gradients. For a stack of 8, `torch.vmap` turns its products of
(batch, n) by (n, m) into ones of (8, batch, n) by (8, n, m). With `compile`, the update joins the
graph, and Inductor compiles both. The host only prepares the batch, the random draws and the rate.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from fa_runner.config.instantiate import impure_code, targets_in
from fa_runner.config.settings import Settings
from fa_runner.errors import first_line
from fa_runner.models.sequential import Chain
from fa_runner.torch_compat import compile_graph, quiet_vmap, without_autograd
from fa_runner.training.recorded import graph as graphs
from fa_runner.training.recorded.graph import GradientGraph, Unrecordable
from fa_runner.training.recorded.optimizer import JointState, update_of
from fa_runner.training.recorded.simplify import simplified
from fa_runner.training.step import Step, StepInput
from fa_runner.training.tasks import Sums

Program = Callable[..., Sequence[Tensor]]
_COMPILED: dict[Any, Program] = {}


def compiled(module: fx.GraphModule, inputs: Sequence[Tensor]) -> Program:
    """The compiled graph, from a cache. Runs that differ only in seed or rate share it."""
    literals = [getattr(module, n.target).tolist() for n in module.graph.find_nodes(op="get_attr")]
    forms = [(t.shape, t.stride(), t.dtype, t.device) for t in inputs]
    modes = torch.get_num_threads(), torch.get_float32_matmul_precision()
    key = repr((module.code, literals, forms, modes, torch.are_deterministic_algorithms_enabled()))
    if key not in _COMPILED:
        _COMPILED[key] = compile_graph(module, list(inputs))
    return _COMPILED[key]


class Captured:
    """One launch for the whole step. The state stays where it is, and the rest is copied in."""

    def __init__(self, program: Program, state: Sequence[Tensor], rest: Sequence[Tensor]) -> None:
        self._rest, self._graph = [tensor.clone() for tensor in rest], torch.cuda.CUDAGraph()
        with graphs.preserved(state):
            # Kernels are chosen and memory is pooled in the first calls, which cannot be captured.
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):
                    program(*state, *self._rest)
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(self._graph):
                self._results = program(*state, *self._rest)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        for static, tensor in zip(self._rest, tensors[-len(self._rest) :], strict=True):
            static.copy_(tensor)
        self._graph.replay()
        return [result.clone() for result in self._results]


class RecordedStep:
    """With several runs, every tensor has a first axis for them, and so has each of the sums."""

    def __init__(
        self, steps: Sequence[Step], examples: Sequence[StepInput], settings: Settings
    ) -> None:
        """`examples` are batches of the first run, one of each size, with the usual size first."""
        first, self._runs = steps[0], len(steps)
        self._device = first.parts.device
        self._channels = [step.parts.rule.channels() for step in steps]
        update_of(first.parts.optimizer)
        if cause := impure_code(settings):
            raise Unrecordable(cause)
        if settings.precision == "tf32" and first.parts.rule.owns_pass:
            raise Unrecordable("a recording would use TF32 in the passes that have to do without")
        traced = [graphs.record_gradients(first, example) for example in examples]
        if self._runs > 1 and graphs.has_fused_attention(traced[0].module):
            with sdpa_kernel(SDPBackend.MATH):  # since the fused kernels cannot be batched
                traced = [graphs.record_gradients(first, example) for example in examples]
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
        except Unrecordable:
            self.state.release()
            raise

    def __call__(self, batches: Sequence[StepInput]) -> Sums:
        graph, program = self._programs[batches[0].targets.shape[0]]
        prepared = self._prepared(graph, batches, self._channels, self.generators)
        with without_autograd():
            results = program(*self._held, *prepared)
        if self._optimizer:
            self._optimizer.step(results[: len(graph.trained)], [batch.lr for batch in batches])
        self._steps += 1
        return graph.sums_in(results)

    @property
    def _held(self) -> list[Tensor]:
        return self.state.tensors if self._optimizer else self.state.with_moments

    def _prepared(
        self, graph: GradientGraph, batches: Sequence[StepInput], channels: Any, generators: Any
    ) -> list[Tensor]:
        """The host's part: the batch, the random draws and the rate."""
        if self._runs == 1:
            # Compiled code counts on the alignment and the strides that it was made for.
            prepared = [batches[0].inputs.clone(), batches[0].targets.clone()]
        else:
            prepared = [torch.stack([batch[part] for batch in batches]) for part in (0, 1)]  # type: ignore[misc]
        sources = zip(channels, generators, strict=True)
        for each in zip(*(graph.drawn(c, self._device, g) for c, g in sources), strict=True):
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
        spare = (
            [[copy.copy(channel) for channel in self._channels[0]]],
            [torch.Generator(self._device)],
        )
        held = self._held
        rest = self._prepared(graph, [example] * self._runs, *(it * self._runs for it in spare))
        function: Any = graph.module if self._optimizer else self._whole_step(graph)
        if self._runs > 1:
            graphs.free_of_layouts(graph.module)
            quiet_vmap()
            function = torch.vmap(function)
        try:
            with graphs.preserved(held):
                module = graphs.record(function, [*held, *rest])
        except RuntimeError as error:
            raise Unrecordable(f"it cannot be batched ({first_line(error)[:100]})") from error
        # An epoch's short last batch is not worth a compilation of its own.
        if not (settings.compile and usual):
            return simplified(module).forward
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


LEAST_STEPS = 2000  # recording takes as long as it saves in about a thousand


def replay_pays(settings: Settings, step: Step, steps: int) -> bool:
    """Whether to replay a step unasked: only our own code, and only where that keeps every bit."""
    parts = step.parts
    named = (targets_in(settings.plain[group]) for group in ("model", "mode", "loss"))
    ours = all(name.startswith("fa_runner.") for names in named for name in names)
    is_chain = isinstance(parts.model, Chain)
    return ours and is_chain and parts.device.type == "cpu" and steps >= LEAST_STEPS


def replayed(step: Step, examples: Sequence[StepInput]) -> Callable[[StepInput], Sums]:
    """The step with its gradients from a recording. Its own optimizer keeps every bit."""
    state, device = graphs.state_of(step.parts), step.parts.device
    recorded = {len(batch.targets): graphs.record_gradients(step, batch) for batch in examples}
    for graph in recorded.values():
        simplified(graph.module)
    values, channels = [tensor.detach() for tensor in state], step.parts.rule.channels()

    def replay(batch: StepInput) -> Sums:
        graph = recorded[batch.targets.shape[0]]
        draws = graph.drawn(channels, device)
        with without_autograd():
            results = graph.module.forward(*values, batch.inputs, batch.targets, *draws)
        for place, gradient in zip(graph.trained, results, strict=False):
            state[place].grad = gradient
        step.update(batch.lr)
        return graph.sums_in(results)

    return replay
