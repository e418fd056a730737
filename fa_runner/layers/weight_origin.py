"""Weights with no module of their own: which parameters they come from, and a module for each."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fa_runner.layers.calls import function_name, tensors_in
from fa_runner.torch_compat import in_transform, unseen_by_modes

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
class WeightOrigin:
    """Which of the model's parameters a tensor was computed from, with no data."""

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


class WeightOrigins:
    """The origins of the tensors that are computed from the model's own. All others are data."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, WeightOrigin]] = {}
        self._selections: dict[int, tuple[Tensor, Selection]] = {}

    def selection(self, tensor: Any) -> Selection | None:
        if id(tensor) in self._selections:
            return self._selections[id(tensor)][1]
        is_stack = self._is_parameter(tensor) and tensor.ndim == 3
        return Selection(tensor, lambda stack: stack) if is_stack else None

    def of(self, tensor: Any) -> WeightOrigin | None:
        return self._known.get(id(tensor), (None, None))[1]

    def assign(self, value: Any, origin: WeightOrigin) -> None:
        for tensor in tensors_in(value):
            if origin.parameters or not isinstance(tensor, nn.Parameter):
                self._known[id(tensor)] = tensor, origin

    def follow(
        self,
        func: Callable[..., Any],
        args: Any,
        kwargs: Any,
        result: Any,
        frames: tuple[Frame, ...] = (),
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
        joined = _join(origins, frames, name in _SPREADING)
        for index, tensor in enumerate(results):
            origin = joined
            if self._is_parameter(tensor):
                continue
            if name in _SELECTING and joined.parameters:
                origin = replace(joined, part=(*joined.part, _selection(args, kwargs, index)))
            elif name in _TRANSPOSING and _is_transpose(tensor, args):
                origin = replace(joined, transposes=args[0])
            self.assign(tensor, origin)

    def _is_parameter(self, tensor: Tensor) -> bool:
        """Whether it is a parameter, or a weight that a hook has put in a parameter's place."""
        origin = self.of(tensor)
        return bool(origin and origin.is_root and origin.parameters)


def common_start(chains: Iterable[tuple[Frame, ...] | None]) -> tuple[Frame, ...]:
    first, *others = (chain for chain in chains if chain is not None)
    while any(chain[: len(first)] != first for chain in others):
        first = first[:-1]
    return first


def _join(origins: list[WeightOrigin], frames: tuple[Frame, ...], spreads: bool) -> WeightOrigin:
    return WeightOrigin(
        frozenset().union(*(origin.parameters for origin in origins)),
        tuple(dict.fromkeys(step for origin in origins for step in origin.part)),
        frozenset().union(*(origin.roots for origin in origins)),
        common_start([frames, *(origin.within for origin in origins)]),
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


Form = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # of inputs, weight and bias


class FunctionalWeight(nn.Module):
    """A module for a weight that has none. `sources` are its parameters, the largest first."""

    def __init__(
        self, form: Any, origin: WeightOrigin, sources: list[Root], bias: tuple[str, Root] | None
    ) -> None:
        super().__init__()
        self.form = form
        self.origin = origin
        self.route: Form | None = None  # the latest call's map, where each has its own
        self.computed = False
        self.takes_constants = False  # its input may come from the model's own tensors
        self._sources = sources
        self._bias = bias
        self._operands: Any = None
        self._applied: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"route": None}

    def sources(self) -> list[Tensor]:
        return [getattr(*root) for root in self._sources]

    @property
    def weight(self) -> Tensor:
        first = getattr(*self._sources[0])
        return self._applied.to(first) if self.computed else first

    @property
    def bias(self) -> Tensor | None:
        return getattr(*self._bias[1]) if self._bias else None

    def remember(self, weight: Tensor) -> None:
        if self.computed and not in_transform():
            self._applied = weight.detach()

    def run(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, bias_origin: WeightOrigin | None
    ) -> Tensor:
        self.remember(weight)
        owns_bias = self._bias and bias_origin and bias_origin.parameters == {self._bias[0]}
        self._operands = weight, bias if owns_bias else None
        try:
            output = self(inputs)
        finally:
            self._operands = None
        if bias is None or owns_bias:
            return output
        # Any other bias is a shift like any other, and has to stay in the graph as one.
        with unseen_by_modes():
            spatial = (1,) * getattr(self.form, "rank", 0)
            return output + bias.reshape(bias.shape + spatial).to(output.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        return (self.route or self.form)(inputs, *self._operands)
