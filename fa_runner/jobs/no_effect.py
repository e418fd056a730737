"""Options that can have no effect on a job, and saying so."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from omegaconf import OmegaConf

from fa_runner.config import instantiate
from fa_runner.config.planned import Planned
from fa_runner.config.sources import CONF
from fa_runner.data.splits import Data
from fa_runner.errors import listing
from fa_runner.planning.assignment import BUILT_IN
from fa_runner.report.groups import grouped
from fa_runner.store.format import flatten


def keys_without_effect(config: Mapping[str, Any], data: Data) -> list[str]:
    rule = instantiate.locate("mode", config["mode"])
    ignored = set(getattr(rule, "ignores", ()))
    for ancestor in getattr(rule, "__mro__", ()):
        if not ancestor.__module__.startswith("fa_runner.") and "__init__" in vars(ancestor):
            ignored -= set(inspect.signature(ancestor.__init__).parameters)  # a user's may use it
    for other in (config["mode"]["layers"] or {}).values():
        ignored &= getattr(BUILT_IN.get(str(other).lower()), "ignores", set())
    return sorted({f"mode.{option}" for option in ignored} | data.no_effect(config))


def notes_on(jobs: Sequence[tuple[Planned, Sequence[str]]]) -> list[str]:
    """For each job's idle keys that were typed, or that a file set though no job uses them."""
    nowhere = set.intersection(*(set(keys) for _, keys in jobs))
    found: dict[str, dict[str, None]] = {}
    for job, keys in jobs:
        typed = {override.partition("=")[0].lstrip("+") for override in job.overrides}
        values = flatten(job.config)
        for key in keys:
            if key in typed or (key in nowhere and values.get(key) != _defaults().get(key)):
                group = "mode" if key.startswith("mode.") else "dataset"
                found.setdefault(key, {})[f"{group}={job.config[group]['name']}"] = None
    return [
        f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect with "
        f"{listing(found[keys[0]])}."
        for keys in grouped(found, lambda key: tuple(found[key]))
    ]


@cache
def _defaults() -> dict[str, Any]:
    written: Any = OmegaConf.to_container(OmegaConf.load(CONF / "config.yaml"))
    return flatten(written)
