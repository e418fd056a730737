"""From a table's files to the values of its rows. The training file says what each column holds."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from fa_runner.data.holdout import AUTOMATIC, WORDS
from fa_runner.data.in_memory import is_in_memory
from fa_runner.data.tables import columns as table_columns
from fa_runner.data.tables.columns import Column, spelled_like
from fa_runner.data.tables.formats import Reading
from fa_runner.data.tables.gaps import Gaps, listed
from fa_runner.data.tables.numbers import Notation, Numbers, read_numbers
from fa_runner.data.tables.options import Options, Roles
from fa_runner.data.tables.read import Table, column_named, columns_like, read_table
from fa_runner.data.tables.targets import labelled, lists_labels, table_targets
from fa_runner.data.targets import Targets
from fa_runner.errors import SetupError, listing, suggestion


@dataclass(frozen=True)
class Rows:
    """Those with a target, by their file's split and their line.

    Gaps are NaN among numbers, and "" in text.
    """

    features: pd.DataFrame
    groups: pd.Series | None
    texts: pd.Series | None  # as the tokenizer is to get them
    originals: pd.Series  # a digest of each row's inputs as they are written
    targets: Targets  # by split
    target_names: list[str]
    left_out: dict[str, str]  # the other columns, and why they are no inputs
    times: set[str]
    notation: dict[str, Any]  # for the encoding
    notes: list[str]


def read_rows(
    options: Options, reading: Reading, grouping: str | int, fitted: list[Column] | None
) -> Rows:
    """`grouping` is dataset.group. `fitted` are an earlier run's columns, and then the inputs."""
    mark = options.decimal_mark()
    train = read_table(options.path, reading, listed(options.target))
    roles = Roles.of(options, list(train.rows))
    gaps = Gaps.of(options.missing, list(train.rows))
    files = {"train": _File(train, roles, gaps)}
    for split, path in _held_out_paths(options).items():
        with _naming(split):
            files[split] = _File(_table_like(train, path, reading, roles), roles, gaps)
    group = roles.group(grouping, {split: it.rows for split, it in files.items()}, gaps)

    first = files["train"]
    names, as_text = _candidates(list(train.rows), roles, group, fitted)
    as_text += roles.targets if lists_labels(roles.targets, options.task) else []
    first.read(names, as_text, Notation(mark, options.day_first, gaps, train.decimal), options.task)
    left_out = _left_out(first, names, group, is_fixed=bool(fitted or roles.texts))
    inputs = [name for name in names if name not in left_out]
    if not inputs:
        raise SetupError(f"{options.path} has no column to learn from. Name some in dataset.keep.")
    for split in list(files)[1:]:
        with _naming(split):
            files[split].read_like(first, inputs, group, options.task)
    gaps = _checked(gaps, list(files.values()), inputs + roles.targets)

    known_as = [column["name"] for column in fitted] if fitted and not roles.texts else inputs
    features = pd.concat({split: it.values[inputs] for split, it in files.items()})
    targets = {split: it.targets for split, it in files.items()}
    shown = first.numbers.notation
    notes = [_about(split, note) for split, it in files.items() for note in it.notes()]
    return Rows(
        features.set_axis(known_as, axis=1),
        groups=pd.concat({s: it.groups(group, first) for s, it in files.items()})
        if group
        else None,
        texts=pd.concat({s: it.texts() for s, it in files.items()}) if roles.texts else None,
        originals=pd.concat({split: it.digests(inputs) for split, it in files.items()}),
        targets=table_targets(targets, roles.targets, options.task, gaps),
        target_names=roles.targets,
        left_out=left_out,
        times=first.numbers.times,
        notation={
            "decimal": shown.decimal or shown.usual_decimal or ".",
            "day_first": shown.day_first,
            **gaps.for_encoding(dict(zip(inputs, known_as, strict=True))),
        },
        notes=notes + (roles.on_dropped_groups(first.rows) if grouping == AUTOMATIC else []),
    )


