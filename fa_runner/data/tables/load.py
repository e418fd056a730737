"""A user's table: from its rows to split and encoded samples."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fa_runner.data.holdout import FEW_NUMBERS, WORDS, Holdout
from fa_runner.data.prompts import Prompt
from fa_runner.data.source import IGNORED, InMemory, Source, gather, require_room
from fa_runner.data.tables import columns as table_columns
from fa_runner.data.tables.columns import Column
from fa_runner.data.tables.files import Rows, read_rows
from fa_runner.data.tables.formats import Reading
from fa_runner.data.tables.options import Names, Options
from fa_runner.data.tables.split import Likeness, Split, group_numbers, split_rows
from fa_runner.data.tokens import Reader, Tokenizer
from fa_runner.errors import SetupError


def csv(
    path: str,
    target: Names,
    *,
    task: str = "auto",
    standardize: bool | str = True,
    holdout: Holdout = Holdout(),  # noqa: B008
    fitted: Mapping[str, Any] | None = None,
    max_bytes: float = math.inf,
    reader: Reader = Reader(),  # noqa: B008
    **others: Any,
) -> Source:
    """`fitted` is the encoding of an earlier run, which then serves in place of a new one.

    The `others` are the fields of `Options`.
    """
    options = Options.of(path=path, target=target, task=task, **others)
    if options.prompt and not reader.language_model:
        raise SetupError(
            "dataset.prompt needs model=hf with a masked or a causal language model, such as "
            "distilbert/distilroberta-base. A model with both an encoder and a decoder is neither."
        )
    as_written = options.text_column is not None and (fitted or {}).get("as_written", True)
    reading = Reading(options.header, options.encoding, options.sheet, max_bytes, as_written)
    columns = (fitted or {}).get("columns")
    rows = _subset(read_rows(options, reading, holdout.group, columns), holdout)
    table = _Samples(rows, holdout, path, max_bytes)
    if options.tokenizer:
        tokenizer = Tokenizer.of(options.tokenizer, fitted, reader)
        prompt = _prompt(options, rows, tokenizer, reader)
        return table.as_tokens(tokenizer, prompt, options.context, as_written)
    return table.as_features(columns, bool(standardize))


csv.more_options = Options  # type: ignore[attr-defined]


def _prompt(options: Options, rows: Rows, tokenizer: Tokenizer, reader: Reader) -> Prompt | None:
    if options.prompt is None or options.label_words is None:
        return None
    classes = rows.targets.classes
    if not classes or rows.targets.values["train"].ndim > 1:
        kind = "several labels a row" if classes else "amounts"
        raise SetupError(
            f"dataset.prompt needs one class for each row, and the target has {kind}. If each of "
            "its values is a class, set dataset.task=classification."
        )
    is_masked = reader.language_model == "masked"
    return Prompt.of(options.prompt, options.label_words, classes, tokenizer, is_masked)


def _subset(rows: Rows, holdout: Holdout) -> Rows:
    labels = rows.targets.values
    sizes = {split: len(part) for split, part in labels.items()}
    kept = holdout.kept_rows(sizes, labels["train"] if rows.targets.classes else None)
    starts = np.cumsum([0, *sizes.values()])
    places = np.concatenate([starts[n] + at.numpy() for n, at in enumerate(kept.values())])
    return replace(
        rows,
        features=rows.features.iloc[places],
        groups=None if rows.groups is None else rows.groups.iloc[places],
        texts=None if rows.texts is None else rows.texts.iloc[places],
        originals=rows.originals.iloc[places],
        targets=replace(rows.targets, values={s: labels[s][at] for s, at in kept.items()}),
    )


@dataclass(frozen=True)
class _Samples:
    """The two ways in which rows become a model's inputs."""

    rows: Rows
    holdout: Holdout
    path: str
    max_bytes: float

    def as_features(self, fitted: list[Column] | None, standardize: bool) -> Source:
        rows = self.rows
        features = self.rows.features
        codes = torch.tensor(np.stack([pd.factorize(cells)[0] for _, cells in features.items()], 1))
        split = self._split(codes, codes if codes.shape[1] <= FEW_NUMBERS else None)
        columns = fitted or [
            table_columns.fit_numbers(cells, standardize)
            if cells.dtype.kind == "f"
            else table_columns.fit_categories(cells)
            for _, cells in features.iloc[split.places["train"].numpy()].items()
        ]
        require_room(8 * len(features) * table_columns.width_of(columns), self.max_bytes, self.path)
        return self._source(
            torch.from_numpy(table_columns.encode_cells(features, columns)),
            split,
            table_columns.describe_features(features, columns, rows.left_out, rows.times),
            encoding={"columns": columns, **rows.notation},
            digest=self._digest(),
        )

    def as_tokens(
        self, tokenizer: Tokenizer, prompt: Prompt | None, context: int, as_written: bool
    ) -> Source:
        """The split and the fingerprint are those of the texts alone, whatever the prompt."""
        rows = self.rows
        name = self.rows.features.columns[0]
        assert rows.texts is not None
        require_room(24 * len(rows.texts) * context, self.max_bytes, self.path)
        texts = {_place(*where): text for where, text in rows.texts.items()}
        tokenizer = tokenizer.suited_to(list(texts.values()), context)
        plain, cut = tokenizer.samples(texts, context)
        inputs = plain
        encoding = tokenizer.for_encoding() | {"text_column": name, "as_written": as_written}
        if prompt:
            inputs, cut = prompt.samples(tokenizer, texts, context)
            encoding |= prompt.for_encoding()
        notes = [f"Text: {name}, in up to {inputs.shape[1]} tokens"]
        if cut and tokenizer.length(context) < context:
            notes.append(
                f"{cut:,} texts are cut to the {tokenizer.most_tokens} that the model reads."
            )
        elif cut:
            notes.append(f"{cut:,} texts are cut off at dataset.context={context}.")
        return self._source(
            inputs,
            self._split(plain, None),
            notes + table_columns.describe_features(rows.features, [], rows.left_out, ()),
            without_prompt=plain if prompt else None,
            encoding=encoding,
            digest=tokenizer.digest_with(self._digest(), plain.numpy().tobytes()),
            vocabulary=len(tokenizer.names),
            padded=bool((inputs == IGNORED).any()),
        )

    @property
    def _labels(self) -> Tensor:
        return torch.cat(list(self.rows.targets.values.values()))

    @property
    def _files(self) -> dict[str, int]:
        return {split: len(labels) for split, labels in self.rows.targets.values.items()}

    def _split(self, codes: Tensor, small: Tensor | None) -> Split:
        groups = None if self.rows.groups is None else group_numbers(self.rows.groups)
        classes = self._labels if self.rows.targets.classes else None
        return split_rows(self._files, Likeness(codes, small, groups), classes, self.holdout)

    def _source(
        self,
        inputs: Tensor,
        split: Split,
        notes: list[str],
        without_prompt: Tensor | None = None,
        **details: Any,
    ) -> Source:
        rows = self.rows
        labels = self._labels
        sizes = ", ".join(f"{name} {len(at):,}" for name, at in split.places.items())
        groups = None
        if rows.groups is not None:
            names = rows.groups.to_numpy(object)
            groups = {name: names[at.numpy()] for name, at in split.places.items()}
        originals = torch.tensor(rows.originals.to_numpy().view(np.int64))
        every = InMemory(inputs, labels, originals=originals, without_prompt=without_prompt)
        return gather(
            {name: every.only(at) for name, at in split.places.items()},
            rows.targets.classes,
            self.path,
            notes=[f"Rows: {sizes}", *rows.notes, *split.notes, *notes, *rows.targets.notes],
            target_names=rows.target_names,
            groups=groups,
            split=split.digest,
            official=((), ("test",), ("val", "test"))[len(self._files) - 1],
            **details,
        )

    def _digest(self) -> bytes:
        """Of the values, so that it does not change with the way in which the table is saved."""
        features = self.rows.features
        digest = hashlib.sha256(repr((features.shape, self.rows.targets.classes)).encode())
        for frame in (features, pd.DataFrame(self._labels.numpy())):
            for _, cells in frame.items():
                if cells.dtype.kind in "biuf":
                    digest.update(cells.to_numpy("<f8").tobytes())
                else:
                    digest.update("\0".join(cells).encode())
        if len(self._files) > 1:
            digest.update(repr(list(self._files.values())).encode())
        return digest.digest()


def _place(split: str, line: int) -> str:
    return f"line {line}" if split == "train" else f"line {line} of the {WORDS[split]} file"
