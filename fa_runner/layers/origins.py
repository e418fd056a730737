"""Following the tensors that are computed from a model's own, with no data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fa_runner.layers.calls import function_name, tensors_in

Root = tuple[nn.Module, str]  # an attribute: a parameter, a buffer or any other tensor
Frame = tuple[str, int]  # one call of a module: its name and a serial number

# Only the type or the shape of their other arguments counts.
_LIKE = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
_SELECTING = frozenset(
    {"getitem", "select", "narrow", "chunk", "split", "split_with_sizes", "tensor_split", "unbind"}
)
_SPREADING = frozenset({"expand", "expand_as", "repeat", "tile", "broadcast_to"})
_TRANSPOSING = frozenset({"t", "T", "mT", "transpose", "swapaxes", "swapdims", "permute"})
_TAKING = _TRANSPOSING | {"getitem", "index_select", "select", "squeeze", "to", "contiguous"}


@dataclass(frozen=True)
class Origin:
    parameters: frozenset[str] = frozenset()
    part: tuple[str, ...] = ()  # the slices that were taken, which tell `w[0]` from `w[1]`
    roots: frozenset[Root] = field(default=frozenset(), repr=False)
    within: tuple[Frame, ...] | None = None  # the calls that hold all of the computation
    spread: bool = False  # it was repeated, perhaps over the batch
    transposes: Tensor | None = field(default=None, compare=False, repr=False)

    @property
    def is_root(self) -> bool:
        return self.within is None


class Selection(NamedTuple):
    """A tensor that was taken from a stack of matrices, such as `experts[chosen]`."""

    stack: Tensor
    take: Callable[[Tensor], Tensor]  # the same from another tensor of the stack's shape


class Origins:
    """A tensor that has none here is data."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, Origin]] = {}
        self._selections: dict[int, tuple[Tensor, Selection]] = {}

    def selection(self, tensor: Any) -> Selection | None:
        if id(tensor) in self._selections:
            return self._selections[id(tensor)][1]
        is_stack = self._is_parameter(tensor) and tensor.ndim == 3
        return Selection(tensor, lambda stack: stack) if is_stack else None

    def of(self, tensor: Any) -> Origin | None:
        return self._known.get(id(tensor), (None, None))[1]

    def plant(self, value: Any, origin: Origin) -> None:
        for tensor in tensors_in(value):
            if origin.parameters or not isinstance(tensor, nn.Parameter):
                self._known[id(tensor)] = tensor, origin

    def follow(
        self,
        func: Callable[..., Any],
        args: Any,
        kwargs: Any,
        result: Any,
        stack: tuple[Frame, ...] = (),
    ) -> None:
        if not (isinstance(result, Tensor | tuple | list) or func is Tensor.__setitem__):
            return
        name = function_name(func)
        taken = name in _TAKING and isinstance(result, Tensor) and args and result is not args[0]
        if taken and (earlier := self.selection(args[0])):
            take = partial(_taken_further, earlier.take, func, args[1:], kwargs)
            self._selections[id(result)] = result, Selection(earlier.stack, take)
        results = list(tensors_in(args[0] if name == "setitem" else result))
        origins = []
        for operand in tensors_in(args[:1] if name in _LIKE else (args, kwargs)):
            if (origin := self.of(operand)) is None:
                for tensor in results:
                    if not self._is_parameter(tensor):
                        self._known.pop(id(tensor), None)
                return
            origins.append(origin)
        joined = _join(origins, stack, name in _SPREADING)
        for index, tensor in enumerate(results):
            origin = joined
            if self._is_parameter(tensor):
                continue
            if name in _SELECTING and joined.parameters:
                origin = replace(joined, part=(*joined.part, _selection(args, kwargs, index)))
            elif name in _TRANSPOSING and _is_transpose(tensor, args):
                origin = replace(joined, transposes=args[0])
            self.plant(tensor, origin)

    def _is_parameter(self, tensor: Tensor) -> bool:
        """Or what stands in its place. It stays one when a function changes or returns it."""
        origin = self.of(tensor)
        return bool(origin and origin.is_root and origin.parameters)


def common_start(stacks: Iterable[tuple[Frame, ...] | None]) -> tuple[Frame, ...]:
    first, *others = (stack for stack in stacks if stack is not None)
    while any(stack[: len(first)] != first for stack in others):
        first = first[:-1]
    return first


def _join(origins: list[Origin], stack: tuple[Frame, ...], spreads: bool) -> Origin:
    return Origin(
        frozenset().union(*(origin.parameters for origin in origins)),
        tuple(dict.fromkeys(step for origin in origins for step in origin.part)),
        frozenset().union(*(origin.roots for origin in origins)),
        common_start([stack, *(origin.within for origin in origins)]),
        spreads or any(origin.spread for origin in origins),
    )


def _taken_further(take: Any, func: Any, args: Any, kwargs: Any, stack: Tensor) -> Tensor:
    return func(take(stack), *args, **kwargs)


def _selection(args: Any, kwargs: Any, index: int) -> str:
    where = [*args[1:], *kwargs.values()]
    return repr(index if any(True for _ in tensors_in(where)) else (where, index))


def _is_transpose(result: Tensor, args: Any) -> bool:
    if not args or result.ndim != 2 or result.layout != torch.strided:
        return False
    return (result.shape, result.stride()) == (args[0].shape[::-1], args[0].stride()[::-1])
