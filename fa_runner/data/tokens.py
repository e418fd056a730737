"""Tokens: a published tokenizer, padding, and the size of the vocabulary."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fa_runner.data.source import IGNORED, Source
from fa_runner.errors import SetupError, first_line
from fa_runner.hub import folder_of, library, quiet_transformers

_FILES = ("tokenizer.json", "vocab*", "merges.txt", "*.model")
_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEXTS_AT_ONCE = 1000


@dataclass(frozen=True)
class Tokenizer:
    definition: str  # the `tokenizers` library's JSON, which a checkpoint keeps

    @classmethod
    def of(cls, name: str, fitted: Mapping[str, Any] | None) -> "Tokenizer":
        """That of an earlier run's encoding, if it has one."""
        if fitted and "tokenizer" in fitted:
            return cls(fitted["tokenizer"])
        with quiet_transformers() as transformers:
            folder = folder_of("dataset.tokenizer", name, [*_FILES, *_SETTINGS])
            if not any(any(folder.glob(pattern)) for pattern in _FILES):
                raise SetupError(f"{name} has no tokenizer. Name one with dataset.tokenizer.")
            try:
                loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
                return cls(loaded.backend_tokenizer.to_str())
            except Exception as error:
                cause = first_line(error)
                cause = "its own code is never run" if "custom code" in cause else cause
                raise SetupError(f"Cannot load the tokenizer of {name}: {cause}") from error

    @cached_property
    def names(self) -> list[str]:
        """Of each token."""
        own = _parsed(self.definition)
        numbers = range(max(own.get_vocab().values()) + 1)
        return own.decode_batch([[number] for number in numbers], skip_special_tokens=False)

    def running_text(self, text: str) -> Tensor:
        """With no token added at its ends."""
        own = _parsed(self.definition)
        own.no_truncation()
        return torch.tensor(own.encode(text, add_special_tokens=False).ids, dtype=torch.int64)

    def samples(self, texts: Sequence[str], most: int) -> tuple[Tensor, int]:
        """A padded row for each text, with the tokens that mark its ends; and how many were cut."""
        own, rows, cut = _parsed(self.definition), list[Tensor](), 0
        if most <= own.num_special_tokens_to_add(False):
            raise SetupError(f"dataset.context={most} leaves no room for a text.")
        own.enable_truncation(most)
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            for found in own.encode_batch(list(texts[start : start + _TEXTS_AT_ONCE])):
                rows.append(torch.tensor(found.ids, dtype=torch.int64))
                cut += bool(found.overflowing)
        return padded(rows), cut

    def digest_with(self, *parts: bytes) -> bytes:
        return hashlib.sha256(repr(self.names).encode() + b"".join(parts)).digest()


@functools.lru_cache(maxsize=2)
def _parsed(definition: str) -> Any:
    tokenizer = library("tokenizers", "transformers").Tokenizer.from_str(definition)
    tokenizer.no_padding()
    return tokenizer


def padded(rows: list[Tensor]) -> Tensor:
    if not rows or not all(map(len, rows)):
        raise SetupError("A text has no token. Leave it out.")
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)


def under_mask(values: np.ndarray, mask: np.ndarray, where: str) -> np.ndarray:
    """Tokens or their labels, with the real ones first in each row, and the rest ignored."""
    if mask.shape != values.shape or not np.isin(mask, (0, 1)).all() or not mask.any(-1).all():
        raise SetupError(
            f"{where}: a mask must have the tokens' shape, with 1 at each real token and 0 at "
            "padding, and must leave each sample a token."
        )
    order = np.argsort(mask == 0, -1, kind="stable")
    return np.take_along_axis(np.where(mask != 0, values.astype(np.int64), IGNORED), order, -1)


def with_vocabulary(source: Source, size: int) -> Source:
    """Targets that are tokens get a class for each of the `size` tokens too."""
    assert source.vocabulary is not None
    classes, title = source.classes or [], source.title
    if source.per_position and classes:
        inputs, targets = next(source.train.read([torch.arange(min(100, len(source.train)))]))
        if _repeat(targets, inputs):
            raise SetupError(
                f"{title}: each position's target is its own token, which any model can copy. "
                "Shift the targets, so that each is the next token."
            )
        if 2 * len(classes) > source.vocabulary or _repeat(targets[:, :-1], inputs[:, 1:]):
            size = max(size, len(classes))
            source = replace(source, classes=[*classes, *map(str, range(len(classes), size))])
    return replace(source, vocabulary=size)


def _repeat(targets: Tensor, tokens: Tensor) -> bool:
    counts = (targets != IGNORED) & (tokens != IGNORED)
    return bool(counts.any() and (targets == tokens)[counts].all())
