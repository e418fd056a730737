"""Runs that differ in nothing but the seed, and their statistics."""

import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from fa_runner.report.runs import Run
from fa_runner.results import mean_angle

Item = TypeVar("Item")


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


@dataclass(frozen=True)
class Spread:
    mean: float
    deviation: float | None  # of the sample; one value has none

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None]
        if not known:
            return None
        return cls(statistics.fmean(known), statistics.stdev(known) if len(known) > 1 else None)


@dataclass(frozen=True)
class Difference:
    mean: float
    half_width: float | None  # of the 95% interval


@dataclass(eq=False)
class Group:
    runs: list[Run]  # one for each seed

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def mode(self) -> str:
        return self.settings["mode.name"]

    @cached_property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def is_regression(self) -> bool:
        return any(run.result["test_accuracy"] is None for run in self.finished)

    def score(self, split: str) -> Spread | None:
        return Spread.of(run.score(split) for run in self.finished)

    def angle(self, kind: str) -> Spread | None:
        results = (run.result for run in self.finished)
        return Spread.of(mean_angle(r["angles"], r["output_layers"], kind) for r in results)

    def figure(self, key: str) -> Spread | None:
        return Spread.of(run.result.get(key) for run in self.finished)

    def difference_from(self, other: "Group") -> Difference | None:
        """Paired by seed, which fixes the weights, the split and the order; Student's t."""
        theirs = {run.seed: run.score("test") for run in other.finished}
        pairs = [(run.score("test"), theirs.get(run.seed)) for run in self.finished]
        gaps = [mine - base for mine, base in pairs if mine is not None and base is not None]
        spread = Spread.of(gaps)
        if spread is None or spread.deviation is None:
            return Difference(spread.mean, None) if spread else None
        from scipy.special import stdtrit

        quantile = float(stdtrit(len(gaps) - 1, 0.975))
        return Difference(spread.mean, quantile * spread.deviation / math.sqrt(len(gaps)))


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Of a run that was repeated, the last one that finished counts."""
    groups = []
    for alike in grouped(runs, lambda run: frozenset(run.settings.items())):
        by_seed = grouped(sorted(alike, key=lambda run: run.seed), lambda run: run.seed)
        groups.append(Group([max(repeats, key=_preference) for repeats in by_seed]))
    return groups


def _preference(run: Run) -> tuple[bool, bool, str]:
    return run.status == "finished", run.status == "diverged", run.result.get("ended") or ""
