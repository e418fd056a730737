"""Options that one of our rules has gained since a run was stored.

A new option's default is what the rule did before. So the run had that value, and is not trained
again.
"""

from functools import cache
from typing import Any

from omegaconf import OmegaConf

from fa_runner.files import CONF, choices_of


def with_later_options(config: dict[str, Any]) -> dict[str, Any]:
    mode = config.get("mode", {})
    listed = _listed_options(mode["name"]) if mode.get("name") in choices_of("mode") else {}
    if not listed or listed["_target_"] != mode.get("_target_"):
        return config
    lacking = {key: value for key, value in listed.items() if key not in mode}
    return config | {"mode": mode | lacking}


@cache
def _listed_options(rule: str) -> dict[str, Any]:
    """Without those whose value depends on other settings."""
    written: Any = OmegaConf.to_container(OmegaConf.load(CONF / "mode" / f"{rule}.yaml"))
    options = written.get("mode", written)
    return {key: value for key, value in options.items() if "${" not in str(value)}
