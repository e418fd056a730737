"""Making a choice of a user's class or function: the file that a `--config-dir` would have."""

import functools
import inspect
import re
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

from fa_runner.config import instantiate
from fa_runner.config.given_code import GivenCode, target_for
from fa_runner.config.given_options import enum_of, fits_config, in_config
from fa_runner.errors import SetupError
from fa_runner.files import CONF, choices_of
from fa_runner.jobs.object_digest import ObjectDigest, is_from_library, is_own_function
from fa_runner.options import declared
from fa_runner.planning.assignment import BUILT_IN
from fa_runner.rules.base import Rule

_SET_BY_THE_RUN = ("name", "seed", "loss")
_SET_FOR_A_MODEL = ("name", "input_shape", "outputs", "vocabulary", "per_position")


class Choices:
    """`settings` are those of the call. `code` collects what the files' targets name."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self.folder = folder
        self.code: dict[str, GivenCode] = {}
        self._settings = settings
        self._enums: set[tuple[str, type[Enum]]] = set()  # the options that take one, by key

    def name_of(self, group: str, value: Any) -> str:
        if isinstance(value, str) and re.fullmatch(r"[\w-]+", value):
            if group == "mode":
                _require_unchanged(BUILT_IN.get(value.lower()))
            return value
        if value is None and group == "preconditioner":
            return "none"
        if group == "mode":
            return self._rule(value)
        if group == "model":
            return self._model(value)
        raise SetupError(f"{group} must be the name of a choice, not {value!r:.60}.")

    def target_of(self, key: str, value: Any) -> str:
        """A path to a user's code is followed now, since a cell may have changed that code."""
        if isinstance(value, str):
            located = instantiate.locate(key.removesuffix("._target_"), {"_target_": value})
            if is_from_library(located):
                return value
            value = located
        if not callable(value):
            raise SetupError(f"{key} must be a class, a function or the path of one.")
        group = key.partition(".")[0]
        name = self._free_name(group, value)
        self.code[name] = _given(value, name, is_model=key == "model._target_")
        return target_for(name)

    def takes_by_name(self, key: str, member: Enum) -> bool:
        return (key, type(member)) in self._enums and fits_config(member)

    def dataset(self, sample: Any, code: GivenCode) -> str:
        """`sample` is its name, or the Dataset that it is named after."""
        options = yaml.safe_load((CONF / "dataset" / "custom.yaml").read_bytes())
        return self._written("dataset", self._free_name("dataset", sample), code, options)

    def _rule(self, rule: Any) -> str:
        if not (isinstance(rule, type) and issubclass(rule, Rule)):
            raise SetupError(
                f"A mode must be a rule's name or class, not {rule!r:.60}. Give several as a "
                "list, and their options as in settings={'mode.gain': 2}."
            )
        if rule.__module__.startswith("fa_runner.") and rule.name.lower() in _ours("mode"):
            _require_unchanged(rule)
            return rule.name
        name = self._free_name("mode", rule)
        shared = declared(Rule)
        defaults = {
            name: option.default
            for name, option in declared(rule).items()
            if option is not shared.get(name)
        }
        for_ancestors = rule.values_for_ancestors()
        options = {}
        for option, default in (defaults | for_ancestors).items():
            fits = _is_plain(default) if option in for_ancestors else fits_config(default)
            if fits and option not in _SET_BY_THE_RUN:
                options[option] = in_config(default)
            elif f"mode.{option}" in self._settings:
                options[option] = None
        parent, its_choices = _parent_with_choices(rule)
        code = replace(_given(rule, name, is_model=False), defaults_of=parent)
        return self._written("mode", name, code, options, its_choices)

    def _model(self, build: Any) -> str:
        if isinstance(build, nn.Module):
            raise SetupError(
                "model must build a new module for each run, and this is a module. Give its "
                "class or a function, or `lambda: copy.deepcopy(net)` to start from its weights."
            )
        if not callable(build):
            raise SetupError(f"model must be a name, a function or a class, not {build!r:.60}.")
        name = self._free_name("model", build)
        parameters = inspect.signature(build).parameters
        takes_any = any(it.kind is it.VAR_KEYWORD for it in parameters.values())
        asked = [key.split(".")[1] for key in self._settings if key.startswith("model.")]
        options = {option: None for option in asked if takes_any or option in parameters}
        # Listed, so that a call which states a default finds the runs of one which does not.
        for option, parameter in parameters.items():
            is_keyword = parameter.kind is not parameter.POSITIONAL_ONLY
            if is_keyword and fits_config(parameter.default) and option not in _SET_FOR_A_MODEL:
                options[option] = in_config(parameter.default)
        return self._written("model", name, _given(build, name, is_model=True), options)

    def _free_name(self, group: str, value: Any) -> str:
        """Never that of one of our choices, whose tuned rates it would get."""
        name = _name_of(group, value)
        listed = self._settings.get(group)
        rivals = listed if isinstance(listed, list | tuple) else ()
        others = [it for it in rivals if it is not value and not isinstance(it, str)]
        has_namesake = any(_name_of(group, it) == name for it in others)
        if has_namesake or name == group == "model":  # its place in a list must not count
            name = f"{name}_{ObjectDigest(value, name).text[:6]}"
        if name.lower() in _ours(group):
            name = f"own_{name}"
        taken = {known.lower() for known in self.code}
        numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
        return next(it for it in (name, *numbered) if it.lower() not in taken)

    def _written(
        self,
        group: str,
        name: str,
        code: GivenCode,
        options: dict[str, Any],
        other_choices: list[Any] | None = None,
    ) -> str:
        self.code[name] = code
        for option_name, option in declared(code.target).items():
            if kind := enum_of(option):
                self._enums.add((f"{group}.{option_name}", kind))
        content: dict[str, Any] = {group: options | {"_target_": target_for(name)}}
        if other_choices:
            text = "# @package _global_\n" + yaml.safe_dump({"defaults": other_choices} | content)
        else:
            text = yaml.safe_dump(content[group])
        path = self.folder / group / f"{name}.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")
        return name


