"""Checking a config against its types, and saying in words what is wrong with it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from fa_runner.config.settings import OPTIONS, Section, Settings
from fa_runner.errors import SetupError, suggestion
from fa_runner.store.format import GROUPS, flatten, settings_of

Schema = dict[str, Any]


def _keys_of(name: str, kind: Any) -> list[str]:
    is_section = isinstance(kind, type) and issubclass(kind, Section)
    return [f"{name}.{key}" for key in kind.model_fields] if is_section else [name]


# The dotted keys that belong to no group.
SETTINGS = tuple(
    key
    for name, field in Settings.model_fields.items()
    if name not in GROUPS
    for key in _keys_of(name, field.annotation)
)


def checked(config: Mapping[str, Any]) -> Settings:
    try:
        settings = Settings.model_validate(config)
    except ValidationError as error:
        # A misspelt key is the likelier cause of one that is missing.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise _explained(problem, Settings, config) from None
    for group, options in OPTIONS.items():
        if str(config[group].get("_target_")).startswith(("fa_runner.", "torch.")):
            _check_options(options, group, config[group])
    if "lr" in config["optimizer"]:
        raise SetupError("Unknown key 'optimizer.lr'. Did you mean 'lr'?")
    if settings.cuda_graphs and not settings.compile:
        raise SetupError("cuda_graphs=true needs compile=true.")
    if settings.epochs == 0 and not settings.init_from:
        raise SetupError("epochs must be 1 or more, or 0 to evaluate the run that init_from names.")
    if settings.patience and not settings.val_fraction:
        raise SetupError("patience needs a validation split, and val_fraction is 0.")
    for pattern, factor in flatten(settings.lr_scale or {}).items():
        if type(factor) not in (int, float) or not 0 <= factor < math.inf:
            raise SetupError(f"lr_scale.{pattern} must be a number of 0 or more, not {factor!r}.")
    settings._plain = dict(config)
    return settings


def require_tunable(keys: Sequence[str], configs: Sequence[Mapping[str, Any]]) -> None:
    known = {key for config in configs for key in settings_of(config)} | set(GROUPS)
    for key in keys:
        if key not in known:
            raise SetupError(f"Cannot tune '{key}'. {suggestion(key, sorted(known))}")
        if key in ("mode", "mode.name", "dataset", "dataset.name"):
            raise SetupError(f"Cannot tune '{key}': it is what the table compares.")
        if key in ("val_fraction", "dataset.test_fraction", "dataset.group", "subset"):
            raise SetupError(f"Cannot tune '{key}': it changes what the score is measured on.")


def _check_options(options: type[BaseModel], group: str, given: Mapping[str, Any]) -> None:
    try:
        options.model_validate(given)
    except ValidationError as error:
        for problem in error.errors():
            if problem["type"] != "missing":  # each target takes only some of them
                raise _explained(problem, options, given, group) from None


def _explained(problem: Any, model: type[BaseModel], value: Any, *path: str) -> SetupError:
    if problem["type"] in ("extra_forbidden", "missing"):
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "missing":
            return SetupError(f"{key} has no value for this job. Give it one.")
        key = next(iter(flatten({key: problem["input"]})))
        return SetupError(f"Unknown key '{key}'. {suggestion(key, [*SETTINGS, *GROUPS])}")
    schema = model.model_json_schema()
    sections = schema.get("$defs", {})
    for name in problem["loc"]:
        if name not in schema.get("properties", ()):
            break
        schema, value, path = schema["properties"][name], value[name], (*path, name)
        schema = sections[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    options = (choice for kind in schema.get("anyOf", [schema]) for choice in kind.get("enum", ()))
    choices = [choice for choice in options if isinstance(choice, str)]
    hint = suggestion(value, choices) if choices else ""
    hint = f" {hint}" if hint.startswith("Did") else ""
    return SetupError(f"{'.'.join(path)} must be {_in_words(schema)}, not {value!r}.{hint}")


def _in_words(schema: Schema, example: str = "") -> str:
    example = f" such as {schema['examples'][0]}" if "examples" in schema else example
    if "properties" in schema:
        return f"a mapping with the keys {', '.join(schema['properties'])}"
    if "description" in schema:
        return schema["description"]
    if "anyOf" in schema:
        return ", or ".join(_in_words(option, example) for option in schema["anyOf"])
    if "enum" in schema:
        return f"one of {', '.join(map(str, schema['enum']))}"
    if schema.get("type") == "array":
        return f"a list{example}, each {_in_words(schema['items'])}"
    nouns = {"integer": "a whole number", "number": "a number", "object": f"a mapping{example}"}
    nouns |= {"boolean": "true or false", "string": "text", "null": "null"}
    return nouns.get(schema.get("type", ""), "anything") + _bounds(schema)


def _bounds(schema: Schema) -> str:
    least, above = schema.get("minimum"), schema.get("exclusiveMinimum")
    most, below = schema.get("maximum"), schema.get("exclusiveMaximum")
    if above is not None:
        return f" above {above}" if below is None else f" between {above} and {below}"
    if below is not None:
        return f" from {least} to below {below}"
    if most is not None and most < 2**62:
        return f" from {least} to {most}"
    return "" if least is None else f" of {least} or more"
