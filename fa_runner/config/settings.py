"""Checking a config against `schema.py`. It needs no torch, so a typing error is reported at once.

A rule, a model and a data set declare their own options, which are checked once it is imported.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fa_runner.errors import SetupError, suggestion
from fa_runner.options import (
    Count,
    Depth,
    Fraction,
    NotNegative,
    Positive,
    Whole,
    Widths,
    refusal,
)
from fa_runner.schema import Section, Settings, is_section, is_untrained
from fa_runner.store.format import GROUPS, flatten, settings_of


class BuiltInOptions(Section):
    """These hold for our own targets and PyTorch's; a user's may mean something else by a name."""

    model_config = ConfigDict(extra="ignore")


class SizeOfMlp(BuiltInOptions):
    """The default rate depends on these, so they are checked before the model is imported."""

    hidden: Widths | None
    width: Count | None
    depth: Depth | None


class OptimizerOptions(BuiltInOptions):
    weight_decay: NotNegative
    eps: NotNegative
    momentum: Fraction
    conv_only: bool
    alpha: Fraction
    betas: list[Fraction] = Field(examples=["[0.9,0.999]"])


class SchedulerOptions(BuiltInOptions):
    warmup: Fraction
    milestones: list[Fraction] = Field(examples=["[0.5,0.75] (shares of the run)"])
    after: list[Count] | None = Field(examples=["[60,90]"])
    gamma: Positive


class PreconditionerOptions(BuiltInOptions):
    damping: NotNegative
    decay: Fraction
    factor_every: Count
    inverse_every: Count
    warm_start: Whole
    max_kl: Positive
    max_forward_block: Count
    max_backward_block: Count
    memory_limit_mb: Positive
    from_activations: bool


OPTIONS: dict[str, type[BuiltInOptions]] = {
    "optimizer": OptimizerOptions,
    "scheduler": SchedulerOptions,
    "preconditioner": PreconditionerOptions,
}


def _keys_of(name: str, kind: Any) -> list[str]:
    return [f"{name}.{key}" for key in kind.model_fields] if is_section(kind) else [name]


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
    if config["model"].get("_target_") == "fa_runner.models.mlp":
        _check_options(SizeOfMlp, "model", config["model"])
    if "lr" in config["optimizer"]:
        raise SetupError("Unknown key 'optimizer.lr'. Did you mean 'lr'?")
    if settings.cuda_graphs and not settings.compile:
        raise SetupError("cuda_graphs=true needs compile=true.")
    if settings.epochs == 0 and not (settings.init_from or is_untrained(config)):
        raise SetupError(
            "epochs must be 1 or more, or 0 to evaluate the run that init_from names. To score a "
            "model as it is built, use mode=untrained."
        )
    if settings.patience and not settings.val_fraction:
        raise SetupError("patience needs a validation split, and val_fraction is 0.")
    for pattern, factor in flatten(settings.lr_scale or {}).items():
        if type(factor) not in (int, float) or not 0 <= factor < math.inf:
            raise SetupError(f"lr_scale.{pattern} must be a number of 0 or more, not {factor!r}.")
    settings._plain = dict(config)
    return settings


def require_tunable(keys: Sequence[str], configs: Sequence[Mapping[str, Any]]) -> None:
    known = {key for config in configs for key in settings_of(config)}
    known |= {*GROUPS, *(key.partition(".")[0] for key in known)}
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
        schema = schema["properties"][name]
        value = value[name]
        path = (*path, name)
        schema = sections[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    return refusal(".".join(path), schema, value)
