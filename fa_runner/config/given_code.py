"""Classes and functions that were handed over in Python, and that no file has.

While a call lasts they are the members of a module, so that a `_target_` can name them.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

MODULE = "__notebook__"


@dataclass(frozen=True)
class GivenCode:
    target: Callable[..., Any]
    digest: str
    libraries: Mapping[str, Path] = field(default_factory=dict)  # where those that it uses lie


def target_for(name: str) -> str:
    return f"{MODULE}.{name}"


def is_given(target: object) -> bool:
    return str(target).startswith(f"{MODULE}.")


def name_in(target: str) -> str:
    return target.removeprefix(f"{MODULE}.")


def given_code(target: str) -> GivenCode:
    return sys.modules[MODULE].__given__[name_in(target)]


@contextmanager
def importable(given: Mapping[str, GivenCode]) -> Iterator[None]:
    module = ModuleType(MODULE)
    vars(module).update({name: code.target for name, code in given.items()}, __given__=given)
    outer = sys.modules.get(MODULE)  # a model's builder may call load_model
    sys.modules[MODULE] = module
    try:
        yield
    finally:
        if outer:
            sys.modules[MODULE] = outer
        else:
            del sys.modules[MODULE]
