"""A fair search: the same budget for each row on the first seed, then its winner on the others."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from scipy.stats import qmc

from fa_runner.config.overrides import Interval
from fa_runner.config.settings import require_tunable
from fa_runner.config.sweep import Planned, Sweep
from fa_runner.errors import RefusedLimit, SetupError
from fa_runner.jobs.display import Display
from fa_runner.jobs.identity import Identity
from fa_runner.jobs.launch import Launcher
from fa_runner.jobs.preflight import Preflight
from fa_runner.ranks import rank
from fa_runner.report.rows import grouped
from fa_runner.report.words import counted
from fa_runner.store.format import LOSS, R2
from fa_runner.store.runs import SEARCHES, Range, Run, Search, Trial, read_result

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
        for point in _first_points(intervals):
            self._study.enqueue_trial({interval.key: value for interval, value in point.items()})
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


def _first_points(intervals: Sequence[Interval]) -> list[Point]:
    """Every row starts from the same points, one in each eighth of each interval."""
    return [
        {interval: interval.at(at) for interval, at in zip(intervals, positions, strict=True)}
        for positions in qmc.Sobol(len(intervals), seed=0).random(FIRST_ROUND).tolist()
    ]


def _distribution(interval: Interval) -> BaseDistribution:
    if interval.whole:
        return IntDistribution(int(interval.low), int(interval.high), log=interval.log)
    return FloatDistribution(interval.low, interval.high, log=interval.log)


@dataclass
class SearchedRow:
    seeds: list[Planned]
    intervals: list[Interval]  # those that have an effect on it
    record: Search
    budget: int = 0  # how many trials this command goes through
    tried: list[tuple[Point, Run]] = field(default_factory=list)

    def describe(self) -> str:
        varied = [o for o in self.seeds[0].varied if all(o in job.varied for job in self.seeds)]
        spans = ", ".join(f"{key} {span}" for key, span in self.record.ranges.items())
        plan = (
            f"{self.budget or self.record.budget} trials over {spans}"
            if spans
            else "nothing to search"
        )
        plan = f"the winner of {plan}" if spans and not self.intervals else plan
        name = self.record.path.stem.rsplit("-", 2)[0]
        return f"{' '.join([name, *varied])}: {plan}; {counted(len(self.seeds), 'seed')}"


def plan_rows(
    sweep: Sweep, jobs: Sequence[tuple[Planned, Identity]], preflight: Preflight
) -> list[SearchedRow]:
    """One search for each row of the table. What is known of its trials is checked as jobs."""
    rows, effective = [], set()
    for alike in grouped(jobs, lambda pair: frozenset(pair[1].settings.items())):
        first, identity = alike[0]
        changed = {i: _changed_by(i, sweep, first, preflight) for i in sweep.intervals}
        intervals = [interval for interval, keys in changed.items() if keys]
        keys = list(dict.fromkeys(key for keys in changed.values() for key in keys))
        ranges = {i.name: Range(i.low, i.high, i.log) for i in intervals}
        fixed = _unsearched(identity.settings, keys)
        digest = hashlib.sha256(repr([fixed, ranges]).encode()).hexdigest()[:10]
        name = f"{identity.name.rpartition('-')[0]}-{digest}.json"
        path = Path(first.config["output_dir"], SEARCHES, name)
        record = Search(path, first.config["search"]["trials"], ranges, keys)
        row = SearchedRow([job for job, _ in alike], intervals, record)
        effective.update(intervals)
        rows.append(_continued(row, [own for _, own in alike], sweep))
        _set_budget(rows[-1])
    for interval in sweep.intervals:
        if interval not in effective:
            raise SetupError(f"{interval.name} has no effect on any row, so it cannot be searched.")
    limit = sweep.jobs[0].config["limits"]["jobs"]
    if count_jobs(rows) > limit:
        raise SetupError(
            f"The search has more than {limit:,} jobs. Split it, or raise limits.jobs."
        )
    for row in rows:
        _check_trials(row, sweep, preflight)
    return rows


def _check_trials(row: SearchedRow, sweep: Sweep, preflight: Preflight) -> None:
    """The first round, and the corners of each two intervals. Later trials depend on scores."""
    points = _first_points(row.intervals)[: row.budget] if row.intervals else []
    for pair in itertools.combinations(row.intervals, 2):
        corners = itertools.product(*((interval.low, interval.high) for interval in pair))
        points += [dict(zip(pair, corner, strict=True)) for corner in corners]
    for point in points:
        try:
            preflight.folder_name(preflight.check(sweep.at(row.seeds[0], point), shown=False))
        except SetupError as error:
            values = " ".join(f"{interval.name}={value:g}" for interval, value in point.items())
            raise SetupError(f"The search can try {values}. {error}") from error


def _unsearched(settings: dict[str, Any], keys: list[str]) -> list[tuple[str, Any]]:
    return sorted(item for item in settings.items() if item[0] not in keys)


def _continued(row: SearchedRow, identities: list[Identity], sweep: Sweep) -> SearchedRow:
    """A search stays on the seed that began it, and other seeds take its winner."""
    record, stem = row.record, row.record.path.name.rsplit("-", 2)[0]
    for path in sorted(record.path.parent.glob(f"{stem}-s*.json")):
        try:
            earlier = Search.read(path)
            folder = earlier.folder_of(earlier.trials[0])
            begun = Run(folder, read_result(folder))
        except (OSError, ValueError, IndexError):
            continue
        then, now = (_unsearched(run.settings, record.keys) for run in (begun, identities[0]))
        if (earlier.ranges, then) != (record.ranges, now):
            continue
        seeds = [Run(Path(), identity.facts).seeds for identity in identities]
        if begun.seeds in seeds:
            row.seeds.insert(0, row.seeds.pop(seeds.index(begun.seeds)))
            row.record.path = path
            return row
        if earlier.winner is None or len(earlier.trials) < row.record.budget:
            raise SetupError(
                f"{path} is this search on seed={begun.seed}, with trials still to do. Add that "
                "seed, or use a new output_dir."
            )
        values = earlier.trials[earlier.winner].values
        point = {interval: values[interval.name] for interval in row.intervals}
        return SearchedRow([sweep.at(job, point) for job in row.seeds], [], earlier)
    return row


def _set_budget(row: SearchedRow) -> None:
    """Trials that were done have had their part in the choice, so a smaller budget keeps them."""
    row.budget = row.record.budget if row.intervals else 0
    stored = _stored(row.record)
    if row.intervals and stored and len(stored.trials) > row.budget:
        row.budget, row.record.budget = len(stored.trials), stored.budget


def _stored(record: Search) -> Search | None:
    try:
        return Search.read(record.path)
    except SetupError:
        raise
    except (OSError, ValueError):
        return None


def count_jobs(rows: Sequence[SearchedRow]) -> int:
    return sum(len(row.seeds) + (row.budget - 1) * bool(row.intervals) for row in rows)


def _changed_by(interval: Interval, sweep: Sweep, job: Planned, preflight: Preflight) -> list[str]:
    ends = [sweep.at(job, {interval: end}) for end in (interval.low, interval.high)]
    try:
        low, high = (preflight.check(end, shown=False).settings for end in ends)
    except SetupError as error:
        if not isinstance(error.__cause__, RefusedLimit):
            raise
        return []
    keys = [key for key in low | high if low.get(key) != high.get(key)]
    if "data" in keys:
        raise SetupError(f"Cannot search {interval.name}: it changes the data.")
    require_tunable(keys, [end.config for end in ends])
    return keys


def search(sweep: Sweep, rows: list[SearchedRow], launcher: Launcher, display: Display) -> None:
    searched = [row for row in rows if row.intervals]
    studies = [Study(row.intervals) for row in searched]
    budget, done = max((row.budget for row in searched), default=0), 0
    if budget > (wanted := sweep.jobs[0].config["search"]["trials"]):
        display.say(
            f"This output_dir has a search of {budget} trials. They all still count, though "
            f"search.trials is {wanted}.",
            style="yellow",
        )
    while done < budget:
        end = min(done + (LATER_ROUNDS if done else FIRST_ROUND), budget)
        display.say(f"\nTrials {done + 1} to {end} of {budget}", style="bold")
        active = [pair for pair in zip(searched, studies, strict=True) if pair[0].budget > done]
        asked = [(row, p) for row, study in active for p in study.ask(min(end, row.budget) - done)]
        runs = _run_once_each([sweep.at(row.seeds[0], point) for row, point in asked], launcher)
        if runs is None:
            display.warn("The search waits for a trial that was stopped. Repeat the command.")
            return
        for (row, point), run in zip(asked, runs, strict=True):
            row.tried.append((point, run))
        for row, study in active:
            study.tell([_merit(run, row) for _, run in row.tried[done:]])
            _record(row)
        done = end
    last = [job for row in rows if not row.intervals for job in row.seeds]
    for row in searched:
        if row.record.winner is not None:
            last += [sweep.at(job, row.tried[row.record.winner][0]) for job in row.seeds[1:]]
    if last:
        display.say("\nEach row's winner on the other seeds", style="bold")
        launcher.run(last)


def _run_once_each(jobs: list[Planned], launcher: Launcher) -> list[Run] | None:
    """None if one has not ended: no later trial may be chosen without its score."""
    distinct = {repr(job.config): job for job in jobs}
    runs = launcher.run(list(distinct.values()))
    ended = {k: r for k, r in zip(distinct, runs, strict=True) if r and r.status != "interrupted"}
    return [ended[repr(job.config)] for job in jobs] if len(ended) == len(runs) else None


def _merit(run: Run, row: SearchedRow) -> float | None:
    metric = run.scoring.score
    if metric == LOSS and any(key.startswith("loss.") for key in row.record.keys):
        metric = R2  # each trial's loss has its own units
    score = run.result.get(f"val_{metric.name}") if run.status == "finished" else None
    return None if score is None else metric.merit(score)


def _record(row: SearchedRow) -> None:
    """Writes the search's record. A tie goes to the lower loss, and then to the earlier trial."""
    record = row.record
    record.trials = [
        Trial(run.folder.name, {interval.name: value for interval, value in point.items()})
        for point, run in row.tried
    ]
    ranked = {
        index: (merit, -run.result["val_loss"])
        for index, (_, run) in enumerate(row.tried)
        if (merit := _merit(run, row)) is not None
    }
    record.winner = max(ranked, key=ranked.__getitem__, default=None)
    # A command goes through the stored trials again, and may be stopped before it has them all.
    stored = _stored(record)
    if rank() == 0 and not (stored and len(stored.trials) > len(record.trials)):
        record.write()