class _File:
    """One split's rows. Reading them gives the numbers, values and targets."""

    numbers: Numbers
    values: pd.DataFrame
    targets: pd.DataFrame

    def __init__(self, table: Table, roles: Roles, gaps: Gaps) -> None:
        self.table = table
        self.roles = roles
        self.gaps = gaps
        totals = table_columns.labelled_totals(table.rows, roles.inputs)
        self.rows = table.rows.drop(totals)
        self._left_out = {"with no text": totals[:0], "of totals": totals}
        for name in roles.texts:
            empty = self.rows.index[gaps.emptied(self.rows[name]) == ""]
            self.rows = self.rows.drop(empty)
            self._left_out["with no text"] = empty

    def read(self, names: list[str], as_text: list[str], notation: Notation, task: str) -> None:
        """Each of these columns, and each target, holds numbers if it looks so."""
        targets = self.roles.targets
        words_count = [name for name in targets if self.gaps.own.get(name) == []]
        lenient = {"classification": targets, "auto": words_count}.get(task, [])
        cells = self.rows[names + targets].drop(columns=as_text)
        self.numbers = read_numbers(cells, notation, lenient)
        self._take(names, task)

    def read_like(self, train: "_File", names: list[str], group: str | None, task: str) -> None:
        """Each column holds what it does in the training file."""
        _require_columns(self.rows, [*names, *filter(None, [group])])
        theirs = train.numbers
        numeric = [name for name in names + self.roles.targets if name in theirs.columns]
        notation = theirs.notation
        if self.table.decimal and not train.table.decimal:  # a file of another kind
            notation = replace(notation, usual_decimal=self.table.decimal)
        self.numbers = read_numbers(self.rows[numeric], notation, expected=True)
        for name in numeric:
            self._require_kind(name, theirs)
        self._take(names, task)
        for name in set(names) - {*numeric, *self.roles.texts}:
            self.values[name] = spelled_like(self.values[name], train.values[name].unique())

    def groups(self, name: str, train: "_File") -> pd.Series:
        cells = self.gaps.emptied(self.rows.loc[self.values.index, name])
        return cells if self is train else spelled_like(cells, train.groups(name, train).unique())

    def digests(self, names: list[str]) -> pd.Series:
        cells = self.rows.loc[self.values.index, names]
        return pd.util.hash_pandas_object(cells, index=False)

    def texts(self) -> pd.Series:
        cells = self.rows if self.table.as_written is None else self.table.as_written
        return cells.loc[self.values.index, self.roles.texts[0]]

    def notes(self) -> list[str]:
        return self.table.notes + [
            f"Left out: rows {what} (lines {listing(map(str, lines))})"
            for what, lines in self._left_out.items()
            if len(lines)
        ]

    def _take(self, names: list[str], task: str) -> None:
        targets = self.roles.targets
        numbers = self.numbers.columns
        if len(targets) == 1 and targets[0] not in numbers and task != "regression":
            self.gaps.refuse_classes(self.rows[targets[0]])
        values = pd.DataFrame(
            {
                name: numbers[name] if name in numbers else self.gaps.emptied(self.rows[name])
                for name in names + targets
            }
        )
        if len(values) > 3 and table_columns.ends_in_totals(numbers):
            self._left_out["of totals"] = self._left_out["of totals"].union(values.index[-1:])
            values = values.iloc[:-1]
        self.targets = labelled(values[targets], task)
        self._left_out["with no target"] = values.index.difference(self.targets.index)
        self.values = values.loc[self.targets.index, names]

    def _require_kind(self, name: str, theirs: Numbers) -> None:
        own = self.numbers
        cells = self.rows[name]
        given = cells[~self.gaps.among_numbers(cells)]
        kind = "dates" if name in theirs.times else "numbers"
        if name not in own.columns or (len(given) and (name in own.times) != (kind == "dates")):
            words = given[pd.to_numeric(given, errors="coerce").isna()]
            odd = words if len(words) and kind == "numbers" else given
            raise self.gaps.unreadable(odd, f"{kind} in the training file")
        unit = own.units.get(name)
        their_unit = theirs.units.get(name)
        if unit and their_unit and unit != their_unit:
            raise SetupError(
                f"The column '{name}' is in {unit} here, and in {their_unit} in the training file."
            )


