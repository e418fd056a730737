"""Building what a `_target_` in the config names, and whether its code may be recorded."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import hydra.utils

from fa_runner.config.file_watch import watching_import
from fa_runner.config.given_code import is_given, name_in
from fa_runner.config.given_options import from_config
from fa_runner.errors import SetupError, first_line, suggestion
from fa_runner.schema import Settings


def locate(group: str, spec: Mapping[str, Any]) -> Callable[..., Any]:
    path = spec.get("_target_")
    if not path:
        raise SetupError(f"{group}={spec['name']} needs {group}._target_, a class or a function.")
    try:
        with watching_import(str(path)):
            return _import_quietly(path)
    except (ImportError, ValueError) as error:
        if is_given(path):
            raise SetupError(
                f"The {group} {name_in(path)} was given to fa_runner.compare, and no file has it. "
                "Repeat that call, or use the run through fa_runner.load_model."
            ) from None
        raise SetupError(
            f"Cannot import {group}._target_={path}: {first_line(error.__cause__ or error)}.\n"
            "Install its package, or put it in this folder, in the --config-dir or on PYTHONPATH."
        ) from error


def _import_quietly(path: str) -> Any:
    """Hydra logs the error before it raises it, which would show it twice."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger("hydra.utils")
    logger.addFilter(drop)
    try:
        return hydra.utils.get_object(path)
    finally:
        logger.removeFilter(drop)


def targets_in(value: Any) -> Iterator[str]:
    """Every `_target_` in a part of a config, at any depth."""
    if isinstance(value, Mapping):
        if isinstance(value.get("_target_"), str) and value["_target_"]:
            yield value["_target_"]
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from targets_in(item)


def options_of(spec: Mapping[str, Any], *leaving_out: str) -> dict[str, Any]:
    """A group's options, with any that have a `_target_` of their own built."""
    kept = {
        key: value for key, value in spec.items() if key not in ("name", "_target_", *leaving_out)
    }
    options = {key: _built(key, value) for key, value in kept.items()}
    if is_given(spec.get("_target_")):
        return from_config(_import_quietly(spec["_target_"]), options)
    return options


def accepted(target: Callable[..., Any], /, **offered: Any) -> dict[str, Any]:
    """Those of the offered arguments that the target asks for by name."""
    parameters = inspect.signature(target).parameters
    return {name: value for name, value in offered.items() if name in parameters}


def call(group: str, target: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    require_fit(group, target, *args, **options)
    return target(*args, **options)


def require_fit(group: str, target: Callable[..., Any], /, *args: Any, **options: Any) -> None:
    signature = inspect.signature(target)
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        known = signature.parameters
        unknown = [name for name in options if name not in known]
        if unknown and all(p.kind is not p.VAR_KEYWORD for p in known.values()):
            hint = suggestion(unknown[0], known) if known else "It takes none."
            raise SetupError(f"Unknown option {group}.{unknown[0]}. {hint}") from None
        name = getattr(target, "__name__", type(target).__name__)
        raise SetupError(f"The options of {group} do not fit {name}: {error}.") from None


def _built(key: str, value: Any) -> Any:
    if "_target_" not in repr(value):
        return value
    try:
        return hydra.utils.instantiate({"value": value}, _convert_="all")["value"]
    except hydra.errors.InstantiationException as error:
        raise SetupError(f"Cannot build {key}: {first_line(error.__cause__ or error)}") from error


def is_built_in(settings: Settings, *groups: str) -> bool:
    """Whether all code that these groups name is ours. A library builds a model with `arch`."""
    specs = [settings.plain[group] for group in groups]
    names = [name for spec in specs for name in targets_in(spec)]
    has_library = "model" in groups and "arch" in settings.plain["model"]
    return not has_library and all(name.startswith("fa_runner.") for name in names)


_TRUSTED = ("fa_runner", "torch", "torchvision")


def impure_code(
    settings: Settings, groups: Sequence[str] = ("model", "mode", "loss")
) -> str | None:
    """Why the step must not be recorded, to follow "because". None if it may be.

    A recording repeats no Python, and no inspection finds every counter or global in a user's code.
    """
    for group in groups:
        for name in targets_in(settings.plain[group]):
            if name.partition(".")[0] not in _TRUSTED:
                target = locate(group, {"_target_": name})
                # Not inherited, since a subclass may add a state.
                if getattr(target, "__dict__", {}).get("pure") is not True:
                    return f"{name} may keep a state in Python, and does not say `pure = True`"
    return None
