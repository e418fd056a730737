"""Recording a step's gradients as a graph of tensor operations, and checking that graph.

Hooks and autograd are Python, which can be neither batched over runs nor compiled whole. So one
real step runs under `make_fx`, which notes every tensor operation of its forward and backward pass.
For `h = relu(fc1(x))` under DFA the graph has addmm and relu, and later the mm of e with B; it has
no hook. Weights, buffers and random draws then become its inputs, so that it serves any run of the
same shape. What a graph cannot repeat raises `Unrecordable`, and that run takes the plain step.
"""

import contextlib
import functools
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from fa_runner.errors import first_line
from fa_runner.ranks import world_size
from fa_runner.rules.feedback import Channel, Request
from fa_runner.streams import (
    as_global,
    global_generator,
    global_streams_restored,
    position,
    torch_generators,
)
from fa_runner.torch_compat import (
    argument_names,
    buffers,
    parameters,
    unrecorded,
    writes_in_place,
)
from fa_runner.training.recorded.check import Check, Unrecordable, preserved
from fa_runner.training.setup.assembly import Assembly
from fa_runner.training.step import Step, StepInput
from fa_runner.training.tasks import Sums

aten = torch.ops.aten
_FUSED_DROPOUT = aten.native_dropout.default
_DRAWS = (aten.bernoulli_.float, aten.normal_.default, aten.uniform_.default, _FUSED_DROPOUT)
_MOST_DRAWN_BYTES = 2**28
_LITERAL = aten.lift_fresh_copy.default


@dataclass(frozen=True)
class Draw:
    """Random numbers that the graph takes as an input, so that each run can have its own stream."""

    fill: Callable[..., Tensor]  # gives them, from an empty tensor and a generator
    like: Tensor
    seed: int | None  # of the rule's generator in the recorded step; None for the global one


@functools.cache
@torch.enable_grad()
def _start_autograd() -> None:
    """Within a recording it would start a thread for a pretend GPU, which rules out forking."""
    torch.zeros((), requires_grad=True).backward()


