"""Making a choice of a user's class or function: the file that a `--config-dir` would have."""

import functools
import inspect
import re
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

from fa_runner.config import instantiate
from fa_runner.config.given_code import GivenCode, target_for
from fa_runner.errors import SetupError
from fa_runner.files import CONF
from fa_runner.jobs.object_digest import ObjectDigest, is_from_library, is_own_function
from fa_runner.options import declared
from fa_runner.planning.assignment import BUILT_IN
from fa_runner.rules.base import Rule

_SET_BY_THE_RUN = ("name", "seed", "loss")


class Choices:
    """`keys` are the settings of the call. `code` collects what the files' targets name."""

    def __init__(self, folder: Path, keys: list[str]) -> None:
        self.folder = folder
        self.code: dict[str, GivenCode] = {}
        self._keys = keys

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

    def dataset(self, sample: Any, code: GivenCode) -> str:
        """`sample` is the Dataset that it is named after."""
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
        options = {}
        for option, default in (defaults | rule.values_for_ancestors()).items():
            is_listed = _is_plain(default) and option not in _SET_BY_THE_RUN
            if is_listed or f"mode.{option}" in self._keys:
                options[option] = default if is_listed else None
        return self._written("mode", name, _given(rule, name, is_model=False), options)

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
        asked = [key.split(".")[1] for key in self._keys if key.startswith("model.")]
        options = {option: None for option in asked if takes_any or option in parameters}
        return self._written("model", name, _given(build, name, is_model=True), options)

    def _free_name(self, group: str, value: Any) -> str:
        """Never that of one of our choices, whose tuned rates it would get."""
        bound = []  # so that a partial's name does not depend on its place in a list
        while isinstance(value, functools.partial):
            bound += [f"{key}_{it}" for key, it in value.keywords.items() if _is_plain(it)]
            value = value.func
        name = getattr(value, "__name__", type(value).__name__)
        name = "_".join([group if name == "<lambda>" else name, *bound])
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        if name.lower() in _ours(group):
            name = f"own_{name}"
        taken = {known.lower() for known in self.code}
        numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
        return next(it for it in (name, *numbered) if it.lower() not in taken)

    def _written(self, group: str, name: str, code: GivenCode, options: dict[str, Any]) -> str:
        self.code[name] = code
        path = self.folder / group / f"{name}.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(yaml.safe_dump(options | {"_target_": target_for(name)}), "utf-8")
        return name


def _ours(group: str) -> set[str]:
    return {path.stem.lower() for path in (CONF / group).glob("*.yaml")}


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
