"""All that can change a run's score, and which of it departs from our defaults."""

import json
from typing import Any

from fa_runner.config.defaults import default_config
from fa_runner.config.rate_source import source_in_table
from fa_runner.schema import says_where_data_lies
from fa_runner.store.format import flatten
from fa_runner.store.runs import Run

SIZES_OF_MLP = ("model.hidden", "model.width", "model.depth")


def facts_of(run: Run) -> dict[str, Any]:
    """Its settings, and what its identity knows only through the data: how that was read."""
    config = flatten(run.result["config"])
    facts = dict(run.settings)
    for key, value in config.items():
        is_idle = key in run.no_effect or says_where_data_lies(key)
        if key.startswith("dataset.") and not is_idle:
            facts.setdefault(key, json.dumps(value) if isinstance(value, list | dict) else value)
    for key in SIZES_OF_MLP:  # of which the one form replaces the other
        if facts.get(key) is None:
            facts.pop(key, None)
    if facts.get("mode.inner") == "FA" and not _uses_inner_rule(run):
        del facts["mode.inner"]
    facts["stages" if "parallel" in facts else "ranks"] = run.result.get("ranks", 1)
    facts.setdefault("ranks", 1)
    return facts


def departures_of(run: Run) -> list[str]:
    """The keys whose values are not those that its choices of rule, model and so on bring."""
    config = default_config(run.result["config"])
    defaults = facts_of(Run(run.folder, run.result | {"config": config, "ranks": 1}))
    defaults["mode.error_at"] = "output"  # a run stores what `auto` came to
    return [key for key, value in facts_of(run).items() if value != defaults.get(key)]


def _uses_inner_rule(run: Run) -> bool:
    inner = run.settings.get("mode.inner")
    signals = " ".join(wire["signal"] for wire in run.result.get("wiring", ()))
    return f"{inner} from" in signals or "through a block" in signals


def rate_source(run: Run) -> str | None:
    """A stored claim that the rate was tuned holds only if the table of rates still makes it."""
    config = run.result["config"]
    as_typed = {**config, "mode": config["mode"] | {"inner": "auto", "error_at": "auto"}}
    if config.get("lr_source") == "tuned" and source_in_table(as_typed) != "tuned":
        return "borrowed"
    return config.get("lr_source")
