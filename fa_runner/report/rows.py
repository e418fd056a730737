"""A table's rows: runs averaged over their seeds, and the setting that validation chooses."""

import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from fa_runner.files import MEMORY_FOLDER
from fa_runner.report.facts import departures_of, facts_of
from fa_runner.report.marks import Mark
from fa_runner.schema import OF_TRAINING, is_untrained
from fa_runner.store.format import (
    GROUPS,
    R2,
    Metric,
    Scoring,
    mean_angle,
    output_factor,
    unset_options,
)
from fa_runner.store.runs import Range, Run, Search, Trial, need_r2

Item = TypeVar("Item")


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def as_shown(run: Run) -> Run:
    """Data that was given in memory goes by its name, since its path leads nowhere."""
    if not MEMORY_FOLDER.match(run.result["data"]["source"]):
        return run
    result = _without_memory_paths(run.result)
    result["data"]["in_memory"] = True
    result["dataset"] = result["config"]["dataset"]["path"] = result["data"]["source"]
    return Run(run.folder, result)


def _without_memory_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_memory_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_memory_paths(item) for item in value]
    return MEMORY_FOLDER.sub("", value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Spread:
    mean: float
    deviation: float | None  # of the sample; one value has none
    least: float
    by_seed: Mapping[int, float] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None]
        if not known:
            return None
        deviation = statistics.stdev(known) if len(known) > 1 else None
        return cls(statistics.fmean(known), deviation, min(known))

    @property
    def half_width(self) -> float | None:
        """Of the mean's 95% interval over the seeds, by Student's t."""
        if self.deviation is None or (seeds := len(self.by_seed)) < 2:
            return None
        from scipy.special import stdtrit

        return float(stdtrit(seeds - 1, 0.975)) * self.deviation / math.sqrt(seeds)

    def minus(self, other: "Spread") -> "Spread | None":
        """Paired by seed, which fixes the weights, the split and the order."""
        theirs = other.by_seed
        gaps = {
            seed: value - theirs[seed] for seed, value in self.by_seed.items() if seed in theirs
        }
        spread = Spread.of(gaps.values())
        return spread and replace(spread, by_seed=gaps)


@dataclass(eq=False)
class Group:
    runs: list[Run]  # one for each seed
    folders: frozenset[Path] = frozenset()  # those of repeated runs too
    same_data_as: str | None = None  # a fingerprint that differs from its own only by the split

    @cached_property
    def settings(self) -> dict[str, Any]:
        """To have no LoRA or no prompt is a setting too, and needs its own place in a table."""
        run = self.runs[0]
        unset = [key for key in unset_options(run.result["config"]) if key not in run.no_effect]
        return run.settings | dict.fromkeys(unset)

    @property
    def data(self) -> str:
        """Equal for the groups that have one data set, whichever of its samples they use."""
        return self.same_data_as or self.settings["data"]

    @property
    def mode(self) -> str:
        return self.settings["mode.name"]

    @property
    def has_data_in_memory(self) -> bool:
        return "in_memory" in self.runs[0].result["data"]

    @property
    def is_untrained(self) -> bool:
        return is_untrained(self.runs[0].result["config"])

    @property
    def is_pretrained(self) -> bool:
        """Whether its runs start from a publisher's weights."""
        result = self.runs[0].result
        model = result["config"]["model"]
        is_published = "weights" in result and (model.get("pretrained") or model.get("weights"))
        return bool(is_published) and not result["config"].get("init_from")

    @property
    def is_zero_shot(self) -> bool:
        has_adapter = "adapter_of" in self.runs[0].result  # which may have learned this very task
        return self.is_untrained and self.is_pretrained and not has_adapter

    @cached_property
    def facts(self) -> dict[str, Any]:
        return facts_of((self.finished or self.runs)[0])

    @cached_property
    def departures(self) -> list[str]:
        return departures_of((self.finished or self.runs)[0])

    def ignores(self, key: str) -> bool:
        """Whether this is an option that its rule or other choice lacks, or that has no effect."""
        owner, _, option = key.partition(".")
        if self.is_untrained and owner in OF_TRAINING:
            return True
        if key == "micro_batches":
            return key not in self.settings
        if owner not in GROUPS or key in self.settings:
            return False
        return key in self.runs[0].no_effect or not ("." in option or option.startswith("_"))

    @property
    def stack(self) -> int:
        """The most runs with which one of its own shared its steps."""
        return max((run.result.get("stacked") or 1 for run in self.finished), default=1)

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
        return replace(self, runs=[run for run in self.runs if run.seeds in seeds] or self.runs)

    def shown(self, key: str) -> str:
        if key == "data":
            return f"{self.runs[0].result['data']['source']} ({self.settings[key][:6]})"
        value = self.settings.get(key, "")
        if key.endswith(("._code_", "._split_", "._weights_")):
            return value if value == "unknown" else value[:6]
        if value is None or isinstance(value, bool):
            return {None: "null", True: "true", False: "false"}[value]
        return f"{value:.8g}" if isinstance(value, float) else str(value)

    @property
    def output_rate(self) -> float:
        """The output layer's rate, without the product's rounding. It is 0 for a frozen one."""
        result = self.runs[0].result
        output = result.get("output_layers") or ()
        wires = [wire for wire in result.get("wiring") or () if wire["layer"] in output]
        if wires and all(wire["signal"] == "frozen" for wire in wires):
            return 0.0
        lr = self.settings["lr"]
        return float(f"{lr * output_factor(lr, self.settings.get('output_lr') or lr):.8g}")

    def score(self, split: str) -> Spread | None:
        return self.over_runs(lambda run: run.score(split))

    def angle(self, kind: str) -> Spread | None:
        return self.over_runs(
            lambda r: mean_angle(r.result["angles"], r.result["output_layers"], kind)
        )

    def figure(self, key: str) -> Spread | None:
        return self.over_runs(lambda run: run.result.get(key))

    @property
    def cost(self) -> dict[str, Any]:
        """It is the same for all seeds. Older runs have counted less of it, or nothing."""
        return max((run.result.get("cost") or {} for run in self.finished), key=len, default={})

    def over_runs(self, value: Callable[[Run], float | None]) -> Spread | None:
        """Runs that differ only in their feedback's seed count as one seed."""
        by_seed = {
            alike[0].seed: spread.mean
            for alike in grouped(self.finished, lambda run: run.seed)
            if (spread := Spread.of(map(value, alike)))
        }
        spread = Spread.of(map(value, self.finished))
        return spread and replace(spread, by_seed=by_seed)