def record(function: Callable[..., Any], inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Runs the function once, with all its effects."""
    sources: list[tuple[int | None, bytes]] = []
    global_seeds = {
        it.initial_seed() for tensor in inputs for it in torch_generators(tensor.device)
    }

    def note_source(operation: Any, tensor: Tensor, *options: Any, generator: Any = None) -> Any:
        if generator is None:
            shared = global_generator(tensor.device)
            seed = shared.initial_seed()  # which is another's under `as_global`
            sources.append((None if seed in global_seeds else seed, position(shared)))
            return NotImplemented  # so the operation is recorded as it is
        # Not every PyTorch can hold a generator in a graph, so the draw is recorded without it.
        with as_global(generator, tensor.device):
            drawn = operation(tensor, *options)
        sources[-1] = generator.initial_seed(), sources[-1][1]
        return drawn

    _start_autograd()
    table = _SPELLED_OUT | {operation: partial(note_source, operation) for operation in _DRAWS}
    module = make_fx(function, decomposition_table=table)(*inputs)
    drawing = (node for node in module.graph.nodes if node.target in _DRAWS)
    for node, source in zip(drawing, sources, strict=True):
        node.meta["source"] = source
    for node in list(module.graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):  # there is no autograd left
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
    return _finished(module)


def with_state_as_inputs(module: fx.GraphModule, state: Sequence[Tensor]) -> list[Draw]:
    """Changes the graph to take (*state, *its inputs, *draws), and to hold only literal tensors."""
    graph = module.graph
    draws = list[Draw]()
    placeholders: dict[object, fx.Node] = {}  # a pass that is repeated draws the same again
    with graph.inserting_before(next(iter(graph.nodes))):
        slots = {_place(t): graph.placeholder(f"state_{i}") for i, t in enumerate(state)}
    body = next(node for node in graph.nodes if node.op != "placeholder")
    for node in list(graph.nodes):
        if node.op == "get_attr":
            held = getattr(module, node.target)
            if isinstance(held, Tensor) and _place(held) in slots:
                slots[_place(held)].meta["val"] = held.detach()
                node.replace_all_uses_with(slots[_place(held)])
            elif isinstance(held, Tensor) and any(
                user.target is not _LITERAL for user in node.users
            ):
                raise Unrecordable("it uses a tensor that is no weight or buffer")
        elif node.target in _DRAWS:
            first: Any = node.args[0]
            value = first.meta["val"]
            options = node.args[1:]
            like = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
            is_fused = node.target is _FUSED_DROPOUT
            source = node.meta["source"]
            key = node.target, options, like.shape, like.stride(), like.dtype, source
            if key not in placeholders:
                with graph.inserting_before(body):
                    placeholders[key] = graph.placeholder(f"draw_{len(draws)}")
                fill: Any = _fused_mask if is_fused else partial(_fill, node.target)
                draws.append(Draw(partial(fill, options), like, source[0]))
            if is_fused:
                node.target = _dropped
                node.args = (first, placeholders[key], options[0])
            else:
                node.target = aten.clone.default
                node.args = (placeholders[key],)
                node.kwargs = {}
        elif _draws_inside(node):
            name = str(node.target).split(".")[1].strip("_")
            raise Unrecordable(
                f"it draws random numbers inside {name}, which a recording cannot repeat"
            )
    if sum(draw.like.nbytes for draw in draws) > _MOST_DRAWN_BYTES:
        raise Unrecordable("it draws more noise in a step than a recording should hold at once")
    _finished(module)
    return draws


def remove_dead_calls(graph: fx.Graph) -> None:
    graph.eliminate_dead_code(lambda node: node.is_impure() or writes_in_place(node.target))


def _finished(module: fx.GraphModule) -> fx.GraphModule:
    remove_dead_calls(module.graph)
    module.recompile()
    return module


def _place(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _fill(operation: Any, arguments: Sequence[Any], tensor: Tensor, generator: Any) -> Tensor:
    return operation(tensor, *arguments, generator=generator)


def _fused_mask(options: Sequence[Any], tensor: Tensor, generator: Any) -> Tensor:
    """The mask that a GPU's dropout kernel would draw. It takes none but the global generator."""
    with as_global(generator, tensor.device) if generator else contextlib.nullcontext():
        return aten.native_dropout(tensor, *options)[1]


def _dropped(inputs: Tensor, mask: Tensor, p: float) -> tuple[Tensor, Tensor]:
    return inputs * mask * (1 / (1 - p)), mask


def _draws_inside(node: fx.Node) -> bool:
    """Whether a kernel draws random numbers. Attention and recurrence do only with dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    names = argument_names(node.target)
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    rates = [given.get(name, 0) for name in ("dropout_p", "dropout") if name in names]
    return any(rates) or not rates


def _norms(tensors: Sequence[Tensor], order: float = 2) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order) for tensor in tensors]


def _scale(tensors: Sequence[Tensor], factor: Tensor) -> None:
    for tensor in tensors:
        tensor.mul_(factor)


# These are what clipping uses, and cannot be batched as they are.
_SPELLED_OUT: dict[Any, Callable[..., Any]] = {
    aten._foreach_norm.Scalar: _norms,
    aten._foreach_mul_.Tensor: _scale,
}


@dataclass
class PassGraph:
    module: fx.GraphModule  # of (*state, *the pass's own inputs, *draws)
    draws: list[Draw]
    requests: list[tuple[int, Request]]  # by the channel's place
    example: list[Tensor]  # all that it takes after the state

    def drawn(
        self, channels: Sequence[Channel], device: torch.device, generator: Any = None
    ) -> list[Tensor]:
        """One run's draws for its next step. `generator` stands for the global one."""
        sources = {
            request.seed: channels[place].next_generator(request.name, request.device)
            for place, request in self.requests
        } | {None: generator}
        return [
            d.fill(torch.empty_like(d.like, device=device), sources[d.seed]) for d in self.draws
        ]


@dataclass
class GradientGraph(PassGraph):
    """Its results are (*gradients, *sums)."""

    trained: list[int]  # the places in the state of the tensors that have a gradient
    sums: list[str]
    counts: dict[str, int]  # the sums that the batch's shape decides

    @property
    def places_of_logged(self) -> list[int]:
        """Where the results have the rule's logged numbers, which may be all rounding."""
        named = enumerate(self.sums, start=len(self.trained))
        return [place for place, name in named if name.startswith("rule/")]

    def sums_in(self, results: Sequence[Tensor]) -> Sums:
        last = results[len(results) - len(self.sums) :]
        return {**dict(zip(self.sums, last, strict=True)), **self.counts}


def state_of(parts: Assembly) -> list[Tensor]:
    """Every tensor that a step reads or changes, but for the optimizer's own."""
    return [*parts.model.parameters(), *parts.model.buffers(), *parts.rule.state.tensors()]


def tensors_of(batch: StepInput, parts: Assembly) -> list[Tensor]:
    """What a recorded step takes of a batch."""
    indices = [batch.indices.to(parts.device)] if parts.rule.traits.needs_indices else []
    return [batch.inputs, batch.targets, *indices]


def record_gradients(step: Step, batch: StepInput) -> GradientGraph:
    """Records and checks one step's gradients, and leaves the run as it was."""
    parts = step.parts
    state = state_of(step.parts)
    if world_size() > 1:
        raise Unrecordable("torchrun spreads each run over its ranks")
    if parts.streams:
        raise Unrecordable("each of its parts has a random stream of its own")
    if parts.task.own_loss and parts.rule.traits.reads_loss:
        raise Unrecordable("its rule reads the loss anew in each step")
    if parts.kfac:
        raise Unrecordable("K-FAC updates its factors only in some steps")
    trained = dict[int, Any]()
    sums = Sums()

    def gradients(*given: Tensor) -> list[Tensor]:
        sums.update(step.gradients(StepInput._make([*given, *batch[len(given) :]])))
        # An optimizer's hook would give a Kolen-Pollack matrix its weight's clipped gradient.
        twins = parts.rule.state.twins()
        found = {i: twins.get(t, t).grad for i, t in enumerate(state) if t.requires_grad}
        trained.update({place: it for place, it in found.items() if it is not None})
        return [*trained.values(), *(it for it in sums.values() if isinstance(it, Tensor))]

    with parts.autocast():
        parts.arguments(batch.inputs)  # cuts off any frozen layers now, outside the recording
    try:
        graph = record_pass(parts, gradients, tensors_of(batch, parts))
    finally:
        step.clear_gradients()
    counts = {name: it for name, it in sums.items() if not isinstance(it, Tensor)}
    names = [name for name in sums if name not in counts]
    return GradientGraph(**vars(graph), trained=list(trained), sums=names, counts=counts)


@contextlib.contextmanager
def _repeatable_convolutions() -> Iterator[None]:
    """cuDNN may sum in another order each time, and a gradient can be all rounding."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic = True
    cudnn.benchmark = False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


@_repeatable_convolutions()
def record_pass(
    parts: Assembly, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]
) -> PassGraph:
    """Records and checks any function of the run's state, and leaves that as it was."""
    state = state_of(parts)
    expected = list[Tensor]()

    def noted(*given: Tensor) -> list[Tensor]:
        results = function(*given)
        with unrecorded():
            expected[:] = [*results, *(tensor.detach().clone() for tensor in state)]
        return results

    before = _host_state()
    channels = parts.rule.state.channels()
    reads_of_step = parts.rule.state.steps.reads
    try:
        # Blocks are checked against the model in their first step, which reads values.
        for is_recorded in (False, True) if parts.rule.traits.owns_pass else (True,):
            with undone(parts), _in_place_only(parts):
                for channel in channels:
                    channel.requests = []
                if is_recorded:
                    module = record(noted, inputs)
                else:
                    function(*inputs)
                changed = _host_state() != before
        requests = [(i, it) for i, c in enumerate(channels) for it in c.requests or ()]
    except Unrecordable:
        raise
    except Exception as error:
        if "data-dependent" in str(error) or "_local_scalar_dense" in str(error):
            raise Unrecordable("it reads a tensor's value in Python") from error
        raise Unrecordable(f"recording it fails ({first_line(error)[:100]})") from error
    finally:
        for channel in channels:
            channel.requests = None
    if parts.rule.state.steps.reads != reads_of_step:
        raise Unrecordable("its rule reads the step's number, which a recording would freeze")
    if changed:
        raise Unrecordable("it draws noise in Python")
    graph = PassGraph(module, with_state_as_inputs(module, state), requests, list(inputs))
    if not {draw.seed for draw in graph.draws} <= {None, *(it.seed for _, it in requests)}:
        raise Unrecordable("it draws from a generator of its own")
    with undone(parts):
        graph.example += graph.drawn(channels, parts.device)
    check = Check(parts, module, state, graph.example)
    cause = "its recorded operations do not give its gradients and statistics"
    check.require_same(check.outcome_of(module), expected, cause)
    return graph


@contextlib.contextmanager
def undone(parts: Assembly) -> Iterator[None]:
    """Steps inside leave the weights, the rule and the random streams as they were."""
    with (
        parts.rule.state.preserved(),
        preserved(state_of(parts)),
        global_streams_restored(parts.device),
    ):
        yield


@contextlib.contextmanager
def _in_place_only(parts: Assembly) -> Iterator[None]:
    """A graph repeats what is written into a tensor, but not that another takes its place."""
    modules = list(parts.model.modules())
    tables: list[Any] = [table for m in modules for table in (parameters(m), buffers(m))]
    held = list(map(dict, tables))
    storage = [(t, t.data) for t in state_of(parts)]
    try:
        yield
        now = state_of(parts)
        kept = len(now) == len(storage) and all(
            tensor is own and tensor.data_ptr() == data.data_ptr()
            for tensor, (own, data) in zip(now, storage, strict=True)
        )
    finally:
        for table, entries in zip(tables, held, strict=True):
            table.update(entries)
        for tensor, data in storage:
            tensor.data = data
    if not kept:
        raise Unrecordable("it replaces a weight or a buffer, and does not change it in place")


def _host_state() -> list[Any]:
    return [torch.initial_seed(), random.getstate(), pickle.dumps(np.random.get_state())]
