"""The rows and columns of a comparison, and each row's difference from the baseline."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fa_runner.errors import SetupError, listing, suggestion
from fa_runner.report.marks import known_chances, marks_of
from fa_runner.report.names import (
    DATA,
    MODEL,
    OF_THE_SPLIT,
    RULE,
    START,
    Names,
    adds_to,
    join_subsets,
    place_of,
)
from fa_runner.report.rows import (
    CHOICES,
    Group,
    Row,
    as_shown,
    choose_rows,
    follows,
    group_runs,
    grouped,
    varies,
    warnings_about,
)
from fa_runner.report.selection import Selection
from fa_runner.report.text import title
from fa_runner.store.format import LOSS
from fa_runner.store.runs import Found, Run

# Other defaults follow these, such as `output_lr`, and must not name a row in their place.
_LEADING = ("model.lora", "dataset.prompt")


@dataclass
class Comparison:
    rows: list[Row]
    columns: list[str]  # the keys that tell the rows apart, then the tuned ones
    tuned: list[str]
    names: Names
    baseline: str  # the mode that the others are compared with
    unfinished: list[Run] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def groups(self) -> list[Group]:
        return [row.group for row in self.rows]

    @cached_property
    def naming(self) -> list[str]:
        """The columns that it takes, after the rule, to tell the rows apart."""
        keys = [RULE]
        for key in self.columns:
            if key not in self.tuned and not follows(keys, key, self.groups):
                keys.append(key)
        return keys[1:]

    @cached_property
    def task_keys(self) -> Sequence[str]:
        """Rows that differ in one of these are not about the same data and model."""
        keys = [DATA]
        for key in OF_THE_SPLIT:
            if adds_to(keys, key, self.groups):
                keys.append(key)
        return [*keys, MODEL]

    @cached_property
    def other_keys(self) -> Sequence[str]:
        return self.keys_besides([])

    def keys_besides(self, known: Sequence[str]) -> list[str]:
        """What it takes to tell the rows apart, besides the rule, the task and the known keys."""
        keys = [RULE, *self.task_keys, *known]
        found: list[str] = []
        # Runs with no validation set have a row for each value of a key that others tune.
        for key in self.columns:
            if adds_to([*keys, *found], key, self.groups):
                found.append(key)
        return found

    def label(self, group: Group) -> str:
        """For a note, in which a rule has the name that fa-run takes."""
        keys = dict.fromkeys(DATA if key == "data" else key for key in self.naming)
        rule = self.names.new_name(group, RULE) or group.mode
        rest = self.names.of(group, list(keys))
        return f"{rule}, {rest}" if rest else rule

    @property
    def difference_name(self) -> str:
        """As a column of the CSV, and for `--value`."""
        return f"vs_{self.baseline.lower()}"


def compare(
    found: Found,
    tune: Sequence[str],
    baseline: str | None = None,
    selection: Selection | None = None,
) -> Comparison:
    """Each row is chosen, and compared with the baseline, before `selection` leaves any out."""
    selection = selection or Selection()
    runs, left_out = _in_one_unit(without_mended(list(map(as_shown, found.runs))))
    groups = group_runs(runs)
    join_subsets(groups)
    tunable = {key for group in groups for key in group.settings if _is_tuned(key, tune)}
    rows, untunable = choose_rows(groups, tunable, found.searches)
    chances = known_chances(runs)
    for row in rows:
        row.marks = marks_of(row.group.finished, chances)
    names = Names([row.group for row in rows], selection.renamed, selection.rank)
    baseline = _known_baseline(baseline, groups)

    whole = _arranged(rows, names, baseline)
    about_differences = _add_differences(whole)
    comparison = _arranged(selection.chosen(rows, whole.tuned), names, baseline)
    comparison.unfinished = _unfinished(comparison.rows)
    shown = [rival for row in comparison.rows for rival in row.rivals]
    notes = [*found.warnings, *left_out, *untunable, *about_code(shown, found.asked_for)]
    notes += [note for group, note in about_differences if group in shown]
    for row in comparison.rows:
        label = comparison.label(row.group)
        notes += [f"{label}: {note}" for note in _notes_on(row, comparison.tuned)]
    comparison.warnings = list(dict.fromkeys(notes))
    return comparison


def _known_baseline(asked: str | None, groups: list[Group]) -> str:
    modes = {group.mode.lower(): group.mode for group in groups}
    if asked and asked.lower() not in modes:
        hint = suggestion(asked, modes.values())
        raise SetupError(f"No run has the --baseline '{asked}'. {hint}")
    return modes[asked.lower()] if asked else "BP"


def _arranged(rows: list[Row], names: Names, baseline: str) -> Comparison:
    """With the columns that these rows need, and in their order."""
    groups = [rival for row in rows for rival in row.rivals]
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    choices = [key for key in CHOICES if varies(key, groups)]
    varied = [key for key in keys if key not in CHOICES and not _follows_names(key, groups)]
    # The names of data in memory tell its rows apart better than an option such as the target.
    named = {names.value(group, DATA) for group in groups if group.has_data_in_memory}
    first = (*_LEADING, "data") if len(named) > 1 else _LEADING
    varied.sort(key=lambda key: key not in first)
    columns = list(dict.fromkeys([*choices, RULE, *varied, "lr"]))
    tuned = [key for key in columns if any(varies(key, row.rivals) for row in rows)]
    columns.sort(key=lambda key: (key in tuned, key == "lr"))
    comparison = Comparison(list(rows), columns, tuned, names, baseline)
    # What only comes along with a rule, as an optimizer may, does not move it from its place.
    leading = [key for key in columns if key in (RULE, *comparison.naming)]
    comparison.rows.sort(key=lambda row: names.order(row.group, [*leading, *columns]))
    return comparison


def _notes_on(row: Row, tuned: list[str]) -> list[str]:
    group = row.group
    notes = [*(mark.note for mark in row.marks), *warnings_about(row, tuned), *_own_warnings(group)]
    if outdated := group.runs[0].outdated:
        parts = " and ".join(outdated)
        notes.append(f"fa-runner has corrected its {parts} since it ran. Repeat its command.")
    if len({run.result.get("ranks", 1) for run in group.finished}) > 1:
        notes.append("its seeds ran on different numbers of ranks.")
    if len({run.result.get("versions", {}).get("torch") for run in group.finished}) > 1:
        notes.append("its seeds ran on different versions of PyTorch.")
    return notes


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


def _add_differences(comparison: Comparison) -> list[tuple[Group, str]]:
    """Gives the warnings, each with the group that it is about."""
    of_lora = [key for key in comparison.naming if key.startswith("model.lora")]
    keys = [key for key in comparison.naming if not key.startswith(("mode.", "model.lora"))]

    def setting(group: Group) -> tuple[Any, ...]:
        units = group.metric == LOSS and (group.finished or group.runs)[0].loss_units
        place = place_of(group, [DATA, *OF_THE_SPLIT, MODEL, *keys])
        # A rule that takes no adapter is compared with the baseline that has none.
        return group.metric, units, place, *map(group.settings.get, of_lora)

    baselines: dict[tuple[Any, ...], Row] = {}
    for row in comparison.rows:
        if row.group.mode == comparison.baseline:
            baselines.setdefault(setting(row.group), row)
    chosen = ("lr", *comparison.tuned)
    of_rules = ("mode.", "micro_batches")
    fixed = [k for k in comparison.columns if k not in chosen and not k.startswith(of_rules)]
    warnings = []
    for row in comparison.rows:
        if row.group.mode != comparison.baseline and setting(row.group) in baselines:
            against = baselines[setting(row.group)]
            baseline = against.group
            if not against.competes:
                label = comparison.label(baseline)
                warning = f"{label} did not train well, so no row is compared with it."
                warnings.append((row.group, warning))
            elif row.competes:
                mine = row.group.score("test")
                theirs = baseline.score("test")
                row.versus_baseline = mine and theirs and mine.minus(theirs)
            others = [title(key) for key in fixed if varies(key, [row.group, baseline])]
            if "output_lr" in others and row.group.output_rate == baseline.output_rate:
                others.remove("output_lr")  # as under shallow, whose lr is that rate
            if others:
                others = ["init_from" if key == START else key for key in others]
                differing = f"{row.group.mode} also differs from {baseline.mode}"
                warnings.append((row.group, f"{differing} in {', '.join(others)}."))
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


def about_code(groups: list[Group], asked_for: Sequence[Path]) -> Iterator[str]:
    """After an edit is undone, the present version is not the last that ran."""
    names = {folder.name for folder in asked_for}
    owners = {key.partition(".")[0] for g in groups for key in g.settings if key.endswith("_code_")}
    by_age = sorted(groups, key=lambda g: max(map(_ended, g.runs)))
    for owner in sorted(owners):
        identity = (f"{owner}.name", f"{owner}._target_")
        for alike in grouped(by_age, lambda g: tuple(map(g.settings.get, identity))):  # noqa: B023
            versions = [group.shown(f"{owner}._code_") or "none recorded" for group in alike]
            if len(set(versions)) > 1:
                subject = f"{owner}={alike[0].shown(identity[0])}"
                asked = [any(run.folder.name in names for run in group.runs) for group in alike]
                which = f"The last to run was {versions[-1]}"
                if any(asked):
                    which = f"The present one is {versions[asked.index(True)]}"
                yield (
                    f"The code of {subject.rstrip('=')} changed between runs, "
                    f"so each version has its own rows. {which}."
                )