def _held_out_paths(options: Options) -> dict[str, str]:
    given = {"val": options.val_path, "test": options.test_path}
    for split, path in given.items():
        if path is not None and not (is_in_memory(path) or Path(path).is_file()):
            raise SetupError(f"dataset.{split}_path={path} is not a file.")
    return {split: path for split, path in given.items() if path is not None}


@contextlib.contextmanager
def _naming(split: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"dataset.{split}_path: {error}") from None


def _about(split: str, note: str) -> str:
    return note if split == "train" else f"The {WORDS[split]} file: {note}"


def _table_like(train: Table, path: str, reading: Reading, roles: Roles) -> Table:
    """Under the training file's names for its columns."""
    table = read_table(path, reading, roles.targets)
    own = list(table.rows)
    theirs = list(train.rows)
    if not train.has_header and len(own) != len(theirs):
        raise SetupError(
            f"{path} has {len(own)} columns and the training file {len(theirs)}. Without a header "
            "they must be the same, and the target must be among them."
        )
    matches = {name: columns_like(own, name) for name in theirs}
    renamed = {it[0]: name for name, it in matches.items() if len(it) == 1 and it[0] not in theirs}
    rows = table.rows.rename(columns=renamed)
    if lacking := [name for name in roles.targets if name not in rows]:
        raise SetupError(
            f"{path} has no column '{lacking[0]}', so it has no labels to score on. Give a file "
            "that has them, or leave this one out and predict on it with the loaded model."
        )
    _require_columns(rows, roles.texts)
    as_written = None if table.as_written is None else table.as_written.rename(columns=renamed)
    return table._replace(rows=rows, as_written=as_written)


def _require_columns(rows: pd.DataFrame, names: list[str]) -> None:
    if lacking := [name for name in names if name not in rows]:
        raise SetupError(
            f"The file lacks the training file's column {listing(map(repr, lacking))}. Add it, or "
            f"name it in dataset.drop. {suggestion(lacking[0], rows)}"
        )


def _candidates(
    known: list[str], roles: Roles, group: str | None, fitted: list[Column] | None
) -> tuple[list[str], list[str]]:
    """The columns that may become inputs, and those of them that are not to be read as numbers."""
    others = [*roles.targets, *roles.dropped, *([] if group in roles.inputs else [group])]
    names = [name for name in known if name not in others]
    if roles.texts:
        return list(roles.texts), list(roles.texts)
    if fitted is None:
        return names, list(roles.categories)
    needed = "init_from's model needs a column"
    columns = {column_named(names, column["name"], needed): column for column in fitted}
    return list(columns), [name for name, column in columns.items() if "categories" in column]


def _left_out(train: _File, names: list[str], group: str | None, is_fixed: bool) -> dict[str, str]:
    """The columns that are no inputs, and why. If the inputs are fixed, they are these `names`."""
    roles = train.roles
    known = train.rows.columns
    if is_fixed:
        reason = "not the text" if roles.texts else "new to the model"
        reasons = dict.fromkeys(known.difference(names + roles.targets), reason)
    else:
        reasons = {}
        for name in (name for name in names if name not in roles.inputs):
            is_first = name == known[0] and len(names) > 1
            is_time = name in train.numbers.times
            if why := table_columns.reason_to_leave_out(train.values[name], is_first, is_time):
                reasons[name] = why
    reasons |= dict.fromkeys(roles.dropped, "by dataset.drop")
    if group and group not in roles.inputs:
        reasons[group] = "the group"
    return reasons


def _checked(gaps: Gaps, files: list[_File], names: list[str]) -> Gaps:
    """Refuses a code for gaps that is missing, or that would erase real values."""
    train = files[0].numbers
    names = [name for name in names if name in train.columns and name not in train.times]
    amounts = {name: pd.concat([file.numbers.columns[name] for file in files]) for name in names}
    gaps.refuse_outliers(amounts, pd.concat([file.rows[names] for file in files]))
    met = {name: set().union(*(file.numbers.codes[name] for file in files)) for name in names}
    return gaps.checked_against(amounts, met)
