"""From data as a user has it to a trained model's inputs."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from os.path import isfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from fa_runner.data.images.decode import ImageForm, pixels_of, read_image
from fa_runner.data.images.processor import Processor
from fa_runner.data.prompts import Prompt
from fa_runner.data.tables.columns import encode_cells, spelled_like
from fa_runner.data.tables.formats import Reading
from fa_runner.data.tables.gaps import Gaps
from fa_runner.data.tables.numbers import Notation, read_numbers
from fa_runner.data.tables.read import (
    Table,
    column_named,
    columns_like,
    lacks_header,
    read_table,
    tidied,
)
from fa_runner.data.texts import tokens_of
from fa_runner.data.tokens import Tokenizer, padded
from fa_runner.data.transforms import Scaling, has_channels_first
from fa_runner.errors import SetupError, listing

_PICTURE = (str, PathLike, Image.Image)


@dataclass(frozen=True)
class Encoder:
    dataset: Mapping[str, Any]  # the run's options
    input_shape: tuple[int, ...]
    scaling: Scaling
    encoding: Mapping[str, Any]
    vocabulary: int | None

    def __call__(self, raw: Any) -> Tensor:
        if "characters" in self.encoding:
            return self._text([raw] if isinstance(raw, str) else list(raw))
        if "tokenizer" in self.encoding:
            return self.scaling(self._tokens(raw))
        if "columns" in self.encoding:
            return self._table(raw)
        raw = [raw] if isinstance(raw, _PICTURE) else raw
        if len(self.input_shape) == 3 and len(raw) and isinstance(raw[0], _PICTURE):
            return self._pictures(raw)
        values = raw if isinstance(raw, Tensor) else torch.tensor(np.array(raw, order="C"))
        if self.vocabulary:
            return self.scaling(values.long())
        return self._array_scaling()(self._as_stored(values))

    def _text(self, texts: list[str]) -> Tensor:
        if len({len(text) for text in texts}) != 1 or not texts[0]:
            raise SetupError("Give one text, or a list of texts of one length.")
        characters = self.encoding["characters"]
        return torch.stack([tokens_of(text, characters, "The text") for text in texts])

    def _tokens(self, raw: Any) -> Tensor:
        tokenizer = Tokenizer.from_encoding(self.encoding)
        name = self.encoding.get("text_column")
        texts = [raw] if isinstance(raw, str) else raw
        if name is None:
            start = torch.tensor(tokenizer.start, dtype=torch.int64)
            return padded([torch.cat([start, tokenizer.running_text(text)]) for text in texts])
        is_file = isinstance(raw, PathLike)
        is_file |= isinstance(raw, str) and isfile(raw)  # noqa: PTH113, since Path fails on a long text
        is_table = is_file or isinstance(raw, Mapping | pd.DataFrame)
        column = {"name": name, "categories": []}
        if is_table or any(isinstance(row, Mapping) for row in texts):
            cells = self._columns(raw, [column])[name]
        else:
            cells = self._tidied(_cells(pd.Series(list(texts), dtype=object), column))
        places = {f"line {at}" if is_file else f"text {at + 1}": it for at, it in cells.items()}
        if prompt := Prompt.from_encoding(self.encoding):
            return prompt.samples(tokenizer, places, self.dataset["context"])[0]
        return tokenizer.samples(places, self.dataset["context"])[0]

    def _tidied(self, cells: pd.Series) -> pd.Series:
        is_kept = cells.dtype.kind == "f" or self.encoding.get("as_written")
        return cells if is_kept else tidied(cells)

    def _columns(self, raw: Any, columns: list[dict[str, Any]]) -> dict[str, pd.Series]:
        if isinstance(raw, str | PathLike):
            reading = Reading(
                header=None if lacks_header(self.dataset["header"]) else "auto",
                encoding=self.dataset["encoding"],
                sheet=self.dataset.get("sheet"),
                as_written=bool(self.encoding.get("as_written")),
            )
            table = read_table(str(raw), reading, [columns[0]["name"]])
            given = _every_row(table, raw)
        else:
            is_one = isinstance(raw, Mapping) and all(np.ndim(cell) == 0 for cell in raw.values())
            given = pd.DataFrame([raw] if is_one else raw).rename(columns=str)
            given = given.reset_index(drop=True)
        if lacking := [f"'{c['name']}'" for c in columns if not columns_like(given, c["name"])]:
            raise SetupError(
                f"The model was trained on the column{'s' * (len(lacking) > 1)} "
                f"{listing(lacking)}, which this data lacks. Give None where a value is unknown."
            )
        found = {c["name"]: given[column_named(list(given), c["name"], "column")] for c in columns}
        return {c["name"]: self._tidied(_cells(found[c["name"]], c)) for c in columns}

    def _table(self, raw: Any) -> Tensor:
        columns = self.encoding["columns"]
        rows = self._columns(raw, columns)
        gaps = Gaps.from_encoding(self.encoding)
        notation = Notation(self.encoding.get("decimal"), self.encoding.get("day_first"), gaps)
        written = [name for name, cells in rows.items() if cells.dtype.kind != "f"]
        amounts = [c["name"] for c in columns if "categories" not in c and c["name"] in written]
        frame = pd.DataFrame(rows).apply(gaps.emptied)
        frame = frame.assign(**read_numbers(frame[amounts], notation, expected=True).columns)
        for column in (column for column in columns if "categories" in column):
            frame[column["name"]] = _as_in_training(frame[column["name"]], column["categories"])
        return torch.from_numpy(encode_cells(frame, columns))

    @property
    def _processor(self) -> Processor | None:
        definition = self.encoding.get("processor")
        return Processor(definition) if definition else None

    def _pictures(self, pictures: Any) -> Tensor:
        pixels = torch.stack([self._picture(one) for one in pictures])
        if self._processor:  # which has done all but the whitening
            return Scaling(torch.ones(1), torch.zeros(1), self.scaling.whitening)(pixels)
        return self.scaling(pixels)

    def _array_scaling(self) -> Scaling:
        """A folder's images were prepared as they were read, and arrays still have to be."""
        if not self._processor or self.scaling.processor:
            return self.scaling
        white = 1 if self.encoding.get("deep") else 255
        return replace(Scaling.through(self._processor, white), whitening=self.scaling.whitening)

    def _picture(self, picture: Any) -> Tensor:
        channels, rows, columns = self.input_shape
        form = ImageForm((rows, columns), channels, bool(self.encoding.get("deep")))
        if not isinstance(picture, Image.Image):
            if not Path(picture).is_file():
                raise SetupError(
                    f"{picture} is not a file. Give an image's path, or a list of them."
                )
            return read_image(Path(picture), form, self._processor)
        return pixels_of(picture, form, self._processor)

    def _as_stored(self, values: Tensor) -> Tensor:
        shape = self.input_shape
        values = values.to(self.scaling.factor.dtype)
        if self.encoding.get("deep"):
            values = values / 65535
        elif self.dataset.get("_target_") == "fa_runner.data.digits":
            values = values / 16
        if self._processor and values.ndim in (3, 4):
            shape = _own_shape(tuple(values.shape[1:]), shape)
        if len(shape) == 3:
            last = (*shape[1:], shape[0])
            first = shape != last or self.dataset.get("layout") == "channels_first"
            values = values.movedim(1, -1) if first and values.shape[1:] == shape else values
            shape = last
        if shape[-1] == 1 and values.shape[1:] == shape[:-1]:
            values = values[..., None]
        if values.shape[1:] != shape:
            raise SetupError(
                f"The model takes a batch of samples of the shape {shape}, "
                f"not an array of the shape {tuple(values.shape)}."
            )
        return values.contiguous()


