"""The rows and columns of a comparison: tuning on validation, and the difference from BP."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fa_runner.report.groups import Difference, Group, group_runs, grouped
from fa_runner.report.runs import Run

MODES = (
    *("BP", "FA", "DFA", "sDFA", "DRTP", "noisyDFA", "uSF"),
    *("frSF", "brSF", "KP", "WM", "DKP", "F3", "shallow"),
)
_NAMES = tuple(
    f"{g}.name" for g in ("dataset", "model", "preconditioner", "optimizer", "scheduler")
)


@dataclass
class Row:
    group: Group
    rivals: list[Group]  # every setting that it was chosen from, itself included
    versus_backprop: Difference | None = None


@dataclass
class Comparison:
    rows: list[Row]
    columns: list[str]  # the keys that tell the rows apart, then the tuned ones
    tuned: list[str]
    naming: list[str]
    unfinished: list[Run]
    warnings: list[str]

    def label(self, group: Group, leaving_out: Sequence[str] = ()) -> str:
        keys = [key for key in self.naming if key not in leaving_out]
        parts = [f"{title(k)}={shown(group, k)}" for k in keys if k in group.settings]
        return " ".join([group.mode, *parts])


def title(key: str) -> str:
    return key.removesuffix(".name")


def shown(group: Group, key: str) -> str:
    if key == "data":
        return f"{group.runs[0].result['data']['source']} ({group.settings[key][:6]})"
    value = group.settings.get(key, "")
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return f"{value:.8g}" if isinstance(value, float) else str(value)


def compare(runs: Sequence[Run], tune: Sequence[str], warnings: Sequence[str] = ()) -> Comparison:
    groups = group_runs(runs)
    keys = list(dict.fromkeys(key for group in groups for key in group.settings))
    tunable = {key for key in keys if key in tune or key.partition(".")[0] in tune}
    notes = list(warnings)
    rows: list[Row] = []
    for family in grouped(groups, lambda group: _without(group.settings, tunable)):
        scored = [group for group in family if group.finished]
        if len(family) > 1 and scored and not any(group.score("val") for group in scored):
            notes.append("Runs with val_fraction=0 cannot be tuned, so each setting has a row.")
            rows += [Row(group, [group]) for group in family]
        else:
            rows.append(Row(_best(family), family))

    names = [key for key in _NAMES if _varies(key, groups)]
    varied = [key for key in keys if key not in _NAMES and not _follows_names(key, groups)]
    columns = list(dict.fromkeys([*names, "mode.name", *varied, "lr"]))
    tuned = [key for key in columns if any(_varies(key, row.rivals) for row in rows)]
    columns.sort(key=lambda key: (key in tuned, key == "lr"))
    rows.sort(key=lambda row: [_order(key, row.group.settings.get(key)) for key in columns])
    unfinished = [run for group in groups for run in group.runs if run.status != "finished"]
    comparison = Comparison(rows, columns, tuned, _naming(columns, tuned, rows), unfinished, notes)
    _add_differences(comparison)
    notes += [warning for row in rows for warning in _tuning_warnings(comparison, row)]
    comparison.warnings = list(dict.fromkeys(notes))
    return comparison


def _without(settings: dict[str, Any], keys: set[str]) -> frozenset[tuple[str, Any]]:
    return frozenset(item for item in settings.items() if item[0] not in keys)


def _naming(columns: list[str], tuned: list[str], rows: list[Row]) -> list[str]:
    """The columns that it takes, after the rule, to tell the rows apart."""
    groups, naming = [row.group for row in rows], ["mode.name"]
    for key in columns:
        if key not in tuned and not _follows(naming, key, groups):
            naming.append(key)
    return naming[1:]


def _seeds(group: Group) -> frozenset[int]:
    return frozenset(run.seed for run in group.runs)


def _best(family: list[Group]) -> Group:
    """Judged on the seeds that all share, so that no setting wins by a lucky one."""
    shared = frozenset.intersection(*map(_seeds, family))

    def merit(group: Group) -> tuple[bool, bool, float, int]:
        score = Group([run for run in group.runs if run.seed in shared] or group.runs).score("val")
        value = 0.0 if score is None else -score.mean if group.is_regression else score.mean
        # A setting that diverged on one seed is not rescued by its mean over the others.
        return score is not None, len(group.finished) == len(group.runs), value, len(group.runs)

    return max(family, key=merit)


def _varies(key: str, groups: Sequence[Group]) -> bool:
    return len({group.settings.get(key) for group in groups}) > 1


def _follows(owners: Sequence[str], key: str, groups: Sequence[Group]) -> bool:
    alike = grouped(groups, lambda group: tuple(group.settings.get(owner) for owner in owners))
    return not any(_varies(key, members) for members in alike)


def _follows_names(key: str, groups: Sequence[Group]) -> bool:
    """Whether the key only changes with its own choice, as `model.spec` does with the model."""
    owner, dot, option = ("dataset.data" if key == "data" else key).partition(".")
    is_shared = "." in option or all(key in group.settings for group in groups)
    if not dot or (owner == "mode" and is_shared):
        return not _varies(key, groups)
    return _follows([f"{owner}.name"], key, groups)


def _order(key: str, value: Any) -> tuple[int, float, str]:
    if key == "mode.name" and value in MODES:
        return 0, MODES.index(value), ""
    return (1, value, "") if isinstance(value, int | float) else (2, 0, str(value))


def _add_differences(comparison: Comparison) -> None:
    groups = [row.group for row in comparison.rows]
    keys = [key for key in comparison.naming if not key.startswith("mode.")]

    def setting(group: Group) -> tuple[Any, ...]:
        return tuple(group.settings.get(key) for key in ("data", "model.name", *keys))

    baselines: dict[tuple[Any, ...], Group] = {}
    for group in groups:
        if group.mode == "BP":
            baselines.setdefault(setting(group), group)
    for row in comparison.rows:
        if row.group.mode != "BP" and setting(row.group) in baselines:
            baseline = baselines[setting(row.group)]
            row.versus_backprop = row.group.difference_from(baseline)
            others = [k for k in comparison.columns if k not in ("lr", *comparison.tuned)]
            others = [
                k for k in others if not k.startswith("mode.") and _varies(k, [row.group, baseline])
            ]
            if others:
                comparison.warnings.append(
                    f"{row.group.mode} also differs from BP in {', '.join(map(title, others))}."
                )


def _tuning_warnings(comparison: Comparison, row: Row) -> list[str]:
    warnings = []
    if len(set(map(_seeds, row.rivals))) > 1:
        warnings.append(
            f"{comparison.label(row.group)}: its settings were not run on the same seeds."
        )
    # Another optimizer's rate is no part of this one's grid.
    grid = [r for r in row.rivals if not any(_varies(name, [r, row.group]) for name in _NAMES)]
    for key in comparison.tuned:
        values: set[Any] = {rival.settings.get(key) for rival in grid}
        best = row.group.settings.get(key)
        numeric = all(type(value) in (int, float) for value in values)
        if (
            len(values) > 1
            and numeric
            and row.group.finished
            and best in (min(values), max(values))
        ):
            side = "lowest" if best == min(values) else "highest"
            warnings.append(
                f"{comparison.label(row.group)}: the best {key}, {shown(row.group, key)}, is the "
                f"{side} that was tried. Widen the grid."
            )
    return warnings
