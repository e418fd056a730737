"""The table of learning rates, conf/rates.yaml, and the resolvers through which configs read it."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from pydantic import BaseModel, ConfigDict

from fa_runner.files import CONF

TABLE = CONF / "rates.yaml"
_PRESETS = (CONF / "experiment").resolve()
_FOR_OTHER_RULES = "default"


class Entry(BaseModel):
    """The rates of one setting, by rule. The file's header describes each field."""

    model_config = ConfigDict(extra="forbid")

    settings: list[str]
    also_for: list[str] = []
    paper: str | None = None
    note: str | None = None
    search: str = "lr=search"
    tuned: dict[str, float] = {}
    published: dict[str, float] = {}
    borrowed: dict[str, float] = {}

    def rate(self, rule: str) -> float:
        rates = self.borrowed | self.published | self.tuned
        by_lower = {name.lower(): rate for name, rate in rates.items()}
        return by_lower.get(rule.lower(), rates[_FOR_OTHER_RULES])


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid")

    slower_at_depth: list[str]
    spoil_pretrained: list[str]
    entries: dict[str, Entry]


def read_table(path: Path) -> Table:
    return Table.model_validate(yaml.safe_load(path.read_bytes()))


@cache
def rate_table() -> Table:
    return read_table(TABLE)


def default_rate(otherwise: float, *, _root_: DictConfig) -> float:
    """`${default_rate:1e-3}`: the table's for this data set, model and optimizer, if it has one."""
    if not OmegaConf.select(_root_, "vars.tuned_rates", default=True):
        return otherwise
    choices = "-".join(_choice(_root_, group) for group in ("dataset", "model", "optimizer"))
    is_ours = is_our_rule(_root_.mode)
    for name, entry in rate_table().entries.items():
        if choices in (name, *entry.also_for):
            return entry.rate(_choice(_root_, "mode") if is_ours else _FOR_OTHER_RULES)
    return otherwise


def preset_lookup(path: Path) -> str | None:
    """The `lr` of one of our presets, if the table has rates under its name."""
    if path.parent.resolve() != _PRESETS:
        return None
    entry = rate_table().entries.get(path.stem)
    if entry is None or not (entry.tuned or entry.published or entry.borrowed):
        return None
    return f"${{preset_rate:{path.stem}}}"


def preset_rate(name: str, *, _root_: DictConfig) -> float:
    """`${preset_rate:tour}`: the rule's rate in that entry."""
    return rate_table().entries[name].rate(_choice(_root_, "mode"))


def is_our_rule(mode: Mapping[str, Any]) -> bool:
    """A rule of the user's has no rate here, even under one of our names."""
    return str(mode.get("_target_")).startswith("fa_runner.")


def spoils_pretrained(mode: Mapping[str, Any]) -> bool:
    """Whether it is one of our rules that tend to harm a pretrained model's hidden layers."""
    return is_our_rule(mode) and mode.get("name") in rate_table().spoil_pretrained


def _choice(root: DictConfig, group: str) -> str:
    """Empty while Hydra is still composing."""
    return OmegaConf.select(root, f"{group}.name", default="")


def is_looked_up(rate_as_written: object) -> bool:
    return str(rate_as_written).startswith(("${default_rate:", "${preset_rate:"))
