"""The rows and columns of a comparison, and each row's difference from the baseline."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fa_runner.errors import SetupError, listing, suggestion
from fa_runner.report.marks import known_chances, marks_of
from fa_runner.report.rows import (
    CHOICES,
    Group,
    Row,
    choose_rows,
    follows,
    group_runs,
    grouped,
    varies,
    warnings_about,
)
from fa_runner.report.text import order, title
from fa_runner.store.format import LOSS
from fa_runner.store.runs import Found, Run


@dataclass
class Comparison:
    rows: list[Row]
    columns: list[str]  # the keys that tell the rows apart, then the tuned ones
    tuned: list[str]
    baseline: str = "BP"  # the mode that the others are compared with
    naming: list[str] = field(default_factory=list)
    unfinished: list[Run] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def label(self, group: Group, leaving_out: Sequence[str] = ()) -> str:
        keys = [key for key in self.naming if key not in leaving_out]
        parts = [f"{title(k)}={group.shown(k)}" for k in keys if k in group.settings]
        return " ".join([group.mode, *parts])

    @property
    def difference_name(self) -> str:
        """As a column of the CSV, and for `--value`."""
        return f"vs_{self.baseline.lower()}"

    def telling_apart(self, known: Sequence[str]) -> list[str]:
        """The columns that it takes, after the known ones, to tell the rows apart."""
        groups, keys = [row.group for row in self.rows], list(known)
        for key in self.columns:
            if key not in self.tuned and not follows(keys, key, groups):
                keys.append(key)
        return keys[len(known) :]


def compare(found: Found, tune: Sequence[str], baseline: str | None = None) -> Comparison:
    runs, left_out = _in_one_unit(without_mended(found.runs))
    groups = group_runs(runs)
    keys = list(dict.fromkeys(key for group in groups for key in group.settings))
    tunable = {key for key in keys if _is_tuned(key, tune)}
    rows, untunable = choose_rows(groups, tunable, found.searches)
    chances = known_chances(runs)
    for row in rows:
        row.marks = marks_of(row.group.finished, chances)

    names = [key for key in CHOICES if varies(key, groups)]
    varied = [key for key in keys if key not in CHOICES and not _follows_names(key, groups)]
    columns = list(dict.fromkeys([*names, "mode.name", *varied, "lr"]))
    tuned = [key for key in columns if any(varies(key, row.rivals) for row in rows)]
    columns.sort(key=lambda key: (key in tuned, key == "lr"))
    modes = {group.mode.lower(): group.mode for group in groups}
    if baseline and baseline.lower() not in modes:
        raise SetupError(
            f"No run has the --baseline '{baseline}'. {suggestion(baseline, modes.values())}"
        )
    comparison = Comparison(rows, columns, tuned, modes[baseline.lower()] if baseline else "BP")
    comparison.naming = comparison.telling_apart(["mode.name"])
    # What only comes along with a rule, as an optimizer may, does not move it from its place.
    leading = [key for key in columns if key in ("mode.name", *comparison.naming)]
    rows.sort(key=lambda row: [order(k, row.group.settings.get(k)) for k in (*leading, *columns)])
    comparison.unfinished = _unfinished(rows)
    notes = [*found.warnings, *left_out, *untunable, *about_code(groups)]
    notes += _add_differences(comparison)
    for row in rows:
        label = comparison.label(row.group)
        notes += [f"{label}: {mark.note}" for mark in row.marks]
        notes += [f"{label}: {warning}" for warning in warnings_about(row, tuned)]
        notes += [f"{label}: {warning}" for warning in _own_warnings(row.group)]
        if outdated := row.group.runs[0].outdated:
            notes.append(
                f"{label}: fa-runner has corrected its {' and '.join(outdated)} since it ran. "
                "Repeat its command."
            )
        if len({run.result.get("ranks", 1) for run in row.group.finished}) > 1:
            notes.append(f"{label}: its seeds ran on different numbers of ranks.")
        if len({run.result.get("versions", {}).get("torch") for run in row.group.finished}) > 1:
            notes.append(f"{label}: its seeds ran on different versions of PyTorch.")
    comparison.warnings = list(dict.fromkeys(notes))
    return comparison


def _in_one_unit(runs: list[Run]) -> tuple[list[Run], list[str]]:
    """Perplexities per token and per character never share a table. The latest run decides."""
    texts = [run for run in runs if run.text_unit]
    unit = max(texts, key=_ended).text_unit if texts else None
    if not (others := [run for run in texts if run.text_unit != unit]):
        return runs, []
    note = (
        f"Runs with a perplexity per {others[0].text_unit} are left out, since those here are per "
        f"{unit}. Give their folders to fa-report alone: {listing(str(r.folder) for r in others)}."
    )
    return [run for run in runs if run.text_unit in (None, unit)], [note]


def _own_warnings(group: Group) -> list[str]:
    """The runs' own warnings. Of those that differ only in their figures, the first is kept."""
    parts = [part for run in group.finished for part in (run.result, run.result.get("origin", {}))]
    found = [warning for part in parts for warning in part.get("warnings", ())]
    return [alike[0] for alike in grouped(found, lambda text: re.sub(r"-?\d[\d.,e+-]*", "", text))]