def _own_shape(given: tuple[int, ...], stored: tuple[int, ...]) -> tuple[int, ...]:
    """With the channels first. A processor takes images of any size."""
    if len(given) == 2:  # grey images, unless these are the rows or channels of a single one
        return (1, *given) if stored[0] == 1 and given[1] > 4 else stored
    is_first = has_channels_first(given)
    if is_first is None:
        return stored
    return given if is_first else (given[2], *given[:2])


def _every_row(table: Table, path: str | PathLike[str]) -> pd.DataFrame:
    """Predictions are matched to a file's rows by their order."""
    if len(between := table.skipped[table.skipped < table.rows.index.max()]):
        raise SetupError(
            f"{path} has lines among its rows that are blank, have a single cell or repeat the "
            f"header ({listing(map(str, between))}), so predictions would not line up with it. "
            "Take them out, or pass a DataFrame."
        )
    return table.rows if table.as_written is None else table.as_written


def _cells(given: pd.Series, column: Mapping[str, Any]) -> pd.Series:
    """As they would be in a file, whatever pandas has made of them."""
    if "categories" not in column and given.dtype.kind in "iuf":
        return given.astype(float)
    spelled = {name.lower(): name for name in column.get("categories", ())}

    def written(cell: Any) -> str:
        if isinstance(cell, bool | np.bool_):
            return spelled.get(str(cell).lower(), "")
        return "" if pd.isna(cell) else str(cell)

    return given.map(written).astype(object)


def _as_in_training(cells: pd.Series, categories: list[str]) -> pd.Series:
    """A category in other letter case or notation is that category. A new one gets a warning."""
    cells = spelled_like(cells, categories)
    if new := [f"'{cell}'" for cell in cells.unique() if cell and cell not in categories]:
        known = (f"'{name}'" for name in categories if name)
        warnings.warn(
            f"In {cells.name}, the model has no input for {listing(new)}, and predicts without "
            f"that column there. It knows {listing(known)}.",
            stacklevel=2,
        )
    return cells
