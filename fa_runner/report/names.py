"""What a comparison calls its rules, data sets, models and settings, and their order."""

import difflib
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from fa_runner.config.defaults import is_replaced
from fa_runner.errors import SetupError, listing
from fa_runner.report.facts import SIZES_OF_MLP
from fa_runner.report.rows import Group, follows, grouped, varies
from fa_runner.report.text import order, title
from fa_runner.report.words import key_in_words, value_in_words
from fa_runner.store.format import GROUPS

RULE = "mode.name"
DATA = "dataset.name"
MODEL = "model.name"
START = "init_digest"
# One name can stand for many files or networks, so these keys count with it.
PARTS_OF_NAME = {
    DATA: (DATA, "data"),
    MODEL: (MODEL, "model._target_", "model.arch", "model._weights_"),
    START: (START,),
}
# They decide which samples a run sees.
OF_THE_SPLIT = ("subset", "val_fraction", "dataset.test_fraction", "dataset._split_")
_PHRASES = {"epochs": "{} epochs", "scheduler.name": "a {} schedule"}
_READERS = ("npz", "folder", "csv", "text")  # their data go by the name of the file
_LIBRARIES = ("hf", "timm", "torchvision")


def place_of(group: Group, keys: Sequence[str]) -> tuple[Any, ...]:
    """Equal for the groups that share a column, a line or a panel under these keys."""
    parts = (part for key in keys for part in PARTS_OF_NAME.get(key, [key]))
    return tuple(
        group.data if part == "data" else (group.ignores(part), group.settings.get(part))
        for part in parts
    )


def adds_to(keys: Sequence[str], key: str, groups: Sequence[Group]) -> bool:
    """Whether the key tells groups apart that the `keys` do not."""
    return any(varies(key, alike) for alike in grouped(groups, lambda g: place_of(g, keys)))


def join_subsets(groups: Sequence[Group]) -> None:
    """A subset has a fingerprint of its own, but is no other data set."""

    def how_it_was_read(group: Group) -> Hashable:
        options = [key for key in group.facts if key.startswith("dataset.")]
        values = ((key, group.facts[key]) for key in options if key not in OF_THE_SPLIT)
        return group.runs[0].result["data"]["source"], frozenset(values)

    for alike in grouped(groups, how_it_was_read):
        if follows(OF_THE_SPLIT[:-1], "data", alike):
            for group in alike:
                group.same_data_as = alike[0].settings["data"]


def plain_name(group: Group, key: str) -> str:
    """In words, before any renaming. Two data sets or models may have the same."""
    config = group.runs[0].result["config"]
    owner = key.removesuffix(".name")
    value = group.facts.get(key)
    if key == START:
        return _start(group)
    if key == RULE and group.is_zero_shot:
        return "Zero-shot"
    if value is None and key in SIZES_OF_MLP:
        value = _size_of_mlp(config["model"], key)
    if owner not in GROUPS or key == RULE:
        return value_in_words(key, value)
    options = config.get(owner, {})
    if is_replaced(owner, config):  # and must not pass for the choice whose name it has
        return options["_target_"].rpartition(".")[2]
    if key == DATA and value in _READERS and options.get("path"):
        return PurePath(options["path"]).stem
    if key == MODEL and value in _LIBRARIES and options.get("arch"):
        name = PurePath(options["arch"]).name
        base = group.runs[0].result.get("adapter_of")
        return f"{PurePath(base).name} + {name}" if base else name
    return value_in_words(key, value)


def _start(group: Group) -> str:
    result = group.runs[0].result
    if START not in group.settings:
        return "published" if "weights" in result else "random"
    if origin := result.get("origin"):
        return f"from {value_in_words(RULE, origin['mode'])}, epoch {origin['epoch']}"
    return "from another run"


def _size_of_mlp(options: Mapping[str, Any], key: str) -> Any:
    """From the other of the two forms in which it can be given."""
    hidden = options.get("hidden")
    if hidden is None:
        return [options["width"]] * options["depth"] if options.get("width") else None
    if key == "model.depth":
        return len(hidden)
    return hidden[0] if len(set(hidden)) == 1 else hidden


class _DistinctName(NamedTuple):
    text: str
    options: list[str]  # the keys whose values the text gives


