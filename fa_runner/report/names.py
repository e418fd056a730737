"""What a comparison calls its rules, data sets, models and settings, and their order."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from fa_runner.config.defaults import is_replaced
from fa_runner.errors import SetupError, suggestion
from fa_runner.report.rows import Group, grouped
from fa_runner.report.text import order, title
from fa_runner.report.words import key_in_words, value_in_words
from fa_runner.store.format import GROUPS

RULE, DATA, MODEL = "mode.name", "dataset.name", "model.name"
# One name can stand for many files or networks, so these keys count with it.
PARTS_OF_NAME = {
    DATA: (DATA, "data"),
    MODEL: (MODEL, "model._target_", "model.arch", "model._weights_"),
}
# They decide which samples a run sees.
OF_THE_SPLIT = ("subset", "val_fraction", "dataset.test_fraction", "dataset._split_")
_PHRASES = {"epochs": "{} epochs", "scheduler.name": "a {} schedule"}
_READERS = ("npz", "folder", "csv", "text")  # their data go by the name of the file
_LIBRARIES = ("hf", "timm", "torchvision")


def place_of(group: Group, keys: Sequence[str]) -> tuple[Any, ...]:
    """Equal for the groups that share a column, a line or a panel under these keys."""
    parts = (part for key in keys for part in PARTS_OF_NAME.get(key, [key]))
    return tuple((group.ignores(part), group.settings.get(part)) for part in parts)


def plain_name(group: Group, key: str) -> str:
    """In words, before any renaming. Two data sets or models may have the same."""
    config, owner = group.runs[0].result["config"], key.removesuffix(".name")
    value = group.facts.get(key)
    if owner not in GROUPS or key == RULE:
        return value_in_words(key, value)
    options = config.get(owner, {})
    if is_replaced(owner, config):  # and must not pass for the choice whose name it has
        return options["_target_"].rpartition(".")[2]
    if key == DATA and value in _READERS and options.get("path"):
        return PurePath(options["path"]).stem
    if key == MODEL and value in _LIBRARIES and options.get("arch"):
        return PurePath(options["arch"]).name
    return value_in_words(key, value)


class Names:
    def __init__(
        self,
        groups: Sequence[Group],
        renamed: Mapping[str, str],
        rank: Callable[[str, Group], int],
    ) -> None:
        """`rank` is a group's place among the values of a key that the user has put in order."""
        self._renamed, self._rank = renamed, rank
        self._distinct = {key: _distinct_names(groups, key) for key in PARTS_OF_NAME}
        if renamed:
            self._check_renaming(groups)

    def key(self, key: str) -> str:
        words = key_in_words(key)
        return self._new_name(key, title(key), words) or words

    def value(self, group: Group, key: str) -> str:
        return self.new_name(group, key) or self._old_name(group, key)

    def rule(self, mode: str) -> str:
        words = value_in_words(RULE, mode)
        return self._new_name(words, mode) or words

    def new_name(self, group: Group, key: str) -> str | None:
        """Numbers are never renamed, since many keys may have the same."""
        if not isinstance(group.settings.get(key), str):
            return None
        return self._new_name(self._old_name(group, key), group.shown(key))

    def setting(self, group: Group, key: str) -> str:
        """Such as "MNIST", or "depth 4": a value that needs no heading."""
        return self.phrase(key, self.value(group, key))

    def phrase(self, key: str, value: str) -> str:
        name = self.key(key)
        if value in ("yes", "no", "none"):
            return name if value == "yes" else f"no {name}"
        if name == key_in_words(key) and key in _PHRASES:
            return "1 epoch" if (key, value) == ("epochs", "1") else _PHRASES[key].format(value)
        return value if key.endswith(".name") else f"{name} {value}"

    def of(self, group: Group, keys: Sequence[str]) -> str:
        """Such as "DFA, depth 4"."""
        return ", ".join(self.setting(group, key) for key in keys if key in group.settings)

    def order(self, group: Group, keys: Sequence[str]) -> list[Any]:
        places = []
        for key in keys:
            value = self._old_name(group, key) if key in PARTS_OF_NAME else group.settings.get(key)
            places.append((self._rank(key, group), order(key, value)))
        return places

    def _old_name(self, group: Group, key: str) -> str:
        return self._distinct.get(key, {}).get(place_of(group, [key])) or plain_name(group, key)

    def _new_name(self, *old: str) -> str | None:
        return next((self._renamed[name] for name in old if name in self._renamed), None)

    def _check_renaming(self, groups: Sequence[Group]) -> None:
        keys = dict.fromkeys(key for group in groups for key in group.facts)
        known = [name for key in keys for name in (title(key), key, key_in_words(key))]
        for key in keys:
            named = [group for group in groups if isinstance(group.settings.get(key), str)]
            known += [name for g in named for name in (g.shown(key), self._old_name(g, key))]
            for alike in grouped(named, lambda group: self.value(group, key)):  # noqa: B023
                if len({self._old_name(group, key) for group in alike}) > 1:
                    raise SetupError(
                        f"--rename gives two values of {title(key)} the name "
                        f"'{self.value(alike[0], key)}'."
                    )
        for old in self._renamed:
            if old not in known:
                raise SetupError(f"--rename: nothing is called '{old}'. {suggestion(old, known)}")


def _distinct_names(groups: Sequence[Group], key: str) -> dict[Hashable, str]:
    """For each data set or model. Those of one name get what tells them apart."""
    each = [alike[0] for alike in grouped(groups, lambda group: place_of(group, [key]))]
    names = {group: plain_name(group, key) for group in each}
    for detail in (_options, _folder, _digest):
        for namesakes in grouped(each, names.__getitem__):
            details = [detail(group, namesakes, key) for group in namesakes]
            if len(set(details)) > 1:
                for group, text in zip(namesakes, details, strict=True):
                    names[group] += f" ({text})" if text else ""
    return {place_of(group, [key]): name for group, name in names.items()}


def _options(group: Group, namesakes: list[Group], key: str) -> str:
    owner = key.removesuffix("name")
    options = [k for k in group.facts if k.startswith(owner) and not k.endswith("_")]
    differing = [k for k in options if len({other.facts.get(k) for other in namesakes}) > 1]
    return ", ".join(f"{key_in_words(k)} {value_in_words(k, group.facts[k])}" for k in differing)


def _folder(group: Group, namesakes: list[Group], key: str) -> str:
    result = group.runs[0].result
    options = result["config"][key.removesuffix(".name")]
    if path := options.get("path" if key == DATA else "arch"):
        return "/".join(PurePath(path).parts[-2:])
    return result["data"]["source"] if key == DATA else ""


def _digest(group: Group, namesakes: list[Group], key: str) -> str:
    if key == DATA:
        return group.settings["data"][:6]
    return group.settings.get("model._weights_", "")[:6] or group.settings.get("model._target_", "")
