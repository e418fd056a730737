"""One row's trials, from Optuna's ask and tell."""

import math
from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from scipy.stats import qmc

from fa_runner.config.intervals import Interval

Point = dict[Interval, float]
# Fixed, so that what is tried depends neither on the workers at hand nor on the budget.
FIRST_ROUND, LATER_ROUNDS = 8, 4


class Study:
    """The same scores bring the same trials, so a search needs no state but its run folders."""

    def __init__(self, intervals: Sequence[Interval]) -> None:
        self._intervals = intervals
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(
            seed=0, n_startup_trials=FIRST_ROUND, constant_liar=True
        )
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        # Every row starts from the same points, one in each eighth of each interval.
        for positions in qmc.Sobol(len(intervals), seed=0).random(FIRST_ROUND):
            pairs = zip(intervals, positions.tolist(), strict=True)
            self._study.enqueue_trial({interval.key: interval.at(at) for interval, at in pairs})
        self._waiting: list[optuna.Trial] = []

    def ask(self, count: int) -> list[Point]:
        space = {interval.key: _distribution(interval) for interval in self._intervals}
        self._waiting = [self._study.ask(space) for _ in range(count)]
        return [
            {interval: interval.rounded(trial.params[interval.key]) for interval in self._intervals}
            for trial in self._waiting
        ]

    def tell(self, merits: Sequence[float | None]) -> None:
        """None is a trial without a score. It counts as the worst, and the sampler learns so."""
        for trial, merit in zip(self._waiting, merits, strict=True):
            self._study.tell(trial, -math.inf if merit is None else merit)


def _distribution(interval: Interval) -> BaseDistribution:
    if interval.whole:
        return IntDistribution(int(interval.low), int(interval.high), log=interval.log)
    return FloatDistribution(interval.low, interval.high, log=interval.log)
