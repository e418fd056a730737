"""The options of code that was given in Python, between their own types and those of a config.

A config has a list for a tuple, and a name for the member of an Enum.
"""

import typing
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

from fa_runner.errors import SetupError, listing
from fa_runner.options import Option, declared


def fits_config(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(fits_config(item) and not isinstance(item, Enum) for item in value)
    if isinstance(value, Enum):
        return value.name in type(value).__members__
    if type(value) is str:
        return "${" not in value and value != "???"  # which Hydra would not take as text
    return type(value) in (type(None), bool, int, float)


def in_config(value: Any) -> Any:
    if type(value) in (tuple, list):
        return [in_config(item) for item in value]
    return value.name if isinstance(value, Enum) else value


def enum_of(option: Option) -> type[Enum] | None:
    """By its default or its annotation."""
    kinds = (type(option.default), option.annotation, *typing.get_args(option.annotation))
    return next((it for it in kinds if isinstance(it, type) and issubclass(it, Enum)), None)


def from_config(target: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    options = declared(target)
    return {
        name: _restored(name, options[name], value) if name in options else value
        for name, value in values.items()
    }


def _restored(name: str, option: Option, value: Any) -> Any:
    kind = enum_of(option)
    if kind and isinstance(value, str) and value in kind.__members__:
        return kind[value]
    if kind and value is not None and isinstance(option.default, Enum):
        raise SetupError(f"{name} must name one of {listing(kind.__members__)}, not {value!r}.")
    if type(option.default) is tuple and isinstance(value, list):
        is_default = fits_config(option.default) and repr(value) == repr(in_config(option.default))
        return option.default if is_default else tuple(value)
    return value
