"""Following each new tensor until it is freed, and what that comes to at another batch size."""

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_runner.layers.calls import tensors_in
from fa_runner.torch_compat import TorchDispatchMode


class Allocation(NamedTuple):
    operator: Any
    shape: torch.Size
    size: int  # in bytes


class Allocations(TorchDispatchMode):
    """What is allocated inside. Tensors that were there before, such as weights, are left out."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[Allocation] = []
        self._changes: list[tuple[int, int]] = []  # an index into `made`, and 1 or, if freed, -1
        self._finalizers: list[Any] = []

    def __exit__(self, *error: Any) -> None:
        """Or a tensor that the model keeps would keep this alive, and with it the model."""
        for finalizer in self._finalizers:
            finalizer.detach()
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = dense((args, kwargs))
        known = set(map(place_of, given))
        for tensor in dense(result):
            if place_of(tensor) not in known:
                known.add(place_of(tensor))
                self._follow(func, tensor)
        self.note(func.overloadpacket, args, given, result)
        return result

    def note(self, operator: Any, args: Any, given: list[Tensor], result: Any) -> None:
        """A subclass sees each operation here."""

    def forget(self, place: int) -> None:
        """And here each storage that is freed."""

    def peak(self, sizes: Sequence[float] | None = None) -> int:
        """The most that was held at once, or would have been with these sizes for `made`."""
        sizes = [made.size for made in self.made] if sizes is None else sizes
        changes = (sign * sizes[index] for index, sign in self._changes)
        return round(max(itertools.accumulate(changes, initial=0.0)))

    def held(self) -> int:
        return sum(sign * self.made[index].size for index, sign in self._changes)

    def _follow(self, operator: Any, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        index = len(self.made)
        self.made.append(Allocation(operator, tensor.shape, storage.nbytes()))
        self._changes.append((index, 1))
        self._finalizers.append(weakref.finalize(storage, self._release, index, place_of(tensor)))

    def _release(self, index: int, place: int) -> None:
        self._changes.append((index, -1))
        self.forget(place)


def powers_of_growth(made: list[Allocation], other: list[Allocation], ratio: float) -> list[int]:
    """With which power of the batch size each of `made` grows. It had `ratio` times the samples.

    The power is 0 for a gradient or a noisy weight, 1 for an activation, and 2 for a matrix of
    the samples' similarities.
    """
    if [it.operator for it in made] == [it.operator for it in other]:
        return [_power(a.size, b.size, ratio) for a, b in zip(made, other, strict=True)]
    # The passes took different paths. What is the same in both does not grow.
    unmatched = Counter(other)
    powers = []
    for allocation in made:
        powers.append(0 if unmatched[allocation] > 0 else 1)
        unmatched[allocation] -= 1
    return powers


def _power(size: int, other: int, ratio: float) -> int:
    if size == other:
        return 0
    is_square = size > 0 and other > 0 and math.isclose(size / other, ratio**2)
    return 2 if is_square else 1


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    """Tensors that share their memory count once."""
    storages = {place_of(tensor): tensor.untyped_storage() for tensor in dense(list(tensors))}
    return sum(storage.nbytes() for storage in storages.values())


def dense(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.layout == torch.strided]


def place_of(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())
