"""What each key may hold. It needs no torch, so a typing error is reported at once.

The options of a user's own `_target_` are checked later, against its signature.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fa_runner.errors import SetupError, suggestion
from fa_runner.results import flatten, settings

GROUPS = ("mode", "dataset", "model", "optimizer", "scheduler", "preconditioner")


@dataclass(frozen=True)
class Kind:
    description: str
    accepts: Callable[[Any], bool]
    choices: tuple[str, ...] = ()


def _number(description: str, accepts: Callable[[float], bool]) -> Kind:
    return Kind(description, lambda v: type(v) in (int, float) and math.isfinite(v) and accepts(v))


def _whole(least: int, most: int = 2**62) -> Kind:
    span = f"of {least} or more" if most == 2**62 else f"from {least} to {most}"
    return Kind(f"a whole number {span}", lambda v: type(v) is int and least <= v <= most)


def _one_of(*choices: str) -> Kind:
    return Kind(f"one of {', '.join(choices)}", lambda v: v in choices, choices)


def _optional(kind: Kind) -> Kind:
    return Kind(
        f"{kind.description}, or null", lambda v: v is None or kind.accepts(v), kind.choices
    )


def _list_of(kind: Kind, example: str) -> Kind:
    return Kind(
        f"a list such as {example}, each {kind.description}",
        lambda v: isinstance(v, list) and all(map(kind.accepts, v)),
    )


NUMBER = _number("a number", lambda v: True)
POSITIVE = _number("a number above 0", lambda v: v > 0)
NOT_NEGATIVE = _number("a number of 0 or more", lambda v: v >= 0)
FRACTION = _number("a number from 0 to below 1", lambda v: 0 <= v < 1)
FLAG = Kind("true or false", lambda v: isinstance(v, bool))
TEXT = Kind("text", lambda v: isinstance(v, str) and bool(v))
NAME = Kind("a name", lambda v: type(v) in (str, int))
COUNT = _whole(1)
ACTIVATION = _one_of("relu", "leaky_relu", "gelu", "elu", "silu", "tanh", "sigmoid", "identity")

SETTINGS: dict[str, Kind] = {
    "lr": POSITIVE,
    "epochs": COUNT,
    "batch_size": COUNT,
    "seed": _whole(0),
    "loss": _one_of("auto", "ce", "bce", "mse"),
    "val_fraction": FRACTION,
    "device": Kind(
        "auto, cpu, cuda or cuda:N", lambda v: bool(re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(v)))
    ),
    "precision": _one_of("fp32", "tf32", "bf16"),
    **dict.fromkeys(["compile", "cuda_graphs", "deterministic", "dry_run"], FLAG),
    "threads": _optional(_whole(1, 4096)),
    "data_dir": TEXT,
    "output_dir": TEXT,
    "checkpoint_seconds": NOT_NEGATIVE,
    "tune": _list_of(TEXT, "[lr]"),
    "alignment.every": _whole(0),
    "limits.jobs": POSITIVE,
    "limits.parameters": POSITIVE,
    "wandb.mode": _one_of("auto", "online", "offline", "disabled"),
    "wandb.project": Kind(
        "text without / \\ # ? % :", lambda v: TEXT.accepts(v) and not re.search(r"[/\\#?%:]", v)
    ),
    "wandb.entity": _optional(TEXT),
    "wandb.tags": _list_of(NAME, "[draft]"),
}
# The options that config.yaml gives to every rule and every data set.
SHARED_OPTIONS: dict[str, Kind] = {
    "mode.distribution": _one_of("he_uniform", "he_normal", "xavier", "uniform"),
    "mode.fan": _one_of("in", "out"),
    **dict.fromkeys(["mode.gain", "mode.noise_mean"], NUMBER),
    "mode.noise_std": NOT_NEGATIVE,
    **dict.fromkeys(["mode.feedback_bits", "mode.error_bits"], _optional(_whole(1, 32))),
    "mode.sparsity": FRACTION,
    "mode.bias_fraction_bits": _optional(_whole(0, 62)),
    "mode.seed": _optional(_whole(0)),
    "mode.taps": _optional(_list_of(NAME, "[act1]")),
    "mode.tap_position": _one_of("activation", "input"),
    "mode.inner": TEXT,
    "mode.layers": Kind("a mapping such as {fc1:BP}, or null", lambda v: v in (None, {})),
    "mode.backprop": _list_of(NAME, "[gru]"),
    "mode.output": _optional(TEXT),
    **dict.fromkeys(["dataset.standardize", "dataset.flip"], FLAG),
    "dataset.crop": _whole(0),
    "dataset.test_fraction": _number("a number between 0 and 1", lambda v: 0 < v < 1),
    **{f"{group}.name": TEXT for group in GROUPS},
}
# These hold for our own targets and PyTorch's; a user's may mean something else by a name.
BUILT_IN_OPTIONS: dict[str, Kind] = {
    **dict.fromkeys(["mode.center_targets", "mode.update_in_forward"], FLAG),
    **dict.fromkeys(["mode.mirror_rate", "mode.mirror_decay"], NOT_NEGATIVE),
    "mode.mirror_samples": COUNT,
    "dataset.image_size": _optional(_whole(1, 4096)),
    "dataset.channels": Kind("1, 3 or null", lambda v: v in (None, 1, 3)),
    "dataset.workers": _whole(0, 256),
    "dataset.memory_limit_mb": NOT_NEGATIVE,
    **dict.fromkeys(["dataset.train_samples", "dataset.test_samples"], _whole(1, 10**7)),
    **dict.fromkeys(["model.hidden", "model.channels"], _list_of(COUNT, "[500,500]")),
    **dict.fromkeys(["model.activation", "model.output_activation"], ACTIVATION),
    **dict.fromkeys(["model.zero_init", "model.freeze_conv", "model.peepholes"], FLAG),
    **dict.fromkeys(["model.width", "model.kernel", "model.patch", "model.heads"], COUNT),
    "model.depth": _whole(1, 2000),
    "model.dropout": FRACTION,
    "model.norm": _one_of("none", "batch", "layer"),
    **dict.fromkeys(["model.spec", "model.arch"], TEXT),
    **dict.fromkeys(["optimizer.weight_decay", "optimizer.eps"], NOT_NEGATIVE),
    **dict.fromkeys(["optimizer.momentum", "optimizer.alpha", "scheduler.warmup"], FRACTION),
    "optimizer.betas": _list_of(FRACTION, "[0.9,0.999]"),
    "scheduler.milestones": _list_of(FRACTION, "[0.5,0.75] (shares of the run)"),
    "scheduler.gamma": POSITIVE,
    **{f"preconditioner.{k}": COUNT for k in ("factor_every", "inverse_every")},
    **{f"preconditioner.max_{side}_block": COUNT for side in ("forward", "backward")},
    **{f"preconditioner.{k}": POSITIVE for k in ("max_kl", "memory_limit_mb")},
    "preconditioner.damping": NOT_NEGATIVE,
    "preconditioner.from_activations": FLAG,
    "preconditioner.decay": FRACTION,
    "preconditioner.warm_start": _whole(0),
}


def check_config(config: Mapping[str, Any]) -> None:
    flat = flatten(config)
    for key, value in flat.items():
        group = key.partition(".")[0]
        kind = SETTINGS.get(key) or SHARED_OPTIONS.get(key)
        if group not in GROUPS and kind is None:
            raise SetupError(f"Unknown key '{key}'. {suggestion(key, [*SETTINGS, *GROUPS])}")
        if kind is None and str(config[group].get("_target_")).startswith(("fa_runner.", "torch.")):
            kind = BUILT_IN_OPTIONS.get(key)
        if kind and not kind.accepts(value):
            hint = suggestion(value, kind.choices) if kind.choices else ""
            hint = hint if hint.startswith("Did") else ""
            raise SetupError(f"{key} must be {kind.description}, not {value!r}. {hint}".strip())
    present = {*flat, *(f"{group}.{option}" for group in GROUPS for option in config[group])}
    if "optimizer.lr" in present:
        raise SetupError("Unknown key 'optimizer.lr'. Did you mean 'lr'?")
    if missing := [key for key in (*SETTINGS, *SHARED_OPTIONS) if key not in present]:
        raise SetupError(f"{missing[0]} has no value for this job. Give it one.")
    if config["cuda_graphs"] and not config["compile"]:
        raise SetupError("cuda_graphs=true needs compile=true.")


def require_tunable(keys: Sequence[str], configs: Sequence[Mapping[str, Any]]) -> None:
    known = {key for config in configs for key in settings(config)} | set(GROUPS)
    for key in keys:
        if key not in known:
            raise SetupError(f"Cannot tune '{key}'. {suggestion(key, sorted(known))}")
        if key in ("mode", "mode.name", "dataset", "dataset.name"):
            raise SetupError(f"Cannot tune '{key}': it is what the table compares.")
        if key in ("val_fraction", "dataset.test_fraction"):
            raise SetupError(f"Cannot tune '{key}': it changes what the score is measured on.")
