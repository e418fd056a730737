"""`network.replacing`: passes with other values for the weights, and no copy of the model.

Each function that is given a weight gets its replacement, which is freed when that function has
returned. A weight that is overwritten instead gets its bits back from a copy.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fa_runner.hooks.in_place import MOST_WAITING_BYTES
from fa_runner.layers.calls import function_name

Replacement = Callable[[Tensor], Tensor]

_PROPERTIES_WITH_VALUES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
_READS_NO_VALUE = frozenset(
    {"size", "dim", "numel", "stride", "len", "data_ptr", "element_size", "get_device", "set"}
)


class _AtEachUse(TorchFunctionMode):
    def __init__(self, weights: Iterable[Tensor], replacement: Replacement) -> None:
        super().__init__()
        self.used: set[int] = set()
        self._weights = set(map(id, weights))
        self._replacement = replacement
        self._kept: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._has_weight((*args, *kwargs.values())) and _reads_values(func):
            args = self._replaced(args)
            kwargs = {name: self._replaced(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)

    def _has_weight(self, value: Any) -> bool:
        if type(value) in (tuple, list):
            return any(map(self._has_weight, value))
        return id(value) in self._weights

    def _replaced(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._replaced, value))
        key = id(value)
        if key not in self._weights:
            return value
        if key in self._kept:
            return self._kept[key]
        replaced = self._replacement(value)
        if key in self.used:  # a recurrent cell would otherwise have it made at every time step
            self._kept[key] = replaced
        self.used.add(key)
        return replaced


def _reads_values(func: Any) -> bool:
    name = function_name(func)
    if getattr(func, "__name__", "") == "__get__":
        return name in _PROPERTIES_WITH_VALUES
    is_about_form = name.startswith(("new_", "is_")) or name.endswith("_like")
    return not (is_about_form or name in _READS_NO_VALUE)


def to_overwrite(weights: list[Tensor], make_pass: Callable[[], object]) -> set[Tensor]:
    """The weights that have to hold their replacement themselves.

    Those are the ones that no torch function is given, since TorchScript or an extension may still
    read them. In a small model it is all of them, because watching each function takes a fifth of
    its step.
    """
    if sum(weight.nbytes for weight in weights if weight.requires_grad) <= MOST_WAITING_BYTES:
        return set(weights)
    with _AtEachUse(weights, lambda weight: weight) as seen:
        make_pass()
    return {weight for weight in weights if id(weight) not in seen.used}


@contextmanager
def replacing(
    weights: list[Tensor], overwritten: set[Tensor], replacement: Replacement
) -> Iterator[None]:
    originals: dict[Tensor, Tensor] = {}
    others = [weight for weight in weights if weight not in overwritten]
    with torch.no_grad():
        try:
            for weight in weights:
                if weight in overwritten:
                    originals[weight] = weight.clone()
                    weight.copy_(replacement(weight))
            with _AtEachUse(others, replacement) if others else nullcontext():
                yield
        finally:
            for weight, original in originals.items():
                weight.copy_(original)
