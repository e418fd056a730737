"""The resolvers that our YAML files use, such as `by_mode`, and working out a config with them."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from fa_runner.config.given_code import defaults_of
from fa_runner.config.rates import default_rate, is_our_rule, preset_rate, spoils_pretrained
from fa_runner.errors import SetupError
from fa_runner.store.format import GROUPS

# Where a choice keeps a copy of its options, which a preset for another choice may overwrite.
OWN_VALUES = "_own_"
_LEFT_OUT = "<no value for this choice>"


def _by_choice(group: str, table: Mapping[str, Any], *, _root_: DictConfig) -> Any:
    """`${by_mode:{DFA: 1e-3, default: 1e-4}}`. With no match or default, it sets nothing."""
    by_lower = {str(name).lower(): value for name, value in table.items()}
    choice = _root_[group]
    name = choice.get("name", "")
    if name.lower() not in by_lower:
        name = defaults_of(as_written(choice, "_target_")) or name
    return by_lower.get(name.lower(), by_lower.get("default", _LEFT_OUT))


def _by_rule(table: Mapping[str, Any], *, _root_: DictConfig) -> Any:
    """As `by_mode`, but a rule of the user's gets the default, even under one of our names.

    The key `spoiling` stands for the rules that rates.yaml lists under `spoil_pretrained`.
    """
    if "spoiling" in table and spoils_pretrained(_root_.mode):
        return table["spoiling"]
    is_ours = is_our_rule(_root_.mode)
    return _by_choice("mode", table if is_ours else {"default": table["default"]}, _root_=_root_)


def _by_inputs(table: Mapping[str, Any], *, _root_: DictConfig) -> Any:
    """By what a published model is given: `running_text`, other `tokens`, or `images`."""
    target = str(_root_.dataset.get("_target_"))
    if target == "fa_runner.data.text":
        return table["running_text"]
    if target == "fa_runner.data.csv":
        return table["tokens"]
    may_be_either = target == "fa_runner.data.npz" or not target.startswith("fa_runner.")
    reads_tokens = may_be_either and _blueprint(_root_.model).get("vocabulary")
    return table["tokens" if reads_tokens else "images"]


def _if_set(key: str, then: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    """`${if_set:model.lora, 5e-4, 5e-5}`"""
    return otherwise if OmegaConf.select(_root_, key) is None else then


def _by_model_type(table: Mapping[str, Any], *, _root_: DictConfig) -> Any:
    """By the `model_type` in a Hugging Face model's config.json."""
    model_type = _blueprint(_root_.model).get("config", {}).get("model_type")
    return table.get(model_type, table["default"])


def _blueprint(model: DictConfig) -> Mapping[str, Any]:
    from fa_runner.models.published import adapter_folder, from_transformers

    if model.get("_target_") == "fa_runner.models.hf" and "arch" in model:
        with contextlib.suppress(SetupError):  # loading the model will say what is wrong with it
            arch = str(Path(str(model.arch)).expanduser())
            published = from_transformers.look_up(adapter_folder.base_of(arch), pretrained=False)
            return published.blueprint
    return {}


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("by_inputs", _by_inputs, replace=True)
    OmegaConf.register_new_resolver("by_model_type", _by_model_type, replace=True)
    OmegaConf.register_new_resolver("by_rule", _by_rule, replace=True)
    OmegaConf.register_new_resolver("if_set", _if_set, replace=True)
    OmegaConf.register_new_resolver("default_rate", default_rate, replace=True)
    OmegaConf.register_new_resolver("preset_rate", preset_rate, replace=True)
    for group in GROUPS:
        OmegaConf.register_new_resolver(
            f"by_{group}", functools.partial(_by_choice, group), replace=True
        )
    OmegaConf.register_new_resolver("times", lambda a, b: a * b, replace=True)


def worked_out(composed: DictConfig) -> dict[str, Any]:
    """Plain values for all keys but Hydra's own and `vars`. Each group must have its `name`."""
    register_resolvers()
    for group in GROUPS:
        _restore_own_values(composed[group])
    keys = [key for key in composed if key not in ("hydra", "vars")]
    return _without_left_out({key: _resolved(composed[key]) for key in keys})


def as_written(composed: DictConfig, key: str) -> Any:
    """A value before any resolver has worked on it. None if the key was deleted."""
    return dict(composed.items_ex(resolve=False, keys=[key])).get(key)


def _restore_own_values(options: DictConfig) -> None:
    with open_dict(options):
        if OWN_VALUES in options:
            for key, value in options.pop(OWN_VALUES).items_ex(resolve=False):
                if key in options and options[key] == _LEFT_OUT:
                    options[key] = value


def _resolved(value: Any) -> Any:
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    return value


def _without_left_out(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_left_out(item) for key, item in value.items() if item != _LEFT_OUT}
