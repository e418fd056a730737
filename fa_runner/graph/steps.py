"""One recorded call of a function or a module, which can be made again on other tensors."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
from torch import Tensor

from fa_runner.layers import calls
from fa_runner.layers.weight_origin import FunctionalWeight

# What takes the place of a module, a parameter or a table of buffers, by the id of that.
StandIns = Mapping[int, Any]
NO_STAND_INS: StandIns = MappingProxyType({})


class Value:
    """Stands for a tensor in the arguments of a step. `step` is None for a piece's input."""

    def __init__(self, piece: object, tensor: Tensor, step: "Step | None", follows_cut: bool):
        # In a cycle, the piece's inputs would outlast their step until the collector came.
        self.piece: Callable[[], Any] = weakref.ref(piece)
        self.shape = tensor.shape
        self.is_differentiable = tensor.requires_grad
        self.step = step
        self.follows_cut = follows_cut


class Buffer:
    """Stands for a buffer, which is looked up anew since a copy may have taken its place."""

    def __init__(self, table: dict[str, Any], name: str) -> None:
        self.table = table
        self.name = name


@dataclass(eq=False)
class Step:
    function: Callable[..., Any]
    arguments: Any  # (args, kwargs)
    reads: list[Value]
    modes: list[Callable[[], Any]]  # the model's own `no_grad` and `autocast`
    results: list[Value] = field(default_factory=list)
    answer: Any = None  # of a function that hands a tensor's value to Python
    skips_hooks: bool = False  # of a module, since what they did is among the other steps

    def __post_init__(self) -> None:
        args, kwargs = self.arguments
        self._is_plain = not kwargs and all(isinstance(item, Value) for item in args)
        owner = getattr(self.function, "__self__", None)
        # The function, or the module whose `run` that is.
        self.callee = owner if isinstance(owner, FunctionalWeight) else self.function

    def run(self, values: dict[Value, Tensor], stand_ins: StandIns = NO_STAND_INS) -> bool:
        """Whether the results have the recorded shapes, and a reader the recorded answer."""
        function: Any = stand_ins.get(id(self.callee), self.function)
        if self.skips_hooks:
            function = function.forward
        if self._is_plain and not self.modes:  # the usual case, which has to be quick
            result = function(*[values[value] for value in self.reads])
        else:
            with ExitStack() as modes:
                for mode in self.modes:
                    modes.enter_context(mode())
                args, kwargs = mapped(partial(_tensor_for, values, stand_ins), self.arguments)
                result = function(*args, **kwargs)
        found = [result] if isinstance(result, Tensor) else list(calls.tensors_in(result))
        alike = len(found) == len(self.results)
        for value, tensor in zip(self.results, found, strict=False):
            values[value] = tensor
            alike = alike and tensor.shape == value.shape
        return alike and (self.answer is None or np.array_equal(result, self.answer))


def mapped(change: Callable[[Any], Any], item: Any) -> Any:
    """Quicker than a pytree, and it also enters slices."""
    if type(item) in (tuple, list):
        return type(item)([mapped(change, part) for part in item])
    if isinstance(item, Mapping):
        return {key: mapped(change, part) for key, part in item.items()}
    if isinstance(item, slice):
        return slice(*mapped(change, (item.start, item.stop, item.step)))
    if isinstance(item, tuple) and hasattr(item, "_make"):
        return item._make(mapped(change, tuple(item)))
    return change(item)


def _tensor_for(values: dict[Value, Tensor], stand_ins: StandIns, item: Any) -> Any:
    if isinstance(item, Value):
        return values[item]
    if isinstance(item, Buffer):
        return stand_ins.get(id(item.table), item.table)[item.name]
    return stand_ins.get(id(item), item) if isinstance(item, Tensor) else item