def _name_of(group: str, value: Any) -> str:
    bound = []
    while isinstance(value, functools.partial):
        bound += [f"{key}_{it}" for key, it in value.keywords.items() if _is_plain(it)]
        value = value.func
    name = value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)
    name = "_".join([group if name == "<lambda>" else name, *bound])
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def _ours(group: str) -> set[str]:
    return {name.lower() for name in choices_of(group)}


def _parent_with_choices(rule: type[Rule]) -> tuple[str | None, list[Any] | None]:
    """The nearest of our rules whose file chooses in other groups, as KP's does its optimizer."""
    for ancestor in rule.__mro__:
        name = getattr(ancestor, "name", None)
        if ancestor in BUILT_IN.values() and name in choices_of("mode"):
            written = yaml.safe_load((CONF / "mode" / f"{name}.yaml").read_bytes())
            if "defaults" in written:
                return name, written["defaults"]
    return None, None


def _require_unchanged(rule: type[Rule] | None) -> None:
    """A run of one of our rules is known by the rule's name, and by no digest of its code."""
    for ancestor in rule.__mro__ if rule else ():
        for name, member in vars(ancestor).items():
            if is_own_function(member):
                raise SetupError(
                    f"{ancestor.__name__}.{name} has been replaced, so the runs would pass for "
                    "those of the built-in rule. Restart Python, and override it in a subclass."
                )


def _is_plain(value: Any) -> bool:
    is_word = type(value) is str and value.isidentifier()
    return is_word or type(value) in (type(None), bool, int, float)


def _given(value: Any, name: str, is_model: bool) -> GivenCode:
    digest = ObjectDigest(value, name)
    target = _building_anew(value, name, digest) if is_model else value
    return GivenCode(target, digest.text, digest.libraries, digest.bytecode)


def _building_anew(
    build: Callable[..., Any], name: str, existing: ObjectDigest
) -> Callable[..., Any]:
    """Refuses a model with a part that exists already, which each run would go on training."""
    known = {id(part) for part in (*existing.tensors, *existing.modules)}
    storages = set(map(_storage_of, existing.tensors)) - {0}
    built: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def is_shared(weight: torch.Tensor) -> bool:
        shares_numbers = weight.requires_grad and _storage_of(weight) in storages
        return shares_numbers or id(weight) in known or id(weight) in built

    @functools.wraps(build, updated=())
    def checked(**options: Any) -> Any:
        model = build(**options)
        if not isinstance(model, nn.Module):
            raise SetupError(f"{name} gave a {type(model).__name__}, not an nn.Module.")
        shared = [key for key, weight in model.named_parameters() if is_shared(weight)]
        for prefix, module in model.named_modules():
            if id(module) in known:
                shared += [key for key, _ in module.named_buffers(prefix)]
        if shared:
            raise SetupError(
                f"{name} does not make {shared[0]} anew, so all runs would train the same one. "
                "Build it inside the function, or take copy.deepcopy of it there."
            )
        built.update({id(weight): weight for weight in model.parameters()})
        return model

    checked.__name__ = name
    vars(checked)["pure"] = getattr(build, "__dict__", {}).get("pure")
    return checked


def _storage_of(tensor: torch.Tensor) -> int:
    has_numbers = tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor)
    return tensor.untyped_storage().data_ptr() if has_numbers else 0