def _is_tuned(key: str, tune: Sequence[str]) -> bool:
    owner = key.partition(".")[0]
    return key in tune or owner in tune or (key.endswith("._target_") and f"{owner}.name" in tune)


def _unfinished(rows: list[Row]) -> list[Run]:
    """The runs to list as unfinished. A search's diverged trials are expected, and left out."""
    return [
        run
        for row in rows
        for group in row.rivals
        for run in group.runs
        if run.status != "finished"
        and not (row.searches and run.status == "diverged" and group is not row.group)
    ]


def _follows_names(key: str, groups: Sequence[Group]) -> bool:
    """Whether the key only changes with its own choice, as `model.spec` does with the model."""
    owner, dot, option = ("dataset.data" if key == "data" else key).partition(".")
    if option == "_split_":
        return follows(
            ["data", "val_fraction", "dataset.test_fraction", "dataset.group"], key, groups
        )
    if option == "_weights_":
        return follows(
            ["model.name", "model.arch", "model.pretrained", "model.weights"], key, groups
        )
    if option in ("_code_", "_revision_"):
        return follows([f"{owner}.name", f"{owner}._target_"], key, groups)
    everywhere = all(key in group.settings or key in group.runs[0].no_effect for group in groups)
    is_shared = option != "_target_" and ("." in option or everywhere)
    if not dot or (owner == "mode" and is_shared):
        return not varies(key, groups)
    return follows([f"{owner}.name"], key, groups)


def _add_differences(comparison: Comparison) -> list[str]:
    keys = [key for key in comparison.naming if not key.startswith("mode.")]

    def setting(group: Group) -> tuple[Any, ...]:
        units = group.metric == LOSS and (group.finished or group.runs)[0].loss_units
        return group.metric, units, *map(group.settings.get, ("data", "model.name", *keys))

    baselines: dict[tuple[Any, ...], Row] = {}
    for row in comparison.rows:
        if row.group.mode == comparison.baseline:
            baselines.setdefault(setting(row.group), row)
    chosen = ("lr", *comparison.tuned)
    fixed = [k for k in comparison.columns if k not in chosen and not k.startswith("mode.")]
    warnings = []
    for row in comparison.rows:
        if row.group.mode != comparison.baseline and setting(row.group) in baselines:
            against = baselines[setting(row.group)]
            baseline = against.group
            if not against.competes:
                label = comparison.label(baseline)
                warnings.append(f"{label} did not train well, so no row is compared with it.")
            elif row.competes:
                mine, theirs = row.group.score("test"), baseline.score("test")
                row.versus_baseline = mine and theirs and mine.minus(theirs)
            others = [title(key) for key in fixed if varies(key, [row.group, baseline])]
            if "output_lr" in others and row.group.output_rate == baseline.output_rate:
                others.remove("output_lr")  # as under shallow, whose lr is that rate
            if others:
                differing = f"{row.group.mode} also differs from {baseline.mode}"
                warnings.append(f"{differing} in {', '.join(others)}.")
    return warnings


def without_mended(runs: Sequence[Run]) -> list[Run]:
    """A crash is no result once edited code has done the same job."""

    def job(run: Run) -> object:
        of_code = ("._code_", "._revision_")
        return run.seeds, frozenset(i for i in run.settings.items() if not i[0].endswith(of_code))

    done = {job(run): run for run in sorted(runs, key=_ended) if run.status == "finished"}
    return [
        run
        for run in runs
        if run.status != "failed" or _ended(done.get(job(run), run)) <= _ended(run)
    ]


def _ended(run: Run) -> str:
    return run.result.get("ended") or "~"  # after any date


def about_code(groups: list[Group]) -> Iterator[str]:
    owners = {key.partition(".")[0] for g in groups for key in g.settings if key.endswith("_code_")}
    by_age = sorted(groups, key=lambda g: max(map(_ended, g.runs)))
    for owner in sorted(owners):
        identity = (f"{owner}.name", f"{owner}._target_")
        for alike in grouped(by_age, lambda g: tuple(map(g.settings.get, identity))):  # noqa: B023
            versions = [group.shown(f"{owner}._code_") or "none recorded" for group in alike]
            if len(set(versions)) > 1:
                subject = f"{owner}={alike[0].shown(identity[0])}"
                yield (
                    f"The code of {subject.rstrip('=')} changed between runs, "
                    f"so each version has its own rows. The last to run was {versions[-1]}."
                )
