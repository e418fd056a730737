"""A digest of a live class, function or value, and of all that it uses.

It goes by bytecode and values, so it needs no source file and is the same in a new process.
Comments, docstrings and line numbers do not count. What a library defines counts by its name.
"""

import builtins
import copyreg
import dis
import functools
import hashlib
import importlib
import importlib.util
import io
import logging
import os
import random
import re
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fa_runner.config.file_watch import lies_in_library
from fa_runner.errors import SetupError
from fa_runner.files import digest_of_file
from fa_runner.jobs.code_digest import VERSIONED
from fa_runner.layers.kinds import REGISTERED

_PLAIN = (type(None), bool, int, float, complex, type(...), type(NotImplemented), range)
# Nothing that is computed depends on these.
_INERT = (
    logging.Logger,
    type(threading.Lock()),
    type(threading.RLock()),
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
# Each run seeds these itself.
_SEEDED = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
# With these, code reaches what it does not name.
_BY_ANY_MEANS = (eval, exec, globals, __import__, importlib.import_module, os.getenv, os.environ)
# Python's own records, some of which it adds only on first use.
_RECORDS = {
    *("__doc__", "__module__", "__firstlineno__", "__static_attributes__", "__slotnames__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__orig_bases__"),
    *("__parameters__", "__dataclass_fields__", "__dataclass_params__", "_abc_impl"),
}
_READS_FILE = re.compile(
    r"(torch|numpy|pandas|_?pickle|json|joblib|safetensors)\b.*\.(load(txt|_file)?|fromfile|read_\w+)"
)
_UNDEFINED = "<undefined>"


class ObjectDigest:
    """`name` is what an error calls the object. Raises SetupError if an edit could go unseen.

    `may_read` is for a data set, since what it reads from any file is in the data's fingerprint.
    """

    def __init__(self, value: Any, name: str, may_read: bool = False) -> None:
        self.libraries: dict[str, Path] = {}
        self.tensors: list[torch.Tensor] = []
        self.modules: list[torch.nn.Module] = []
        self.bytecode: list[types.CodeType] = []
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}  # it holds each object, so no id is used again
        self._names = [name]
        self._names_a_file = False
        self._reader: str | None = None
        try:
            self._add(value)
        except RecursionError:
            raise SetupError(f"{name} uses a value that is nested too deeply to compare.") from None
        if self._reader and not (self._names_a_file or may_read):
            raise SetupError(
                f"{self._reader} reads a file that the code does not name in full, so a change of "
                "it would go unnoticed. Write its whole path, or load it before and use the values."
            )
        self._write(_version_of_library(value))
        self.text = self._hash.hexdigest()[:16]

    def _write(self, *words: object) -> None:
        self._hash.update(ascii(words).encode())

    def _add_named(self, name: str, value: Any) -> None:
        self._names.append(name)
        self._write(name)
        self._add(value)
        self._names.pop()

    def _refusal(self, what: str) -> SetupError:
        return SetupError(
            f"{' → '.join(self._names)} {what}, so an edit could go unnoticed and an earlier run "
            "pass for a new one. Use a plain value, tensor, function or class in its place."
        )

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN:
            self._write(value)
        elif kind is str or isinstance(value, Path):
            self._add_text(str(value))
        elif kind is bytes:
            self._write(hashlib.sha256(value).digest())
        elif kind is tuple:
            self._add_items(value)
        elif kind in (set, frozenset):
            self._write("set", sorted(map(self._digest_apart, value)))
        elif any(value is means for means in _BY_ANY_MEANS):
            raise self._refusal("can reach values that the code does not name")
        elif _is_inert(value):
            self._write("inert")
        elif id(value) in self._seen:
            self._write("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_object(value)

    def _add_text(self, text: str) -> None:
        """A text may name a file of weights or a saved model, which the code loads."""
        self._write(text)
        is_model = text and os.path.isfile(f"{text}/config.json")  # noqa: PTH113
        for path in sorted(Path(text).iterdir()) if is_model else [text]:
            if os.path.isfile(path) and os.access(path, os.R_OK):  # noqa: PTH113, since Path fails on a long text
                self._write(digest_of_file(Path(path)))
                self._names_a_file = True

    def _add_items(self, items: Any) -> None:
        self._write(type(items).__name__, len(items))
        for item in items:
            self._add(item)

    def _digest_apart(self, value: Any) -> str:
        """For the members of a set, whose order differs between processes."""
        whole = self._hash
        seen = self._seen
        self._hash = hashlib.sha256()
        self._seen = dict(seen)
        self._add(value)
        digest = self._hash.hexdigest()
        self._hash = whole
        self._seen = seen
        return digest

    def _add_object(self, value: Any) -> None:
        kind = type(value)
        is_function = kind in (types.FunctionType, types.BuiltinFunctionType)
        if is_function and _READS_FILE.fullmatch(f"{value.__module__}.{value.__name__}"):
            self._reader = " → ".join(self._names)
        if kind is list:
            self._add_items(value)
        elif kind in (dict, types.MappingProxyType):
            self._add_mapping(value)
        elif isinstance(value, types.ModuleType):
            self._add_module(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif kind is types.FunctionType:
            self._add_function(value)
        elif kind is types.CodeType:
            self._add_code(value)
        elif kind is types.BuiltinFunctionType:
            self._write(value.__module__, value.__qualname__)
            self._add(value.__self__)
        elif kind is types.MethodType:
            self._add((value.__func__, value.__self__))
        elif isinstance(value, staticmethod | classmethod):
            self._add((kind, value.__func__))
        elif isinstance(value, property):
            self._add((value.fget, value.fset, value.fdel))
        elif isinstance(value, weakref.ref):
            self._add(value())
        elif isinstance(value, torch.Tensor):
            self._add_tensor(value)
        elif isinstance(value, torch.nn.Module):  # one with a parametrization cannot be pickled
            self.modules.append(value)
            self._add((kind, _state_of(value)))
        elif kind.__module__ == "torch._ops" and str(value).startswith("aten."):
            self._write(str(value))
        elif isinstance(value, np.ndarray) and kind is np.ndarray and not value.dtype.hasobject:
            self._write(value.dtype.descr, value.shape, hashlib.sha256(value.tobytes()).digest())
        else:
            self._add_pickled(value)

    def _add_mapping(self, mapping: Any) -> None:
        self._write("dict", len(mapping))
        for key, item in list(mapping.items()):
            self._add(key)
            self._add_named(key if type(key) is str else "an item", item)

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        self.tensors.append(tensor)
        if torch.nn.parameter.is_lazy(tensor):
            self._write("lazy")
            return
        self._write(tensor.dtype, tuple(tensor.shape), tensor.requires_grad)
        if not tensor.is_meta:
            numbers = tensor.detach().cpu().to_dense().resolve_conj().flatten()
            packed = numbers.clone(memory_format=torch.contiguous_format)
            self._hash.update(packed.view(torch.uint8).numpy().data)

    def _add_pickled(self, value: Any) -> None:
        """By what pickle would store of it."""
        kind = type(value)
        reducer = copyreg.dispatch_table.get(kind)
        try:
            parts = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            raise self._refusal(f"is a {kind.__name__}, whose state cannot be read") from None
        if isinstance(parts, str):  # it is stored by name, as a cached function is
            self._write(parts, getattr(value, "__module__", None))
            self._add((kind, getattr(value, "__wrapped__", None)))
            return
        self._add((kind, *parts[:3]))
        for items in parts[3:5]:
            self._add(list(items or ()))

    def _add_module(self, module: types.ModuleType) -> None:
        self._write(module.__name__)
        if module.__name__ == "__main__":
            raise self._refusal("is the whole notebook")
        if not self._is_library(module.__name__):
            members = vars(module).items()
            self._add_mapping({name: it for name, it in members if not name.startswith("__")})

    def _add_class(self, kind: type) -> None:
        self._write(kind.__name__)
        self._add(REGISTERED.get(kind))
        if self._is_library(kind.__module__) and "<locals>" not in kind.__qualname__:
            self._write(kind.__module__)
            # A cell may have replaced one of its methods.
            members = (member for base in kind.__mro__ for member in vars(base).items())
            self._add_mapping({name: it for name, it in members if is_own_function(it)})
            return
        self._add((type(kind), *kind.__bases__))
        self._add_mapping({name: it for name, it in vars(kind).items() if name not in _RECORDS})

    def _add_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if is_own_function(function):
            self._add_code(code)
            for name, value in self._globals_of(code, function.__globals__):
                self._add_named(name, value)
        else:
            self._write(function.__module__, function.__qualname__)
            if self._is_library(function.__module__) and _is_known_by_name(function):
                return
        # A library's decorator has the user's function in its closure.
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add_named(name, _content_of(cell))
        self._add((function.__defaults__, function.__kwdefaults__, vars(function)))

    def _add_code(self, code: types.CodeType) -> None:
        self.bytecode.append(code)
        self._write(code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
        self._write(code.co_varnames, code.co_exceptiontable, code.co_flags & _KINDS_OF_CALL)
        for instruction in dis.get_instructions(code):
            self._write(instruction.opname)
            if instruction.opcode in dis.hasname and instruction.argval in ("environ", "getenv"):
                raise self._refusal("reads the environment")
            if instruction.opcode in dis.hasconst:
                self._add(code.co_consts[instruction.arg or 0])
            else:
                self._write(instruction.argval)

    def _globals_of(self, code: types.CodeType, scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """What the code reads from its module, and what it imports."""
        instructions = [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"]
        for place, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name != "__name__":
                value = scope.get(name, getattr(builtins, name, _UNDEFINED))
                yield self._member_of(name, value, instructions[place + 1 :])
            elif instruction.opname == "IMPORT_NAME":
                level, members = (it.argval for it in instructions[place - 2 : place])
                yield name, self._imported(name, scope, members, level)
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield from self._globals_of(constant, scope)

    def _member_of(
        self, name: str, value: Any, following: list[dis.Instruction]
    ) -> tuple[str, Any]:
        """Of a module, only the member that is used counts."""
        for instruction in following:
            is_access = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
            if not (is_access and isinstance(value, types.ModuleType)):
                break
            self._is_library(value.__name__)
            name = f"{name}.{instruction.argval}"
            value = getattr(value, instruction.argval, _UNDEFINED)
        return name, value

    def _imported(self, name: str, scope: dict[str, Any], members: Any, level: int) -> Any:
        if level == 0 and self._is_library(name):
            return name
        try:
            return __import__(name, scope, None, members or (), level)
        except ImportError:
            return _UNDEFINED

    def _is_library(self, module: str | None) -> bool:
        """Also takes note of the library, for the versions that a result records."""
        top = str(module).partition(".")[0]
        if top in VERSIONED and top != "__main__":
            return True
        if place := _place_of_library(top):
            self.libraries[top] = place
        return place is not None


_KINDS_OF_CALL = 0x04 | 0x08 | 0x20  # the flags for *args, **kwargs and a generator


def is_from_library(value: Any) -> bool:
    top = str(getattr(value, "__module__", "__main__")).partition(".")[0]
    return top != "__main__" and (top in VERSIONED or _place_of_library(top) is not None)


def _place_of_library(top: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):  # such as a notebook's own module, which has no spec
        return None
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    place = next(filter(None, places), None)
    return Path(place) if place and top != "__main__" and lies_in_library(place) else None


def _version_of_library(value: Any) -> str | None:
    """If a library's own builder is given, an upgrade is an edit."""
    while isinstance(value, functools.partial):
        value = value.func
    top = str(getattr(value, "__module__", None)).partition(".")[0]
    is_counted = top not in VERSIONED and is_from_library(value)
    return str(getattr(sys.modules.get(top), "__version__", None)) if is_counted else None


def is_own_function(value: Any) -> bool:
    """By where it was defined, since a decorator takes over the name of what it wraps."""
    if not isinstance(value, types.FunctionType):
        return False
    top = str(value.__globals__.get("__name__")).partition(".")[0]
    return top == "__main__" or not (top in VERSIONED or _place_of_library(top))


def _is_known_by_name(function: types.FunctionType) -> bool:
    return "<locals>" not in function.__qualname__ and not is_own_function(
        getattr(function, "__wrapped__", None)
    )


def _state_of(module: torch.nn.Module) -> dict[str, Any]:
    """Without the keys of its hooks, which count all the hooks that the process has had."""
    state = dict(vars(module))
    for name, member in state.items():
        if name.startswith("_") and "_hooks" in name and isinstance(member, dict):
            state[name] = list(member.values())
    return state


def _is_inert(value: Any) -> bool:
    is_output = isinstance(value, io.TextIOBase) and not value.closed and not value.readable()
    is_stream = value is sys.stdout or value is sys.stderr
    return is_output or is_stream or isinstance(value, _INERT) or any(value is g for g in _SEEDED)


def _content_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNDEFINED
