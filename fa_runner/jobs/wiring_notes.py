"""The few lines that stand for all the wirings of a sweep."""

from collections.abc import Mapping, Sequence
from typing import Any

from fa_runner.errors import listing

Wires = Sequence[Mapping[str, str]]


def wiring_notes(wirings: Sequence[tuple[Mapping[str, Any], Wires]]) -> list[str]:
    """Of the layers that do not learn by their rule. Each wiring comes with its job's facts."""
    shares: dict[str, dict[str, set[tuple[int, int]]]] = {}  # by what happens, and by rule
    for facts, wires in wirings:
        fates = [_fate(wire["signal"], facts) for wire in wires]
        for fate in dict.fromkeys(filter(None, fates)):
            of_rule = shares.setdefault(fate, {}).setdefault(facts["config"]["mode"]["name"], set())
            of_rule.add((fates.count(fate), len(fates)))
    notes = []
    for fate, by_rule in shares.items():
        counts = set.union(*by_rule.values())
        count, layers = max(counts)
        most = "up to " if len(counts) > 1 else ""
        notes.append(f"Under {listing(by_rule, most=30)}, {most}{count} of {layers} layers {fate}.")
    return notes


def _fate(signal: str, facts: Mapping[str, Any]) -> str | None:
    mode = facts["config"]["mode"]
    if signal in ("no signal", "not reached"):
        return None if mode["name"] == "shallow" else "will get no signal"
    if "backprop from" in signal:
        return None if mode["name"] == "BP" else "will learn by backprop"
    has_inner = "mode.inner" not in facts["no_effect"]
    if has_inner and f"{mode['inner']} from".lower() in signal.lower():
        return f"will learn by the inner rule, {mode['inner']}"
    return None
