"""A user's table: from its file to split and encoded samples."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fa_runner.data import holdout as holdouts
from fa_runner.data.holdout import AUTOMATIC, FEW_NUMBERS, INDEPENDENT, Holdout
from fa_runner.data.source import IGNORED, InMemory, Source, gather, require_room
from fa_runner.data.tables import columns as table_columns
from fa_runner.data.tables.numbers import Notation, Numbers, gaps, read_numbers, refuse_codes
from fa_runner.data.tables.read import column_named, read_table
from fa_runner.data.tokens import Reader, Tokenizer
from fa_runner.errors import SetupError, listing
from fa_runner.streams import stream

Names = str | int | Sequence[str | int]
_MARKS = {"auto": None, ".": ".", "point": ".", ",": ",", "comma": ","}


def csv(
    path: str,
    target: Names,
    *,
    task: str = "auto",
    header: int | bool | str | None = "auto",
    sheet: str | int | None = None,
    encoding: str = "auto",
    decimal: str = "auto",
    thousands: str = "auto",
    day_first: bool | None = None,
    missing: Any = None,
    drop: Names = (),
    keep: Names = (),
    categories: Names = (),
    text_column: str | int | None = None,
    tokenizer: str | None = None,
    context: int = 128,
    standardize: bool | str = True,
    holdout: Holdout = Holdout(),  # noqa: B008
    fitted: Mapping[str, Any] | None = None,
    max_bytes: float = math.inf,
    reader: Reader = Reader(),  # noqa: B008
) -> Source:
    """`fitted` is the encoding of an earlier run, which then serves in place of a new one."""
    mark = _decimal_mark(decimal, thousands)
    as_written = text_column is not None and (fitted or {}).get("as_written", True)
    table = read_table(path, header, encoding, sheet, _listed(target), max_bytes, as_written)
    rows, notes, missing = table.rows, table.notes, None if missing is None else _listed(missing)
    wanted, dropped, kept = _named_columns(list(rows), target, drop, keep)
    coded = _category_columns(list(rows), categories, wanted + dropped)
    kept += coded
    texts = _text_columns(list(rows), text_column, tokenizer, wanted, kept)
    totals = table_columns.labelled_totals(rows, kept + texts)
    rows = rows.drop(totals)
    rows = rows.apply(lambda cells: cells.mask(gaps(cells, missing), ""))
    spared = wanted + [name for name in kept if name not in coded] + texts
    group = _group_column(rows, holdout.group, spared)
    columns = (fitted or {}).get("columns")
    if texts:
        columns = [{"name": texts[0], "categories": []}]
        if len(empty := rows.index[rows[texts[0]] == ""]):
            notes.append(f"Left out: rows with no text (lines {listing(map(str, empty))})")
        rows = rows.drop(empty)
    used = _used_columns(rows, columns, [*wanted, *dropped, *[group] * (group not in kept)])

    notation = Notation(mark, day_first, missing, table.decimal)
    as_text = [name for name, column in used.items() if "categories" in column]
    as_text += [] if columns else coded
    as_text += wanted if task == "multilabel" and len(wanted) == 1 else []
    numeric = rows[[*used, *wanted]].drop(columns=as_text)
    lenient = wanted if task == "classification" else []
    numbers = read_numbers(numeric, notation, lenient)
    values = pd.DataFrame(
        {name: numbers.columns.get(name, rows[name]) for name in [*used, *wanted]}
    )
    if len(rows) > 3 and table_columns.ends_in_totals(numbers.columns):
        totals, values = totals.union(rows.index[-1:]), values.iloc[:-1]
    lines, targets = table_columns.table_targets(values[wanted], task)
    for what, left in (("of totals", totals), ("with no target", values.index.difference(lines))):
        if len(left):
            notes.append(f"Left out: rows {what} (lines {listing(map(str, left))})")

    features, left_out = values.loc[lines, list(used)], {}
    if columns:
        features = features.set_axis([column["name"] for column in columns], axis=1)
        reason = "not the text" if texts else "new to the model"
        left_out = dict.fromkeys(rows.columns.difference([*used, *wanted]), reason)
    else:
        left_out = _unusable(features, kept, numbers, first=rows.columns[0])
        features = features.drop(columns=list(left_out))
    left_out |= dict.fromkeys(dropped, "by dataset.drop")
    left_out |= {group: "the group"} if group and group not in kept else {}
    if features.empty:
        raise SetupError(f"{path} has no column to learn from. Name some in dataset.keep.")
    for name in numbers.columns.keys() - numbers.times - left_out.keys() if missing is None else ():
        refuse_codes(values[name])

    labels = targets.values["train"]
    some = holdout.kept_rows({"train": len(labels)}, labels if targets.classes else None)["train"]
    features, labels = features.iloc[some.numpy()], labels[some]
    groups = rows.loc[features.index, group] if group else None
    by_class, digest = (
        labels if targets.classes else None,
        _digest(features, targets.classes, labels),
    )
    details: dict[str, Any] = {}
    kept_encoding: dict[str, Any]
    if texts and tokenizer:
        require_room(24 * len(features) * context, max_bytes, path)
        cells = features if table.as_written is None else table.as_written.loc[features.index]
        by_line = {f"line {line}": text for line, text in cells[texts[0]].items()}
        own = Tokenizer.of(tokenizer, fitted, reader).suited_to(list(by_line.values()), context)
        inputs, cut = own.samples(by_line, context)
        places, split, about_split = _split(inputs, None, by_class, groups, holdout)
        described = [f"Text: {texts[0]}, in up to {inputs.shape[1]} tokens"]
        if cut and own.length(context) < context:
            described.append(
                f"{cut:,} texts are cut to the {own.most_tokens} that the model reads."
            )
        elif cut:
            described.append(f"{cut:,} texts are cut off at dataset.context={context}.")
        described += table_columns.describe_features(features, [], left_out, ())
        kept_encoding = own.for_encoding() | {"text_column": texts[0], "as_written": as_written}
        details = {"vocabulary": len(own.names), "padded": bool((inputs == IGNORED).any())}
        digest = own.digest_with(digest, inputs.numpy().tobytes())
    else:
        codes = torch.tensor(np.stack([pd.factorize(cells)[0] for _, cells in features.items()], 1))
        small = codes if codes.shape[1] <= FEW_NUMBERS else None
        places, split, about_split = _split(codes, small, by_class, groups, holdout)
        columns = columns or [
            table_columns.fit_numbers(cells, bool(standardize))
            if cells.dtype.kind == "f"
            else table_columns.fit_categories(cells)
            for _, cells in features.iloc[places["train"].numpy()].items()
        ]
        require_room(8 * len(features) * table_columns.width_of(columns), max_bytes, path)
        inputs = torch.from_numpy(table_columns.encode_cells(features, columns))
        described = table_columns.describe_features(features, columns, left_out, numbers.times)
        shown = numbers.notation
        kept_encoding = {"columns": columns, "decimal": shown.decimal or shown.usual_decimal or "."}
        kept_encoding |= {"day_first": shown.day_first, "missing": missing or []}
    sizes = "Rows: " + ", ".join(f"{name} {len(at):,}" for name, at in places.items())
    return gather(
        {name: InMemory(inputs[at], labels[at]) for name, at in places.items()},
        targets.classes,
        path,
        notes=[sizes, *notes, *about_split, *described, *targets.notes],
        encoding=kept_encoding,
        target_names=wanted,
        digest=digest,
        split=split,
        **details,
    )


def _text_columns(
    known: list[str],
    named: str | int | None,
    tokenizer: str | None,
    wanted: list[str],
    kept: list[str],
) -> list[str]:
    """The one that is read as text, or none."""
    if named is None:
        if tokenizer:
            raise SetupError(
                f"A tokenizer needs a text. Set dataset.text_column to one of {listing(known, 12)}."
            )
        return []
    name = column_named(known, named, "dataset.text_column")
    if not tokenizer:
        raise SetupError("dataset.text_column needs model=hf, or a dataset.tokenizer.")
    if name in wanted or kept:
        raise SetupError(
            "dataset.text_column is the only input: no target, and no dataset.keep or categories."
        )
    return [name]


def _decimal_mark(decimal: str, thousands: str) -> str | None:
    """Either setting decides both, since the two marks differ."""
    for key, value in (("decimal", decimal), ("thousands", thousands)):
        if value not in _MARKS:
            raise SetupError(f"dataset.{key} must be auto, point or comma, not {value!r}.")
    mark, grouping = _MARKS[decimal], _MARKS[thousands]
    if mark and mark == grouping:
        raise SetupError("dataset.decimal and dataset.thousands must differ.")
    return mark or (grouping and {".": ",", ",": "."}[grouping])


def _listed(names: Any) -> list[Any]:
    return [names] if isinstance(names, str | int | float) else list(names or ())


def _named_columns(known: list[str], target: Names, drop: Names, keep: Names) -> list[list[str]]:
    options = {"target": target, "drop": drop, "keep": keep}
    named = [
        [column_named(known, name, f"dataset.{option}") for name in _listed(names)]
        for option, names in options.items()
    ]
    every = [name for names in named for name in names]
    if not named[0] or len(set(every)) < len(every):
        raise SetupError(
            "dataset.target needs a column, and no column may be named twice in dataset.target, "
            "dataset.drop and dataset.keep."
        )
    return named


def _category_columns(known: list[str], categories: Names, others: list[str]) -> list[str]:
    named = [column_named(known, name, "dataset.categories") for name in _listed(categories)]
    if taken := [name for name in named if name in others]:
        raise SetupError(
            f"dataset.categories names inputs, and '{taken[0]}' is a target or is dropped. For "
            "classes as the target, set dataset.task=classification."
        )
    return list(dict.fromkeys(named))


def _group_column(rows: pd.DataFrame, group: str | int, spared: list[str]) -> str | None:
    if group == AUTOMATIC:
        return table_columns.repeated_identifier(rows.drop(columns=spared))
    return None if group == INDEPENDENT else column_named(list(rows), group, "dataset.group")


def _used_columns(
    rows: pd.DataFrame, fitted: list[dict[str, Any]] | None, others: list[str | None]
) -> dict[str, dict[str, Any]]:
    """Those that may become inputs, each with its earlier encoding if there is one."""
    names = [name for name in rows if name not in others]
    if fitted is None:
        return {name: {} for name in names}
    return {column_named(names, c["name"], "init_from's model needs a column"): c for c in fitted}


def _unusable(
    features: pd.DataFrame, kept: list[str], numbers: Numbers, first: str
) -> dict[str, str]:
    """The columns that there is nothing to learn from, and why."""
    reasons = {
        name: table_columns.reason_to_leave_out(
            column, name == first and features.shape[1] > 1, is_time=name in numbers.times
        )
        for name, column in features.items()
        if name not in kept
    }
    return {name: reason for name, reason in reasons.items() if reason}


def _split(
    codes: Tensor, small: Tensor | None, labels: Tensor | None, groups: Any, holdout: Holdout
) -> tuple[dict[str, Tensor], str, list[str]]:
    """Each split's rows, the digest of that choice, and notes.

    `codes` are equal for equal rows. They are also `small` if two may be equal by chance.
    """
    sizes, linked, notes = holdout.sizes(len(codes), "rows"), None, list[str]()
    if holdout.group != INDEPENDENT:
        if groups is not None:  # a row that names no group is one of its own
            groups = pd.factorize(groups.mask(groups == "", "\0" + groups.index.astype(str)))[0]
        linked, notes = holdouts.linked_samples(holdouts.row_digests(codes), small, groups)
    shuffled = torch.randperm(len(codes), generator=stream(0, "table split"))
    parts = zip(sizes, shuffled.split(list(sizes.values())), strict=True)
    plain, places, left = {name: part.sort().values for name, part in parts}, {}, shuffled.flip(0)
    for name in list(sizes)[:0:-1]:
        places["train"], places[name] = holdouts.hold_out(left, sizes[name], linked, labels)
        left = left[~torch.isin(left, places[name])]
    return {name: places[name] for name in sizes}, holdouts.digest_of_split(places, plain), notes


def _digest(features: pd.DataFrame, classes: list[str] | None, targets: Tensor) -> bytes:
    """Of the values, so that it does not change with the way in which the table is saved."""
    digest = hashlib.sha256(repr((features.shape, classes)).encode())
    for frame in (features, pd.DataFrame(targets.numpy())):
        for _, cells in frame.items():
            is_text = cells.dtype.kind not in "biuf"
            digest.update("\0".join(cells).encode() if is_text else cells.to_numpy("<f8").tobytes())
    return digest.digest()
