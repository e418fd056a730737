"""Runs that differ in nothing but their seeds, and their statistics."""

import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from fa_runner.store.format import Metric, Scoring, mean_angle
from fa_runner.store.runs import Run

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
    least: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None]
        if not known:
            return None
        deviation = statistics.stdev(known) if len(known) > 1 else None
        return cls(statistics.fmean(known), deviation, min(known))


@dataclass(frozen=True)
class Difference:
    mean: float
    deviation: float | None = None
    half_width: float | None = None  # of the 95% interval


@dataclass(eq=False)
class Group:
    runs: list[Run]  # one for each seed
    folders: frozenset[Path] = frozenset()  # those of repeated runs too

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
    def scoring(self) -> Scoring:
        return (self.finished or self.runs)[0].scoring

    @property
    def metric(self) -> Metric:
        return self.scoring.score

    @property
    def seeds(self) -> frozenset[tuple[int, int]]:
        return frozenset(run.seeds for run in self.runs)

    def on(self, seeds: frozenset[tuple[int, int]]) -> "Group":
        """Only the runs with these seeds, if it has any."""
        return Group([run for run in self.runs if run.seeds in seeds] or self.runs)

    def shown(self, key: str) -> str:
        if key == "data":
            return f"{self.runs[0].result['data']['source']} ({self.settings[key][:6]})"
        value = self.settings.get(key, "")
        if key.endswith(("._code_", "._split_")):
            return value if value == "unknown" else value[:6]
        if value is None or isinstance(value, bool):
            return {None: "null", True: "true", False: "false"}[value]
        return f"{value:.8g}" if isinstance(value, float) else str(value)

    def score(self, split: str) -> Spread | None:
        return Spread.of(run.score(split) for run in self.finished)

    def angle(self, kind: str) -> Spread | None:
        results = (run.result for run in self.finished)
        return Spread.of(mean_angle(r["angles"], r["output_layers"], kind) for r in results)

    def figure(self, key: str) -> Spread | None:
        return Spread.of(run.result.get(key) for run in self.finished)

    def difference_from(self, other: "Group") -> Difference | None:
        """Paired by seed, which fixes the weights, the split and the order; Student's t."""
        mine, theirs = self._score_by_seed(), other._score_by_seed()
        gaps = [score - theirs[seed] for seed, score in mine.items() if seed in theirs]
        spread = Spread.of(gaps)
        if spread is None or spread.deviation is None:
            return Difference(spread.mean) if spread else None
        from scipy.special import stdtrit

        quantile = float(stdtrit(len(gaps) - 1, 0.975))
        half_width = quantile * spread.deviation / math.sqrt(len(gaps))
        return Difference(spread.mean, spread.deviation, half_width)

    def _score_by_seed(self) -> dict[int, float]:
        """Runs that differ only in their feedback's seed share a baseline, so they count once."""
        return {
            alike[0].seed: spread.mean
            for alike in grouped(self.finished, lambda run: run.seed)
            if (spread := Spread.of(run.score("test") for run in alike))
        }


def varies(key: str, groups: Iterable[Group]) -> bool:
    """A rule on which one of the shared options has no effect has no say in it."""
    if key.startswith("mode."):
        groups = (group for group in groups if key not in group.runs[0].no_effect)
    return len({group.settings.get(key) for group in groups}) > 1


def follows(owners: Sequence[str], key: str, groups: Iterable[Group]) -> bool:
    """Whether groups that agree in the owners also agree in the key."""
    alike = grouped(groups, lambda group: tuple(group.settings.get(owner) for owner in owners))
    return not any(varies(key, members) for members in alike)


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Of a run that was repeated, the last one that finished counts."""
    groups = []
    for alike in grouped(runs, lambda run: frozenset(run.settings.items())):
        by_seed = grouped(sorted(alike, key=lambda run: run.seeds), lambda run: run.seeds)
        folders = frozenset(run.folder.resolve() for run in alike)
        groups.append(Group([max(repeats, key=_preference) for repeats in by_seed], folders))
    return groups


def _preference(run: Run) -> tuple[bool, bool, str]:
    return run.status == "finished", run.status == "diverged", run.result.get("ended") or ""
