"""Choosing each row's setting on the validation set, and what a reader must know about it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fa_runner.report.groups import Difference, Group, grouped, varies
from fa_runner.store.format import R2
from fa_runner.store.runs import Range, Search, Trial, need_r2

CHOICES = tuple(
    f"{g}.name" for g in ("dataset", "model", "preconditioner", "optimizer", "scheduler")
)
_EDGE = 0.1  # the share of a range, at each end, where a better value may lie outside it
Searched = tuple[Search, list[Group | None]]  # with the group of each trial


@dataclass
class Row:
    group: Group
    rivals: list[Group]  # every setting that it was chosen from, itself included
    searches: list[Search] = field(default_factory=list)
    winner: Trial | None = None
    outsiders: int = 0  # settings that were run beside its searches
    versus_backprop: Difference | None = None

    @property
    def trials(self) -> int:
        return sum(len(search.trials) for search in self.searches)

    @property
    def shared_seeds(self) -> frozenset[tuple[int, int]]:
        return frozenset.intersection(*(rival.seeds for rival in self.rivals))


def choose_rows(
    groups: list[Group], tunable: set[str], searches: Sequence[Search]
) -> tuple[list[Row], list[str]]:
    def fixed(group: Group) -> frozenset[tuple[str, Any]]:
        return frozenset(item for item in group.settings.items() if item[0] not in tunable)

    rows, notes = [], []
    by_folder = {folder: group for group in groups for folder in group.folders}
    located = [
        (search, [by_folder.get(search.folder_of(trial).resolve()) for trial in search.trials])
        for search in searches
        if tunable >= set(search.keys)
    ]
    for family in grouped(groups, fixed):
        scored = [group for group in family if group.finished]
        if searched := _searched(family, located):
            rows.append(searched)
        elif len(family) > 1 and scored and not any(group.score("val") for group in scored):
            notes.append("Runs with val_fraction=0 cannot be tuned, so each setting has a row.")
            rows += [Row(group, [group]) for group in family]
        else:
            rows.append(Row(_best(family), family))
    return rows, notes


def _searched(family: list[Group], searches: list[Searched]) -> Row | None:
    """The search's own winner stands, whatever became of its other seeds."""
    members = set(family)
    # By name, since a copy of a sweep is no second search.
    own = {s.path.name: (s, tried) for s, tried in searches if members.intersection(tried)}
    if not own:
        return None
    rivals = list({g: None for _, tried in own.values() for g in tried if g and g in members})
    winners = {
        group: search.trials[search.winner]
        for search, tried in own.values()
        if search.winner is not None and (group := tried[search.winner])
    }
    best = _best(list(winners) or rivals)
    records = [search for search, _ in own.values()]
    return Row(best, rivals, records, winners.get(best), len(family) - len(rivals))


def _best(family: list[Group]) -> Group:
    """Judged on the seeds that all share, so that no setting wins by a lucky one."""
    shared = frozenset.intersection(*(group.seeds for group in family))
    by_r2 = need_r2([run for group in family for run in group.finished])

    def merit(group: Group) -> tuple[bool, bool, float, int]:
        metric = R2 if by_r2 else group.metric
        score = group.on(shared).figure(f"val_{metric.name}")
        value = 0.0 if score is None else metric.merit(score.mean)
        # A setting that diverged on one seed is not rescued by its mean over the others.
        return score is not None, len(group.finished) == len(group.runs), value, len(group.runs)

    return max(family, key=merit)


def warnings_about(row: Row, tuned: Sequence[str]) -> list[str]:
    return _about_search(row) if row.searches else _about_grid(row, tuned)


def _about_search(row: Row) -> list[str]:
    warnings = []
    if row.trials < (budget := sum(search.budget for search in row.searches)):
        warnings.append(f"its search has done {row.trials} of {budget} trials.")
    if row.outsiders:
        warnings.append(f"settings that its search did not try are left out ({row.outsiders}).")
    for key, value in row.winner.values.items() if row.winner else ():
        ranges = [search.ranges[key] for search in row.searches if key in search.ranges]
        whole = Range(
            min(r.low for r in ranges), max(r.high for r in ranges), all(r.log for r in ranges)
        )
        if not _EDGE < whole.position(value) < 1 - _EDGE:
            side = "lower" if whole.position(value) < 0.5 else "upper"
            warnings.append(
                f"the best {key}, {value:g}, lies at the {side} edge of its range, {whole}. "
                "Widen the range."
            )
    return warnings


def _about_grid(row: Row, tuned: Sequence[str]) -> list[str]:
    warnings = []
    if len({rival.seeds for rival in row.rivals}) > 1:
        warnings.append("its settings were not run on the same seeds.")
    # Another optimizer's rate is no part of this one's grid.
    grid = [r for r in row.rivals if not any(varies(name, [r, row.group]) for name in CHOICES)]
    for key in tuned:
        values: set[Any] = {rival.settings.get(key) for rival in grid}
        best = row.group.settings.get(key)
        numeric = len(values) > 1 and all(type(value) in (int, float) for value in values)
        if numeric and row.group.finished and best in (min(values), max(values)):
            side = "lowest" if best == min(values) else "highest"
            warnings.append(
                f"the best {key}, {row.group.shown(key)}, is the {side} that was tried. "
                "Widen the grid."
            )
    return warnings
