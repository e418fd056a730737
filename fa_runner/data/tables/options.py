"""The options of dataset=csv, and the role that they give to each column."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from fa_runner.data.holdout import AUTOMATIC, INDEPENDENT, names_a_group
from fa_runner.data.tables.gaps import Gaps, listed
from fa_runner.data.tables.read import column_named
from fa_runner.errors import SetupError, listing, require_choice, suggestion
from fa_runner.options import Count, Name, Text
from fa_runner.schema import FileOptions

Names = Annotated[
    Name | Sequence[Name], Field(description="a column's name or number, or a list of them")
]
LabelWords = Annotated[Mapping[Any, Any], Field(examples=["{0:terrible,1:great}"])]
_MARKS = {"auto": None, ".": ".", "point": ".", ",": ",", "comma": ","}
_TASKS = ("auto", "classification", "regression", "multilabel")
_FEW = 10


@dataclass(frozen=True, kw_only=True)
class Options(FileOptions):
    """As docs/data.md describes them."""

    path: str
    target: Names
    task: str = "auto"
    drop: Names | None = ()
    keep: Names | None = ()
    categories: Names | None = ()
    text_column: Name | None = None
    tokenizer: Text | None = None
    context: Count = 128
    prompt: Text | None = None
    label_words: LabelWords | None = None

    @classmethod
    def of(cls, **given: Any) -> "Options":
        known = inspect.signature(cls).parameters
        if unknown := [name for name in given if name not in known]:
            hint = suggestion(unknown[0], known)
            raise SetupError(f"Unknown option dataset.{unknown[0]}. {hint}")
        options = cls(**given)
        require_choice("dataset.task", options.task, _TASKS)
        if (options.prompt is None) != (options.label_words is None):
            raise SetupError("dataset.prompt and dataset.label_words need each other. Set both.")
        return options

    def decimal_mark(self) -> str | None:
        """Either setting decides both, since the two marks differ."""
        for key, value in (("decimal", self.decimal), ("thousands", self.thousands)):
            if value not in _MARKS:
                raise SetupError(f"dataset.{key} must be auto, point or comma, not {value!r}.")
        mark = _MARKS[self.decimal]
        grouping = _MARKS[self.thousands]
        if mark and mark == grouping:
            raise SetupError("dataset.decimal and dataset.thousands must differ.")
        return mark or (grouping and {".": ",", ",": "."}[grouping])


@dataclass(frozen=True)
class Roles:
    """The columns that the options name, by their names in the training file."""

    targets: list[str]
    dropped: list[str]
    kept: list[str]
    categories: list[str]
    texts: list[str]  # one or none

    @classmethod
    def of(cls, options: Options, known: list[str]) -> "Roles":
        targets, dropped, kept, categories = (
            [column_named(known, it, f"dataset.{key}") for it in listed(getattr(options, key))]
            for key in ("target", "drop", "keep", "categories")
        )
        every = targets + dropped + kept
        if not targets or len(set(every)) < len(every):
            raise SetupError(
                "dataset.target needs a column, and no column may be named twice in "
                "dataset.target, dataset.drop and dataset.keep."
            )
        if taken := [name for name in categories if name in targets + dropped]:
            raise SetupError(
                f"dataset.categories names inputs, and '{taken[0]}' is a target or is dropped. For "
                "classes as the target, set dataset.task=classification."
            )
        texts = _text_columns(options, known)
        if texts and (texts[0] in targets or kept or categories):
            raise SetupError(
                "dataset.text_column is the only input: no target, and no dataset.keep or "
                "categories."
            )
        return cls(targets, dropped, kept, categories, texts)

    @property
    def inputs(self) -> list[str]:
        """Those that are inputs whatever they hold."""
        return self.kept + self.categories + self.texts

    def group(
        self, setting: str | int, files: Mapping[str, pd.DataFrame], gaps: Gaps
    ) -> str | None:
        """The column that says which rows belong together. `files` has each split's rows."""
        if setting == INDEPENDENT:
            return None
        if setting != AUTOMATIC:
            return column_named(list(files["train"]), setting, "dataset.group")
        others = self.targets + self.dropped + self.texts
        others += [name for name in self.kept if name not in self.categories]
        counts = {
            name: [_counts(rows[name], gaps) for rows in files.values() if name in rows]
            for name in files["train"]
            if names_a_group(name) and name not in others
        }
        found = _repeated({name: by_file[0] for name, by_file in counts.items()})
        if not found:
            _refuse_shared(counts)
        return found

    def on_dropped_groups(self, rows: pd.DataFrame) -> list[str]:
        return [
            f"{name} is dropped, so it is no group. For that, set dataset.group={name}."
            for name in self.dropped
            if names_a_group(name) and rows[name].duplicated().any()
        ]


def _text_columns(options: Options, known: list[str]) -> list[str]:
    if options.text_column is None:
        if options.tokenizer:
            raise SetupError(
                f"A tokenizer needs a text. Set dataset.text_column to one of {listing(known, 12)}."
            )
        return []
    name = column_named(known, options.text_column, "dataset.text_column")
    if not options.tokenizer:
        raise SetupError("dataset.text_column needs model=hf, or a dataset.tokenizer.")
    return [name]


def _counts(cells: pd.Series, gaps: Gaps) -> pd.Series:
    return cells[gaps.emptied(cells) != ""].value_counts()


def _repeated(counts: Mapping[str, pd.Series]) -> str | None:
    found = [name for name, each in counts.items() if len(each) > 1 and each.max() > 1]
    if len(found) > 1 or (found and len(counts[found[0]]) <= _FEW):
        raise SetupError(
            f"The values of {listing(found)} repeat, so rows that share one may belong together. "
            f"Set dataset.group={found[0]} to keep them on one side of each split. If they do "
            "not, name the column in dataset.drop or dataset.keep, or set dataset.group=none."
        )
    return found[0] if found else None


def _refuse_shared(counts: Mapping[str, list[pd.Series]]) -> None:
    """An identifier may be a patient who is in two files, or only number each file's rows."""
    for name, by_file in counts.items():
        values = pd.concat(by_file).index
        if values.has_duplicates and values.nunique() > 1:
            raise SetupError(
                f"The value '{values[values.duplicated()][0]}' of {name} is in two of the files, "
                f"so those rows may belong together. Set dataset.group={name} to keep them on one "
                f"side. If it only numbers each file's rows, name {name} in dataset.drop."
            )
