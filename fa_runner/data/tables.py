"""A user's CSV file."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fa_runner.data import table_encoding
from fa_runner.data.columns import describe_features, gaps, numbers_in, reason_to_leave_out
from fa_runner.data.limits import require_readable, require_room
from fa_runner.data.samples import Holdout, InMemory, Source, gather
from fa_runner.data.table_encoding import Column, fit_categories, fit_numbers
from fa_runner.data.table_file import column_named, read_table
from fa_runner.data.table_targets import TableTargets, table_targets
from fa_runner.errors import SetupError, listing
from fa_runner.streams import stream

Names = str | int | Sequence[str | int]
_DECIMALS = {".": ".", "point": ".", ",": ",", "comma": ","}
_GROWTH = 40  # every cell is a Python string at first


def csv(
    path: str,
    target: Names,
    *,
    task: str = "auto",
    header: int | bool | str | None = "auto",
    decimal: str = ".",
    drop: Names = (),
    keep: Names = (),
    encoding: str = "utf-8-sig",
    standardize: bool = True,
    holdout: Holdout = Holdout(),  # noqa: B008
    fitted: Mapping[str, Any] | None = None,
    max_bytes: float = math.inf,
) -> Source:
    """`fitted` is the encoding of an earlier run, which then serves in place of a new one."""
    if decimal not in _DECIMALS:
        raise SetupError(f"dataset.decimal must be point or comma, not {decimal!r}.")
    decimal = _DECIMALS[decimal]
    require_readable(path, _GROWTH, max_bytes)
    rows, notes = read_table(path, header, encoding, _listed(target))
    wanted, dropped, kept = (
        [column_named(list(rows), name, f"dataset.{option}") for name in _listed(names)]
        for option, names in (("target", target), ("drop", drop), ("keep", keep))
    )
    if not wanted or len({*wanted, *dropped, *kept}) < len(wanted + dropped + kept):
        raise SetupError(
            "dataset.target needs a column, and no column may be named twice in dataset.target, "
            "dataset.drop and dataset.keep."
        )
    targets = table_targets(rows[wanted], task, decimal)
    if len(lacking := rows.index.difference(targets.values.index)):
        notes.append(f"Left out: rows with no target (lines {listing(map(str, lacking))})")
    places = _split(len(targets.values), holdout)
    notes.insert(0, "Rows: " + ", ".join(f"{split} {len(at):,}" for split, at in places.items()))

    rows = rows.loc[targets.values.index]
    if fitted and "columns" in fitted:
        columns = fitted["columns"]
        features = _as_fitted(rows.drop(columns=wanted + dropped), columns, decimal)
        left_out = dict.fromkeys(rows.columns.difference([*features, *wanted]), "new to the model")
    else:
        features, left_out = _features(rows, wanted + dropped, kept, decimal)
        training = features.iloc[places["train"]]
        columns = [
            fit_numbers(cells, standardize) if cells.dtype.kind == "f" else fit_categories(cells)
            for _, cells in training.items()
        ]
    left_out |= dict.fromkeys(dropped, "by dataset.drop")
    if not columns:
        raise SetupError(f"{path} has no column to learn from. Name some in dataset.keep.")
    require_room(8 * len(features) * table_encoding.width_of(columns), max_bytes, path)
    inputs = torch.from_numpy(table_encoding.encode(features, columns, decimal))
    labels, scales = _target_tensor(targets, places["train"], standardize, fitted or {})
    return gather(
        {split: InMemory(inputs[at], labels[at]) for split, at in places.items()},
        targets.classes,
        path,
        notes=[*notes, *describe_features(features, columns, left_out), *targets.describe(wanted)],
        encoding={"columns": columns, "decimal": decimal, "targets": scales},
        digest=_digest(features, targets),
    )


def _listed(names: Names | None) -> list[str | int]:
    return [names] if isinstance(names, str | int) else list(names or ())


def _split(count: int, holdout: Holdout) -> dict[str, np.ndarray]:
    """The same for every seed, as the encoding is."""
    sizes = holdout.sizes(count, "rows")
    parts = torch.randperm(count, generator=stream(0, "table split")).split(list(sizes.values()))
    return {split: part.sort().values.numpy() for split, part in zip(sizes, parts, strict=True)}


def _features(
    rows: pd.DataFrame, others: list[str], kept: list[str], decimal: str
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The columns to learn from, as numbers or text; and why the rest are left out."""
    features, left_out = {}, {}
    for name in rows.columns.drop(others):
        numbers = numbers_in(rows[name], decimal)
        values = rows[name].mask(gaps(rows[name]), "") if numbers is None else numbers
        is_first = name == rows.columns[0] and len(rows.columns) > len(others) + 1
        if name not in kept and (reason := reason_to_leave_out(values, is_first)):
            left_out[name] = reason
        else:
            features[name] = values
    return pd.DataFrame(features, rows.index), left_out


def _as_fitted(rows: pd.DataFrame, columns: list[Column], decimal: str) -> pd.DataFrame:
    features = {}
    for column in columns:
        cells = rows[column_named(list(rows), column["name"], "init_from's model needs a column")]
        numbers = None if "categories" in column else numbers_in(cells, decimal)
        features[column["name"]] = cells if numbers is None else numbers
    return pd.DataFrame(features)


def _target_tensor(
    targets: TableTargets, training: np.ndarray, standardize: bool, fitted: Mapping[str, Any]
) -> tuple[Tensor, list[Column]]:
    """Also how amounts were scaled."""
    values = targets.values
    if targets.task == "classification":
        return torch.tensor(values.to_numpy()[:, 0], dtype=torch.int64), []
    if targets.task == "multilabel":
        return torch.tensor(values.to_numpy(np.float32).copy(order="C")), []
    scales = fitted.get("targets", [])
    if [scale["name"] for scale in scales] != list(values):
        scales = [fit_numbers(values[name].iloc[training], standardize) for name in values]
    return torch.from_numpy(table_encoding.encode(values, scales, ".")), scales


def _digest(features: pd.DataFrame, targets: TableTargets) -> bytes:
    """Of the values, so that it does not change with the way in which the table is saved."""
    digest = hashlib.sha256(repr((features.shape, targets.classes)).encode())
    for frame in (features, targets.values):
        for _, cells in frame.items():
            is_text = cells.dtype.kind not in "biuf"
            digest.update("\0".join(cells).encode() if is_text else cells.to_numpy("<f8").tobytes())
    return digest.digest()
