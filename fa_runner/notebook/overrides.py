"""Writing Python's values as the overrides that would be typed after `fa-run -m`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from numbers import Integral
from os import PathLike, fspath
from typing import Any

import numpy as np

from fa_runner.config.overrides import quoted
from fa_runner.errors import SetupError
from fa_runner.notebook.choices import Choices
from fa_runner.store.format import GROUPS

_CHOSEN = (*GROUPS, "experiment")
_FUNCTIONS = ("loss", "metric")
_SWEEP = re.compile(r"(choice|range|interval|tag|int)\(.*\)")
_SECTIONS = ("wandb", "alignment", "limits", "search", *_FUNCTIONS)
_WAYS_TO_NAME = {
    "dataset": "To name data in memory, give data_name=.",
    "model": "A model of your own has the name of its function or class.",
    "mode": "A rule of your own has the name of its class.",
}


def seed_list(seeds: int | Iterable[int] | None) -> list[Any] | None:
    if seeds is None:
        return None
    if isinstance(seeds, Integral) and not isinstance(seeds, bool) and int(seeds) > 0:
        return list(range(int(seeds)))
    if _is_list(seeds):
        return list(seeds)  # type: ignore[arg-type]
    raise SetupError(f"seeds must be a count of 1 or more, or a list of seeds, not {seeds!r}.")


def overrides_for(settings: Mapping[str, Any], choices: Choices) -> list[str]:
    overrides = []
    for key, value in _dotted(settings):
        if not re.fullmatch(r"\+{0,2}[\w.*-]+", key) or key.lstrip("+").startswith("hydra"):
            raise SetupError(f"'{key}' is no setting of fa_runner.compare.")
        group, _, option = key.lstrip("+").partition(".")
        if group in GROUPS and option == "name":
            way = _WAYS_TO_NAME.get(group, f"Choose one with the keyword {group}.")
            raise SetupError(
                f"{group}.name cannot be set, since it would only relabel the choice. {way} "
                "fa-report --rename changes any name in a report."
            )
        is_swept = _is_list(value) and "." not in key and key != "tune"
        values = list(value) if is_swept else [value]
        if not values:
            raise SetupError(f"The list for {key} is empty.")
        overrides.append(f"{key}={','.join(_written(key, one, choices) for one in values)}")
    return overrides


def _dotted(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if key in _FUNCTIONS and callable(value):
            yield f"{key}._target_", value
        elif key in _SECTIONS and isinstance(value, Mapping):
            yield from ((f"{key}.{option}", item) for option, item in value.items())
        else:
            yield key, value


def _is_list(value: Any) -> bool:
    """A Sequential can be iterated too."""
    is_single = callable(value) or isinstance(value, str | bytes | Mapping)
    return isinstance(value, Iterable) and not is_single and getattr(value, "ndim", 1) > 0


def _written(key: str, value: Any, choices: Choices) -> str:
    if key in _CHOSEN:
        return choices.name_of(key, value)
    is_text = isinstance(value, str) and not key.lstrip("+").startswith("dataset.")
    if is_text and (key == "lr" or _SWEEP.fullmatch(value)):
        return value
    return _literal(key, value, choices)


def _literal(key: str, value: Any, choices: Choices) -> str:
    if key.endswith("._target_"):
        return quoted(choices.target_of(key.lstrip("+"), value))
    if isinstance(value, Enum) and choices.takes_by_name(key, value):
        return quoted(value.name)
    if isinstance(value, Enum):
        raise SetupError(
            f"{key} cannot take {value!r}. Give its value, or declare the option with a default "
            f"or an annotation of {type(value).__name__}."
        )
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None:
        return "null"
    if isinstance(value, bool | int | float):
        return repr(value).lower()
    if isinstance(value, str | PathLike):
        return quoted(re.sub(r"(\\*)\$\{", r"\1\1\\${", str(fspath(value))))
    if isinstance(value, Mapping):
        items = (f"{_key(k)}:{_literal(f'{key}.{k}', v, choices)}" for k, v in value.items())
        return "{" + ",".join(items) + "}"
    if isinstance(value, list | tuple | range):
        return "[" + ",".join(_literal(key, item, choices) for item in value) + "]"
    if key == "device":
        return quoted(str(value))
    raise SetupError(
        f"{key} must be a number, a text, a list or a dict, not a {type(value).__name__}. Bind "
        "other values with functools.partial, or in a subclass."
    )


def _key(name: Any) -> str:
    """Hydra takes no quotes here. A module's name such as 0.1 becomes a glob for itself."""
    name = str(name)
    if re.fullmatch(r"\d+\.\d+", name):
        name = f"[{name[0]}]{name[1:]}"
    return re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", name)
