"""Which split a folder or an array is meant to be: by its name, or because the user says so."""

import re
from collections.abc import Mapping
from typing import Any

from fa_runner.errors import SetupError

SPLITS = ("train", "val", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_ANY_SPLIT = "|".join(sorted(_SPLIT_WORDS, key=len, reverse=True))
_JOINED = re.compile(rf"([xy]?)({_ANY_SPLIT})([xy]|set|data|images|labels)?")


def words_of(name: str) -> list[str]:
    """Two each for seg_train, TrainSet and Xtest."""
    words: list[str] = []
    for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name):
        joined = _JOINED.fullmatch(word.lower())
        words += filter(None, joined.groups()) if joined else [word.lower()]
    return words


def split_named(name: str) -> str | None:
    return next((_SPLIT_WORDS[word] for word in words_of(name) if word in _SPLIT_WORDS), None)


def named_by_user(splits: Any, example: str) -> dict[str, Any]:
    if not isinstance(splits, Mapping) or "train" not in splits or set(splits) - set(SPLITS):
        raise SetupError(
            f"dataset.splits must name train, and may name val and test, as in {example}."
        )
    return {split: splits[split] for split in SPLITS if splits.get(split) is not None}
