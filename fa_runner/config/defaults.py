"""What our own files give for a config's choices, with nothing typed and no file of the user's."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.types import RunMode
from omegaconf import OmegaConf, open_dict

from fa_runner.config.hydra_compat import create_loader
from fa_runner.config.interpolation import worked_out
from fa_runner.config.sources import CONF, YamlSource
from fa_runner.store.format import GROUPS, settings_of

Config = Mapping[str, Any]

# A rate stays tuned whatever these are, since they change only the rounding or what is measured.
_HARMLESS = ("alignment.every", "mode.seed", "top_k", "compile", "cuda_graphs", "deterministic")


def default_config(config: Config, experiment: str | None = None) -> dict[str, Any]:
    """A choice that is not ours has only the options that all choices of its group share."""
    default = dict(_of_choices(config, experiment))
    for group in GROUPS:
        if not _has_file(group, config) or _has_other_target(group, config, default):
            default[group] = _shared_options(group) | {"name": config.get(group, {}).get("name")}
    return default


def is_replaced(group: str, config: Config) -> bool:
    """Whether the choice has the name of one of ours, and another class or function."""
    return _has_file(group, config) and _has_other_target(group, config, _of_choices(config))


def _has_other_target(group: str, config: Config, default: Config) -> bool:
    return config[group].get("_target_") not in (None, default[group].get("_target_"))


def _of_choices(config: Config, experiment: str | None = None) -> dict[str, Any]:
    choices = []
    for group in GROUPS:
        if _has_file(group, config):
            choices.append(f"{group}={config[group]['name']}")
        elif group in ("dataset", "model"):
            choices.append(f"{group}=custom")
    if experiment:
        choices.append(f"experiment={experiment}")
    return _composed(*choices)


def is_tuned(config: Config) -> bool:
    """Whether this is the very setting for which one of our files has a tuned rate."""
    return any(_is_tuned_in(config, experiment) for experiment in (None, *_presets_with_rates()))


def _is_tuned_in(config: Config, experiment: str | None) -> bool:
    if experiment:  # most presets are for other data, which is quick to see
        dataset = _composed(f"experiment={experiment}")["dataset"]["name"]
        if dataset != config["dataset"]["name"]:
            return False
    default = default_config(config, experiment)
    return default["lr_source"] == "tuned" and _for_rate(default) == _for_rate(config)


def _for_rate(config: Config) -> dict[str, Any]:
    return {key: value for key, value in settings_of(config).items() if key not in _HARMLESS}


def _has_file(group: str, config: Config) -> bool:
    return config.get(group, {}).get("name") in _choices_of(group)


@cache
def _choices_of(group: str) -> frozenset[str]:
    return frozenset(path.stem for path in (CONF / group).glob("*.yaml"))


@cache
def _presets_with_rates() -> list[str]:
    presets = sorted((CONF / "experiment").glob("*.yaml"))
    return [path.stem for path in presets if b":tuned" in path.read_bytes()]


@cache
def _shared_options(group: str) -> dict[str, Any]:
    written: Any = OmegaConf.to_container(OmegaConf.load(CONF / "config.yaml"))
    return written.get(group, {})


@cache
def _loader() -> ConfigLoader:
    return create_loader(YamlSource, CONF)


@cache
def _composed(*overrides: str) -> dict[str, Any]:
    """A value that the user has to give is None."""
    composed = _loader().load_configuration("config", list(overrides), RunMode.RUN)
    with open_dict(composed):
        for group in GROUPS:
            options = composed[group]
            options.name = composed.hydra.runtime.choices[group]
            for key in options:
                if OmegaConf.is_missing(options, key):
                    options[key] = None
    return worked_out(composed)
