"""Recording the tensor operations of a function, hooks and backward pass included."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from fa_runner.streams import global_generator
from fa_runner.torch_compat import argument_names

aten = torch.ops.aten
_DRAWS = (aten.bernoulli_.float, aten.normal_.default, aten.uniform_.default)
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
_CONSTANTS = (aten.scalar_tensor.default, aten.arange.default)
_READERS = (aten.where.self, aten.eq.Tensor)


class Untraceable(Exception):
    """The message completes "…, because"."""


@dataclass(frozen=True)
class Draw:
    """Random numbers that the graph takes as an input, so that each run can have its own stream."""

    fill: Callable[..., Tensor]  # gives them, from an empty tensor and a generator
    like: Tensor


def record(function: Callable[..., Any], inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Runs the function once, with all its effects."""
    module = make_fx(function, decomposition_table=_SPELLED_OUT)(*inputs)
    for node in list(module.graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):  # there is no autograd left
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
    return _finished(module)


def with_state_as_inputs(module: fx.GraphModule, state: Sequence[Tensor]) -> list[Draw]:
    """Afterwards it takes (*state, *its inputs, *draws), and holds no tensor but literals."""
    graph, draws = module.graph, list[Draw]()
    with graph.inserting_before(next(iter(graph.nodes))):
        slots = {_place(t): graph.placeholder(f"state_{i}") for i, t in enumerate(state)}
    body = next(node for node in graph.nodes if node.op != "placeholder")
    for node in list(graph.nodes):
        if node.op == "get_attr":
            held = getattr(module, node.target)
            if isinstance(held, Tensor) and _place(held) in slots:
                node.replace_all_uses_with(slots[_place(held)])
            elif any(user.target is not aten.lift_fresh_copy.default for user in node.users):
                raise Untraceable("it uses a tensor or a generator that is no weight or buffer")
        elif node.target in _DRAWS or node.target is aten.native_dropout.default:
            first: Any = node.args[0]
            value, options = first.meta["val"], node.args[1:]
            like = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
            with graph.inserting_before(body):
                drawn = graph.placeholder(f"draw_{len(draws)}")
            if node.target in _DRAWS:
                draws.append(Draw(functools.partial(_fill, node.target, options), like))
                node.target, node.args, node.kwargs = aten.clone.default, (drawn,), {}
            else:
                draws.append(Draw(functools.partial(_fused_mask, options), like))
                node.target, node.args = _dropped, (first, drawn, options[0])
        elif _draws_inside(node):
            name = str(node.target).split(".")[1].strip("_")
            raise Untraceable(
                f"it draws random numbers inside {name}, which a recording cannot repeat"
            )
    _finished(module)
    return draws


def has_fused_attention(module: fx.GraphModule) -> bool:
    return any("scaled_dot_product" in str(node.target) for node in module.graph.nodes)


def free_of_layouts(module: fx.GraphModule) -> fx.GraphModule:
    """With an axis for the runs in front, tensors lie otherwise in memory than when recorded."""
    for node in module.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target in (aten.as_strided.default, aten.as_strided_.default):
            raise Untraceable("it depends on how its tensors lie in memory")
        elif "memory_format" in node.kwargs:
            node.kwargs = {k: v for k, v in node.kwargs.items() if k != "memory_format"}
    return _finished(module)


def without_idle_calls(module: fx.GraphModule) -> fx.GraphModule:
    """Batching leaves many views that change nothing, and constants that are made in each step."""
    for node in list(module.graph.nodes):
        if node.target in _VIEWS and node.meta["val"].shape == node.args[0].meta["val"].shape:
            node.replace_all_uses_with(node.args[0])
        elif node.target in _CONSTANTS and all(user.target in _READERS for user in node.users):
            setattr(module, node.name, node.target(*node.args, **node.kwargs))
            node.op, node.target, node.args, node.kwargs = "get_attr", node.name, (), {}
    return _finished(module)


@contextlib.contextmanager
def preserved(state: Sequence[Tensor]) -> Iterator[None]:
    saved = [tensor.detach().clone() for tensor in state]
    try:
        yield
    finally:
        for tensor, value in zip(state, saved, strict=True):
            tensor.data.copy_(value)


def _finished(module: fx.GraphModule) -> fx.GraphModule:
    # Batch norm updates its statistics without saying so, but its result is always used.
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _place(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _fill(operation: Any, arguments: Sequence[Any], tensor: Tensor, generator: Any) -> Tensor:
    return operation(tensor, *arguments, generator=generator)


def _fused_mask(options: Sequence[Any], tensor: Tensor, generator: Any) -> Tensor:
    """The mask that a GPU's dropout kernel would draw. It takes none but the global generator."""
    if generator is None:
        return aten.native_dropout(tensor, *options)[1]
    shared = global_generator(tensor.device)
    before = shared.get_state()
    shared.set_state(generator.get_state())
    mask = aten.native_dropout(tensor, *options)[1]
    generator.set_state(shared.get_state())
    shared.set_state(before)
    return mask


def _dropped(inputs: Tensor, mask: Tensor, p: float) -> tuple[Tensor, Tensor]:
    return inputs * mask * (1 / (1 - p)), mask


def _draws_inside(node: fx.Node) -> bool:
    """Fused attention and recurrence draw only if they have dropout."""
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
