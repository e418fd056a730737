"""Putting back whatever a user's rule keeps, after a pass that it must not learn from.

A rule may keep its state anywhere: in a counter, a list, a tensor, an optimizer or an object of its
own. So all that can be reached from it is noted, and is later restored in place. Objects keep their
identity, and an optimizer still holds the tensors that the rule has.
"""

import array
import copy
import io
import logging
import random
import tempfile
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fa_runner.errors import SetupError
from fa_runner.rules.base import Rule

_ATOMS = (type(None), int, float, complex, str, bytes)
_OUTSIDE = (type, ModuleType, logging.Logger, io.IOBase)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread)
_ABSENT = object()
_MOST_COPIED_BYTES = 2**25  # of weights. Any more wait in a temporary file.


def is_users(rule: Rule) -> bool:
    """Our own rules keep all that changes in their `state_dict`."""
    return not _is_ours(type(rule))


def mentions(rule: Rule, name: str) -> bool:
    """Whether one of the methods that a user has written has an attribute of this name."""
    return any(name in _names_in(method.__code__) for method in _methods_of(rule))


class Snapshot:
    """Notes the state of the rules, and of what else they may change, until `restore()`."""

    def __init__(self, rules: list[Rule], others: list[Any]) -> None:
        self._undo: list[Callable[[], object]] = []
        self._met: dict[int, Any] = {}
        self._stand_ins: dict[int, Any] = {}
        self._pending: list[Any] = [*rules, *others]
        self._weight_bytes = 0
        self._file: _WeightFile | None = None
        self._packages = {_package(kind) for rule in rules for kind in _own_classes(rule)}
        for method in (method for rule in rules for method in _methods_of(rule)):
            self._note_variables(method)
        while self._pending:
            value = self._pending.pop()
            if id(value) not in self._met and not self._is_outside(value):
                self._met[id(value)] = value
                self._note_contents(value)
                self._note_attributes(value)

    def restore(self) -> None:
        for undo in reversed(self._undo):
            undo()
        if self._file:
            self._file.close()

    def _is_outside(self, value: Any) -> bool:
        """What other threads use, such as a logger's queue, must not be wound back."""
        if type(value) in _ATOMS or isinstance(value, _OUTSIDE):
            return True
        if isinstance(value, Rule) or _package(type(value)) in self._packages:
            return False
        if isinstance(value, torch.nn.Module):
            return False
        held = getattr(value, "__dict__", {}).values()
        return _is_ours(type(value)) or any(isinstance(it, _LOCKS) for it in held)

    def _note_contents(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._note_tensor(value)
        elif isinstance(value, dict):
            self._note_dict(value)
        elif isinstance(value, list | deque):
            items = list(value)
            self._undo.append(partial(_refill, value, value.extend, items))
            for index, item in enumerate(items):
                self._hold(item, partial(value.__setitem__, index))
        elif isinstance(value, set):
            self._undo.append(partial(_refill, value, value.update, set(value)))
            self._pending += value
        elif isinstance(value, tuple | frozenset):
            self._pending += value
        elif isinstance(value, bytearray | array.array):
            self._undo.append(partial(value.__setitem__, slice(None), value[:]))
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, FunctionType | MethodType | partial):
            self._note_callable(value)
        elif undo := _rewinding(value):
            self._undo.append(undo)

    def _note_attributes(self, value: Any) -> None:
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._pending.append(attributes)
        for kind in type(value).__mro__:
            if "__slots__" in vars(kind):
                for slot in vars(kind).values():
                    if isinstance(slot, MemberDescriptorType):
                        self._note_slot(value, slot)
            if _package(kind) in self._packages and id(kind) not in self._met:
                self._met[id(kind)] = kind
                self._note_class(kind)

    def _note_dict(self, table: dict[Any, Any]) -> None:
        entries = dict(table)
        self._undo.append(partial(_restore_dict, table, entries))
        self._pending += entries
        for key, item in entries.items():
            self._hold(item, partial(table.__setitem__, key))

    def _note_slot(self, owner: Any, slot: MemberDescriptorType) -> None:
        try:
            item = slot.__get__(owner)
        except AttributeError:
            self._undo.append(partial(_empty_slot, owner, slot))
            return
        self._undo.append(partial(slot.__set__, owner, item))
        self._hold(item, partial(slot.__set__, owner))

    def _note_class(self, kind: type) -> None:
        entries = _class_variables(kind)
        self._undo.append(partial(_restore_class, kind, entries))
        for name, item in entries.items():
            self._hold(item, partial(setattr, kind, name))

    def _note_callable(self, value: Any) -> None:
        if isinstance(value, MethodType):
            self._pending.append(value.__self__)
        elif isinstance(value, partial):
            self._pending += [value.func, value.args, value.keywords]
        else:
            for cell, item in _filled_cells(value):
                self._undo.append(partial(setattr, cell, "cell_contents", item))
                self._hold(item, partial(setattr, cell, "cell_contents"))

    def _note_variables(self, method: FunctionType) -> None:
        """Those that it may assign as `global` or `nonlocal`. What they hold is not the rule's."""
        scope = method.__globals__
        named = {name: scope[name] for name in _names_in(method.__code__) if name in scope}
        self._undo.append(partial(scope.update, named))
        for cell, item in _filled_cells(method):
            self._undo.append(partial(setattr, cell, "cell_contents", item))

    def _note_tensor(self, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return
        self._undo.append(partial(_restore_tensor, tensor, tensor.data, self._kept(tensor)))
        if tensor.is_leaf and tensor.requires_grad:
            self._undo.append(partial(setattr, tensor, "grad", tensor.grad))
            self._pending.append(tensor.grad)

    def _kept(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Gives the tensor's present values later."""
        if isinstance(tensor, torch.nn.Parameter) and _is_plain(tensor.data):
            self._weight_bytes += tensor.nbytes
            if self._weight_bytes > _MOST_COPIED_BYTES:
                with suppress(OSError):  # such as a full disk
                    self._file = self._file or _WeightFile()
                    return self._file.add(tensor.data)
        values = tensor.data.clone()
        return lambda: values

    def _hold(self, item: Any, replace: Callable[[Any], object]) -> None:
        self._pending.append(item)
        if (stand_in := self._standing_in(item)) is not item:
            replace(stand_in)

    def _standing_in(self, item: Any) -> Any:
        """An iterator cannot be wound back, so the pass gets another in its place."""
        if type(item) is tuple:
            items = tuple(map(self._standing_in, item))
            return item if all(a is b for a, b in zip(items, item, strict=True)) else items
        if not hasattr(type(item), "__next__") or hasattr(item, "__dict__"):
            return item
        if id(item) not in self._stand_ins:
            self._stand_ins[id(item)] = _copy_of_iterator(item)
        return self._stand_ins[id(item)]


class _WeightFile:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def add(self, weight: Tensor) -> Callable[[], Tensor]:
        start = self._file.tell()
        left = _bytes_in(weight.cpu().contiguous())
        while left:
            left = left[self._file.write(left) :]
        return partial(self._read, start, weight)

    def close(self) -> None:
        self._file.close()

    def _read(self, start: int, like: Tensor) -> Tensor:
        values = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        self._file.seek(start)
        left = _bytes_in(values)
        while count := self._file.readinto(left):
            left = left[count:]
        return values.to(like.device)


def _bytes_in(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and tensor.numel() > 1


class _Refusal:
    def __init__(self, iterator: Any) -> None:
        self._name = getattr(iterator, "__qualname__", type(iterator).__name__)

    def __iter__(self) -> "_Refusal":
        return self

    def __next__(self) -> Any:
        raise SetupError(
            f"The rule advances the iterator {self._name} in a measurement, and that cannot be "
            "undone. Compute the value from batch.step, or leave it alone if batch.probing is true."
        )

    def send(self, value: Any) -> Any:
        return next(self)


def _copy_of_iterator(iterator: Any) -> Any:
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return copy.deepcopy(iterator)
    except (TypeError, RuntimeError):
        return _Refusal(iterator)


def _rewinding(value: Any) -> Callable[[], object] | None:
    """For a generator of random numbers."""
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state(legacy=False))
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def _refill(container: Any, fill: Callable[[Any], object], items: Any) -> None:
    if not _are_same(container, items):
        container.clear()
        fill(items)


def _restore_dict(table: dict[Any, Any], entries: dict[Any, Any]) -> None:
    if not (_are_same(table, entries) and _are_same(table.values(), entries.values())):
        table.clear()
        for key, item in entries.items():  # a Counter's `update` would add
            table[key] = item


def _are_same(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True))


def _empty_slot(owner: Any, slot: MemberDescriptorType) -> None:
    with suppress(AttributeError):
        slot.__delete__(owner)


def _restore_class(kind: type, entries: dict[str, Any]) -> None:
    for name in _class_variables(kind).keys() - entries.keys():
        delattr(kind, name)
    for name, item in entries.items():
        if vars(kind).get(name, _ABSENT) is not item:
            setattr(kind, name, item)


def _restore_tensor(tensor: Tensor, data: Tensor, kept: Callable[[], Tensor]) -> None:
    """Through `data`, since a graph that waits for its backward pass may hold the tensor."""
    values = kept()
    if data.layout != torch.strided:
        tensor.data = values
        return
    if not data.equal(values):
        data.copy_(values)
    if tensor.device != data.device or not tensor.is_set_to(data):
        tensor.data = data


def _class_variables(kind: type) -> dict[str, Any]:
    """Without methods and properties."""
    named = vars(kind).items()
    return {k: v for k, v in named if not (k.startswith("__") or hasattr(type(v), "__get__"))}


def _filled_cells(function: FunctionType) -> Iterator[tuple[CellType, Any]]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            yield cell, cell.cell_contents


def _methods_of(rule: Rule) -> Iterator[FunctionType]:
    for kind in _own_classes(rule):
        for member in vars(kind).values():
            while isinstance(member, FunctionType):
                yield member
                member = getattr(member, "__wrapped__", None)


def _names_in(code: CodeType) -> set[str]:
    inner = (it for it in code.co_consts if isinstance(it, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _own_classes(rule: Rule) -> list[type]:
    return [kind for kind in type(rule).__mro__[:-1] if not _is_ours(kind)]


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_ours(kind: type) -> bool:
    return _package(kind) == "fa_runner"
