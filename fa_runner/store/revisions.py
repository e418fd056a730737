"""How often each part of fa-runner has changed what it computes for the same config.

A run's identity has the revisions of its own parts. So after an upgrade, a run is trained again if
one of them was corrected, and is otherwise skipped or resumed. See docs/development.md.
"""

from collections.abc import Iterable, Mapping
from typing import Any

# By `_target_`, without "fa_runner.". "loop" stands for all that every run goes through, and "own"
# for how a user's own code is served. A part that is not listed is at revision 1.
REVISIONS: dict[str, int] = {
    "loop": 1,
    "own.mode": 2,
    "own.model": 2,
    "rules.CwComp": 2,
    "rules.EP": 2,
    "rules.SoftHebb": 2,
}

_OF_THE_LOOP = ("optimizer", "scheduler", "preconditioner")


def revisions_of(config: Mapping[str, Any], base_rules: Iterable[str] = ()) -> dict[str, int]:
    """Today's. `base_rules` are the class names of our rules that a user's own is derived from."""
    mode = config["mode"]
    other_rules = [mode.get("inner"), *(mode.get("layers") or {}).values(), *base_rules]
    parts = {
        "mode": [_target(config, "mode"), *(f"rules.{name}" for name in other_rules)],
        "model": [_target(config, "model")],
        "dataset": [_target(config, "dataset")],
        "loop": ["loop", *(_target(config, group) for group in _OF_THE_LOOP)],
    }
    return {owner: _joint_revision(names) for owner, names in parts.items()}


def _target(config: Mapping[str, Any], group: str) -> str:
    target = config.get(group, {}).get("_target_") or ""
    is_own = target and not target.startswith(("fa_runner.", "torch."))
    return f"own.{group}" if is_own else target.removeprefix("fa_runner.")


def _joint_revision(names: Iterable[str]) -> int:
    """It rises whenever that of any of these parts does. A rule's name has any letter case."""
    used = {name.lower() for name in names}
    return 1 + sum(number - 1 for name, number in REVISIONS.items() if name.lower() in used)