def varies(key: str, groups: Iterable[Group]) -> bool:
    """Whether the groups differ in this key, leaving out those on which it has no effect."""
    if key.startswith(("mode.", "model.lora")):
        groups = (group for group in groups if key not in group.runs[0].no_effect)
    elif key.partition(".")[0] in OF_TRAINING:
        groups = (group for group in groups if not group.is_untrained)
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
    versus_baseline: Spread | None = None
    marks: list[Mark] = field(default_factory=list)

    @property
    def competes(self) -> bool:
        """Whether it may be ranked among other rows, or subtracted from one."""
        return not any(mark.kind.disqualifies for mark in self.marks)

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

    rows = []
    notes = []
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
    """The row of a search, whose winner stands whatever became of its other seeds."""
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
        grows = any(key in search.began_with for search in row.searches)
        if not grows and not _EDGE < whole.position(value) < 1 - _EDGE:
            side = "lower" if whole.position(value) < 0.5 else "upper"
            warnings.append(
                f"the best {key}, {value:g}, lies at the {side} edge of its range, {whole}. "
                "Widen the range."
            )
        elif end := _extreme(value, [t.values.get(key) for s in row.searches for t in s.trials]):
            warnings.append(f"the best {key}, {value:g}, is the {end} that was tried. Add trials.")
    return warnings


def _about_grid(row: Row, tuned: Sequence[str]) -> list[str]:
    warnings = []
    if len({rival.seeds for rival in row.rivals}) > 1:
        warnings.append("its settings were not run on the same seeds.")
    for key, side in extremes(row, tuned).items():
        warnings.append(
            f"the best {key}, {row.group.shown(key)}, is the {side} that was tried. Widen the grid."
        )
    return warnings


def extremes(row: Row, tuned: Sequence[str]) -> dict[str, str]:
    """The tuned keys whose winner is the "lowest" or the "highest" value that was tried."""
    # Another optimizer's rate is no part of this one's grid.
    grid = [r for r in row.rivals if not any(varies(name, [r, row.group]) for name in CHOICES)]
    sides = {
        k: _extreme(row.group.settings.get(k), [r.settings.get(k) for r in grid]) for k in tuned
    }
    return {key: side for key, side in sides.items() if side and row.group.finished}


def _extreme(best: Any, tried: list[Any]) -> str | None:
    if len(set(tried)) < 2 or not all(type(value) in (int, float) for value in tried):
        return None
    return {min(tried): "lowest", max(tried): "highest"}.get(best)
