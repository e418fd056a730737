"""Which points a search tries next. The same scores bring the same trials, so it needs no state."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from scipy.stats import qmc

from fa_runner.config.overrides import Interval
from fa_runner.store.runs import Range

Point = dict[Interval, float]

# A range grows by a factor of ten at a time, and stays within these rates.
_LOWEST_RATE = 1e-12
_HIGHEST_RATE = 1e6
# In decades. A gap beside the winner that is narrower waits for the wider ones elsewhere.
_NARROW_GAP = 0.1


def first_range(interval: Interval, config: Mapping[str, Any]) -> Interval:
    """Where `lr=search` begins. That depends on the optimizer and the model, never on the rule."""
    if not interval.grows:
        return interval
    decades = 0
    if config["optimizer"].get("_target_") == "torch.optim.SGD":
        decades += 1
    if config["model"].get("_target_") == "fa_runner.models.resmlp":  # whose weights are N(0, 1)
        decades += 1
    if config["model"].get("pretrained") or config["model"].get("weights"):
        decades -= 2
    return replace(interval, low=_moved(interval.low, decades), high=_moved(interval.high, decades))


def _moved(rate: float, decades: float) -> float:
    return float(f"{rate * 10**decades:.3g}")


class Study:
    """Sobol points, and then Optuna's TPE sampler."""

    # Fixed, so that what is tried depends neither on the workers at hand nor on the budget.
    FIRST_ROUND = 8
    LATER_ROUNDS = 4

    def __init__(self, intervals: Sequence[Interval]) -> None:
        self._intervals = intervals
        self._grown = {interval: interval for interval in intervals}
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(
            seed=0, n_startup_trials=self.FIRST_ROUND, constant_liar=True
        )
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        for point in self.first_points(intervals):
            self._enqueue(point)
        self._waiting: list[optuna.Trial] = []

    @classmethod
    def first_points(cls, intervals: Sequence[Interval]) -> list[Point]:
        """Every row starts from the same points, one in each eighth of each interval."""
        return [
            {interval: interval.at(at) for interval, at in zip(intervals, positions, strict=True)}
            for positions in qmc.Sobol(len(intervals), seed=0).random(cls.FIRST_ROUND).tolist()
        ]

    def ask(self, count: int, winner: Point | None = None) -> list[Point]:
        if self._waiting:
            self._grow_towards(winner)
        space = {grown.key: _distribution(grown) for grown in self._grown.values()}
        self._waiting = [self._study.ask(space) for _ in range(count)]
        return [
            {first: grown.rounded(trial.params[grown.key]) for first, grown in self._grown.items()}
            for trial in self._waiting
        ]

    def tell(self, merits: Sequence[float | None]) -> None:
        """None is a trial without a score. It counts as the worst, and the sampler learns so."""
        for trial, merit in zip(self._waiting, merits, strict=True):
            self._study.tell(trial, -math.inf if merit is None else merit)

    def _enqueue(self, point: Point) -> None:
        self._study.enqueue_trial({interval.key: value for interval, value in point.items()})

    def _grow_towards(self, winner: Point | None) -> None:
        """The next trial is the winner at the range's new end. With no winner, it goes down."""
        for first, grown in self._grown.items():
            if not first.grows:
                continue
            span = Range(grown.low, grown.high, grown.log)
            position = span.position(winner[first]) if winner else 0
            if position < 1 / self.FIRST_ROUND and grown.low > _LOWEST_RATE:
                end = _moved(grown.low, -1)
                self._grown[first] = replace(grown, low=end)
            elif position > 1 - 1 / self.FIRST_ROUND and grown.high < _HIGHEST_RATE:
                end = _moved(grown.high, 1)
                self._grown[first] = replace(grown, high=end)
            else:
                continue
            self._enqueue((winner or {}) | {first: end})


def _distribution(interval: Interval) -> BaseDistribution:
    if interval.whole:
        return IntDistribution(int(interval.low), int(interval.high), log=interval.log)
    return FloatDistribution(interval.low, interval.high, log=interval.log)


class RateStudy:
    """`lr=search` alone: powers of ten until the winner lies between two, then halved gaps."""

    FIRST_ROUND = 4
    LATER_ROUNDS = 2

    def __init__(self, intervals: Sequence[Interval]) -> None:
        (self._interval,) = intervals
        self._tried: set[float] = set()

    @classmethod
    def first_points(cls, intervals: Sequence[Interval]) -> list[Point]:
        """The middle ones come first, for a budget that is smaller than a round."""
        (interval,) = intervals
        return [{interval: _moved(interval.low, decades)} for decades in (1, 2, 0, 3)]

    def ask(self, count: int, winner: Point | None = None) -> list[Point]:
        if self._tried:
            best = winner[self._interval] if winner else min(self._tried)
            rates = [*self._beyond(best), *self._between(best)]
            points = [{self._interval: rate} for rate in rates[:count]]
        else:
            points = self.first_points([self._interval])[:count]
        self._tried.update(point[self._interval] for point in points)
        return points

    def tell(self, merits: Sequence[float | None]) -> None:
        """Only the winner counts."""

    def _beyond(self, best: float) -> list[float]:
        if best == min(self._tried) and best > _LOWEST_RATE:
            return [_moved(best, -1)]
        if best == max(self._tried) and best < _HIGHEST_RATE:
            return [_moved(best, 1)]
        return []

    def _between(self, best: float) -> list[float]:
        """The middle of each gap: first those beside the winner, and then the widest."""
        ranked = []
        for low, high in itertools.pairwise(sorted(self._tried)):
            width = math.log10(high / low)
            middle = _moved(low, width / 2)
            can_wait = best not in (low, high) or width < _NARROW_GAP
            distance = abs(math.log10(middle / best))
            ranked.append((can_wait, -round(width, 2), round(distance, 2), middle))
        return [middle for *_, middle in sorted(ranked)]


def study_for(intervals: Sequence[Interval]) -> type[Study] | type[RateStudy]:
    return RateStudy if len(intervals) == 1 and intervals[0].grows else Study
