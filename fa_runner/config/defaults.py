"""What our own files give for a config's choices, with nothing typed and no file of the user's."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.types import RunMode
from omegaconf import OmegaConf, open_dict

from fa_runner.config.hydra_compat import create_loader
from fa_runner.config.interpolation import worked_out
from fa_runner.config.sources import YamlSource
from fa_runner.files import CONF, choices_of
from fa_runner.store.format import GROUPS

Config = Mapping[str, Any]


def default_config(config: Config) -> dict[str, Any]:
    """A choice that is not ours has only the options that all choices of its group share."""
    default = dict(_of_choices(config))
    for group in GROUPS:
        if not _has_file(group, config) or _has_other_target(group, config, default):
            shared = written_defaults().get(group, {})
            default[group] = shared | {"name": config.get(group, {}).get("name")}
    return default


def is_replaced(group: str, config: Config) -> bool:
    """Whether the choice has the name of one of ours, and another class or function."""
    return _has_file(group, config) and _has_other_target(group, config, _of_choices(config))


def _has_other_target(group: str, config: Config, default: Config) -> bool:
    return config[group].get("_target_") not in (None, default[group].get("_target_"))


def _of_choices(config: Config) -> dict[str, Any]:
    choices = []
    for group in GROUPS:
        if _has_file(group, config):
            choices.append(f"{group}={config[group]['name']}")
        elif group in ("dataset", "model"):
            choices.append(f"{group}=custom")
    return composed_config(*choices)


def _has_file(group: str, config: Config) -> bool:
    return config.get(group, {}).get("name") in choices_of(group)


@cache
def written_defaults() -> dict[str, Any]:
    """config.yaml alone. Under a group it has the options that all choices share."""
    written: Any = OmegaConf.to_container(OmegaConf.load(CONF / "config.yaml"))
    return written


@cache
def _loader() -> ConfigLoader:
    return create_loader(YamlSource, CONF)


@cache
def composed_config(*overrides: str) -> dict[str, Any]:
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
