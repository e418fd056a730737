"""Classes and functions that were handed over in Python, and that no file has.

While a call lasts they are the members of a module, so that a `_target_` can name them.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

MODULE = "__notebook__"


@dataclass(frozen=True)
class GivenCode:
    target: Callable[..., Any]
    digest: str
    libraries: Mapping[str, Path] = field(default_factory=dict)  # where those that it uses lie
    bytecode: Sequence[CodeType] = ()  # of the user's functions that it may call
    defaults_of: str | None = None  # our rule whose values in a `by_mode` it gets


_given: ContextVar[Mapping[str, GivenCode]] = ContextVar("given")


def target_for(name: str) -> str:
    return f"{MODULE}.{name}"


def is_given(target: object) -> bool:
    return str(target).startswith(f"{MODULE}.")


def name_in(target: str) -> str:
    return target.removeprefix(f"{MODULE}.")


def given_code(target: str) -> GivenCode:
    return _given.get()[name_in(target)]


def defaults_of(target: object) -> str | None:
    code = _given.get({}).get(name_in(str(target))) if is_given(target) else None
    return code.defaults_of if code else None


@contextmanager
def importable(given: Mapping[str, GivenCode]) -> Iterator[None]:
    """In this thread alone, since another may have other code under the same names."""
    module = sys.modules.setdefault(MODULE, ModuleType(MODULE))
    vars(module)["__getattr__"] = _member
    token = _given.set(given)
    try:
        yield
    finally:
        _given.reset(token)


def _member(name: str) -> Callable[..., Any]:
    if name not in _given.get({}):
        raise AttributeError(name)
    return _given.get()[name].target