class Names:
    def __init__(
        self,
        groups: Sequence[Group],
        renamed: Mapping[str, str],
        rank: Callable[[str, Group], int],
    ) -> None:
        """`rank` is a group's place among the values of a key that the user has put in order."""
        self._renamed = renamed
        self._rank = rank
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
        if (key, value) == ("model.lora", "none"):
            return "no LoRA"
        if value in ("yes", "no", "none"):
            return name if value == "yes" else f"no {name}"
        if name == key_in_words(key) and key in _PHRASES:
            return "1 epoch" if (key, value) == ("epochs", "1") else _PHRASES[key].format(value)
        is_choice = key.removesuffix(".name") in GROUPS
        return value if is_choice else f"{name} {value}"

    def of(self, group: Group, keys: Sequence[str]) -> str:
        """Such as "DFA, depth 4"."""
        return ", ".join(self.setting(group, key) for key in keys if not group.ignores(key))

    def is_in_name(self, group: Group, key: str) -> bool:
        """Whether this option was needed to tell its data set or model from one of that name."""
        owner = f"{key.partition('.')[0]}.name"
        distinct = self._distinct_name(group, owner)
        if distinct is None or self.new_name(group, owner):
            return False
        return key in distinct.options

    def order(self, group: Group, keys: Sequence[str]) -> list[Any]:
        places = []
        for key in keys:
            value = self._old_name(group, key) if key in (DATA, MODEL) else group.settings.get(key)
            places.append((self._rank(key, group), order(key, value)))
        return places

    def _old_name(self, group: Group, key: str) -> str:
        distinct = self._distinct_name(group, key)
        return distinct.text if distinct else plain_name(group, key)

    def _distinct_name(self, group: Group, key: str) -> _DistinctName | None:
        return self._distinct.get(key, {}).get(place_of(group, [key]))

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
                names = [self._old_name(g, key) for key in (DATA, MODEL, RULE) for g in groups]
                raise SetupError(
                    f"--rename: nothing is called '{old}'. {_offer(old, names, known)}"
                )


def _offer(typed: str, names: list[str], known: list[str]) -> str:
    """The `names` of data sets, models and rules, closest first. `known` has the settings too."""

    def closeness(name: str) -> float:
        if name.lower().startswith(f"{typed.lower()} ("):  # one of several namesakes
            return 1.0
        return difflib.SequenceMatcher(None, name.lower(), typed.lower()).ratio()

    names = sorted(dict.fromkeys(names), key=closeness, reverse=True)
    quoted = listing((f"'{name}'" for name in names), most=24)
    offer = f"The table's data sets, models and rules are {quoted}."
    nearest = max([*names, *known], key=closeness)
    return f"{offer} Did you mean '{nearest}'?" if closeness(nearest) >= 0.6 else offer


def _distinct_names(groups: Sequence[Group], key: str) -> dict[Hashable, _DistinctName]:
    """For each data set or model. Those of one name get what tells them apart."""
    each = [alike[0] for alike in grouped(groups, lambda group: place_of(group, [key]))]
    names = {group: plain_name(group, key) for group in each}
    options: dict[Group, list[str]] = {group: [] for group in each}
    for detail in (_options, _folder, _digest):
        for namesakes in grouped(each, names.__getitem__):
            details = [detail(group, namesakes, key) for group in namesakes]
            if len(set(details)) == 1:
                continue
            for group, text in zip(namesakes, details, strict=True):
                names[group] += f" ({text})" if text else ""
                if detail is _options:
                    options[group] = _differing_options(group, namesakes, key)
    return {place_of(group, [key]): _DistinctName(names[group], options[group]) for group in each}


def _differing_options(group: Group, namesakes: list[Group], key: str) -> list[str]:
    if key == START:
        return []
    owner = key.removesuffix("name")
    own = [it for it in group.facts if it.startswith(owner) and not it.endswith("_")]
    return [it for it in own if len({other.facts.get(it) for other in namesakes}) > 1]


def _options(group: Group, namesakes: list[Group], key: str) -> str:
    parts = []
    for option in _differing_options(group, namesakes, key):
        values = {other.facts.get(option) for other in namesakes}
        words = value_in_words(option, group.facts[option])
        if len({value_in_words(option, value) for value in values}) < len(values):
            words = _with_folder(str(group.facts[option]))
        parts.append(f"{key_in_words(option)} {words}")
    return ", ".join(parts)


def _folder(group: Group, namesakes: list[Group], key: str) -> str:
    result = group.runs[0].result
    options = result["config"].get(key.removesuffix(".name"))
    if key != START and (path := options.get("path" if key == DATA else "arch")):
        return _with_folder(path)
    return result["data"]["source"] if key == DATA else ""


def _with_folder(path: str) -> str:
    return "/".join(PurePath(path).parts[-2:])


def _digest(group: Group, namesakes: list[Group], key: str) -> str:
    if key == MODEL and "model._weights_" not in group.settings:
        return group.settings.get("model._target_", "")
    return group.settings.get({DATA: "data", MODEL: "model._weights_"}.get(key, key), "")[:6]
