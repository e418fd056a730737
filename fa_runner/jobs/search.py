"""A fair search: the same budget for each row on the first seed, then its winner on the others."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fa_runner.config.overrides import Interval
from fa_runner.config.settings import require_tunable
from fa_runner.config.sweep import Planned, Sweep
from fa_runner.errors import RefusedLimit, SetupError
from fa_runner.jobs.display import Display
from fa_runner.jobs.identity import Identity
from fa_runner.jobs.launch import Launcher
from fa_runner.jobs.preflight import Preflight
from fa_runner.jobs.studies import Point, first_range, study_for
from fa_runner.ranks import rank
from fa_runner.report.rows import grouped
from fa_runner.report.words import counted
from fa_runner.store.format import LOSS, R2
from fa_runner.store.runs import SEARCHES, Range, Run, Search, Trial, read_result


@dataclass
class SearchedRow:
    seeds: list[Planned]
    intervals: list[Interval]  # those that have an effect on it
    record: Search
    budget: int = 0  # how many trials this command goes through
    tried: list[tuple[Point, Run]] = field(default_factory=list)

    @property
    def best(self) -> Point | None:
        winner = self.record.winner
        return None if winner is None else self.tried[winner][0]

    def next_round(self) -> int:
        """How many trials it has."""
        study = study_for(self.intervals)
        size = study.LATER_ROUNDS if self.tried else study.FIRST_ROUND
        return min(size, self.budget - len(self.tried))

    def describe(self) -> str:
        varied = [o for o in self.seeds[0].varied if all(o in job.varied for job in self.seeds)]
        growing = [interval.name for interval in self.intervals if interval.grows]
        spans = ", ".join(
            f"{key} {span}{' or beyond' if key in growing else ''}"
            for key, span in self.record.ranges.items()
        )
        trials = self.budget or self.record.budget
        plan = f"{trials} trials over {spans}" if spans else "nothing to search"
        plan = f"the winner of {plan}" if spans and not self.intervals else plan
        name = self.record.path.stem.rsplit("-", 2)[0]
        return f"{' '.join([name, *varied])}: {plan}; {counted(len(self.seeds), 'seed')}"


def plan_rows(
    sweep: Sweep, jobs: Sequence[tuple[Planned, Identity]], preflight: Preflight
) -> list[SearchedRow]:
    """One search for each row of the table. What is known of its trials is checked as jobs."""
    rows = []
    effective: set[str] = set()
    for alike in grouped(jobs, lambda pair: frozenset(pair[1].settings.items())):
        first, identity = alike[0]
        asked = [first_range(interval, first.config) for interval in sweep.intervals]
        changed = {interval: _changed_by(interval, sweep, first, preflight) for interval in asked}
        intervals = [interval for interval, keys in changed.items() if keys]
        keys = list(dict.fromkeys(key for keys in changed.values() for key in keys))
        effective.update(interval.name for interval in intervals)
        record = _new_record(first, identity, intervals, keys)
        row = SearchedRow([job for job, _ in alike], intervals, record)
        row = _continued(row, [own for _, own in alike], sweep)
        _set_budget(row)
        rows.append(row)
    for interval in sweep.intervals:
        if interval.name not in effective:
            raise SetupError(f"{interval.name} has no effect on any row, so it cannot be searched.")
    limit = sweep.jobs[0].config["limits"]["jobs"]
    if count_jobs(rows) > limit:
        raise SetupError(
            f"The search has more than {limit:,} jobs. Split it, or raise limits.jobs."
        )
    for row in rows:
        _check_trials(row, sweep, preflight)
    return rows


def _new_record(
    job: Planned, identity: Identity, intervals: list[Interval], keys: list[str]
) -> Search:
    ranges = {it.name: Range(it.low, it.high, it.log) for it in intervals}
    began_with = {it.name: ranges[it.name] for it in intervals if it.grows}
    described: list[Any] = [_unsearched(identity.settings, keys), ranges, *began_with]
    digest = hashlib.sha256(repr(described).encode()).hexdigest()[:10]
    name = f"{identity.name.rpartition('-')[0]}-{digest}.json"
    path = Path(job.config["output_dir"], SEARCHES, name)
    return Search(path, job.config["search"]["trials"], ranges, keys, began_with=began_with)


def _check_trials(row: SearchedRow, sweep: Sweep, preflight: Preflight) -> None:
    """The first round, and the corners of each two intervals. Later trials depend on scores."""
    if not row.intervals:
        return
    points = study_for(row.intervals).first_points(row.intervals)[: row.budget]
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
    record = row.record
    stem = row.record.path.name.rsplit("-", 2)[0]
    for path in sorted(record.path.parent.glob(f"{stem}-s*.json")):
        try:
            earlier = Search.read(path)
            folder = earlier.folder_of(earlier.trials[0])
            begun = Run(folder, read_result(folder))
        except (OSError, ValueError, IndexError):
            continue
        then, now = (_unsearched(run.settings, record.keys) for run in (begun, identities[0]))
        if not earlier.began_like(record) or then != now:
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
        row.budget = len(stored.trials)
        row.record.budget = stored.budget


def _stored(record: Search) -> Search | None:
    try:
        return Search.read(record.path)
    except SetupError:
        raise
    except (OSError, ValueError):
        return None


def count_jobs(rows: Sequence[SearchedRow]) -> int:
    further_trials = sum(row.budget - 1 for row in rows if row.intervals)
    return further_trials + sum(len(row.seeds) for row in rows)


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
    studies = [study_for(row.intervals)(row.intervals) for row in searched]
    budget = max((row.budget for row in searched), default=0)
    if budget > (wanted := sweep.jobs[0].config["search"]["trials"]):
        display.say(
            f"This output_dir has a search of {budget} trials. They all still count, though "
            f"search.trials is {wanted}.",
            style="yellow",
        )
    rows_and_studies = list(zip(searched, studies, strict=True))
    while active := [(row, study) for row, study in rows_and_studies if row.next_round()]:
        sizes = [row.next_round() for row, _ in active]
        start = min(len(row.tried) for row, _ in active)
        end = max(len(row.tried) + row.next_round() for row, _ in active)
        display.say(f"\nTrials {start + 1} to {end} of {budget}", style="bold")
        asked = [
            (row, point) for row, study in active for point in study.ask(row.next_round(), row.best)
        ]
        runs = _run_once_each([sweep.at(row.seeds[0], point) for row, point in asked], launcher)
        if runs is None:
            display.warn("The search waits for a trial that was stopped. Repeat the command.")
            return
        for (row, point), run in zip(asked, runs, strict=True):
            row.tried.append((point, run))
        for (row, study), size in zip(active, sizes, strict=True):
            study.tell([_merit(run, row) for _, run in row.tried[-size:]])
            _record(row)
    last = [job for row in rows if not row.intervals for job in row.seeds]
    for row in searched:
        if best := row.best:
            last += [sweep.at(job, best) for job in row.seeds[1:]]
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
    for name in record.began_with:
        values = [trial.values[name] for trial in record.trials]
        record.ranges[name] = Range(min(values), max(values), log=True)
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
