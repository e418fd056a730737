"""Tokens: a published tokenizer, padding, and the size of the vocabulary."""

import functools
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fa_runner.data.source import IGNORED, Source
from fa_runner.errors import SetupError, first_line, listing
from fa_runner.hub import folder_of, library, quiet_transformers

_FILES = ("tokenizer.json", "vocab*", "merges.txt", "*.model")
_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEXTS_AT_ONCE = 1000


@dataclass(frozen=True)
class Reader:
    """What a model needs of its tokens."""

    most_tokens: int | None = None
    answers_last: bool = False  # at the last position, so padding has to come first
    end_token: int | None = None  # it answers at this one, which all texts must have equally often
    is_pretrained: bool = False
    language_model: str | None = None  # "masked" or "causal", if it can answer a prompt


@dataclass(frozen=True)
class Tokenizer:
    """The `tokenizers` library's JSON, and what transformers and the model add to it."""

    definition: str
    start: tuple[int, ...] = ()  # the tokens in front of each window of a running text
    cut_side: str = "right"
    splits_special: bool = False  # a special token's string in a text is plain text
    segments: tuple[tuple[int, int], ...] = ()  # each added token whose type is not 0, and its type
    most_tokens: int | None = None
    end_token: int | None = None  # a text may hold it only at its end
    mask_token: int | None = None

    @classmethod
    def of(cls, name: str, fitted: Mapping[str, Any] | None, reader: Reader) -> "Tokenizer":
        """That of an earlier run's encoding, if it has one."""
        if fitted and "tokenizer" in fitted:
            return cls.from_encoding(fitted)
        loaded = _loaded(name)
        definition = loaded.backend_tokenizer.to_str()
        # What the tokenizer adds to a text shows on one word that it knows.
        word = min(loaded.get_vocab(), key=lambda it: (not it.isalnum(), len(it), it))
        marked = loaded(word, return_special_tokens_mask=True)
        return cls(
            definition,
            start=_start(marked, loaded.bos_token_id) if reader.is_pretrained else (),
            cut_side=loaded.truncation_side,
            splits_special=bool(loaded.split_special_tokens),
            segments=_segments(marked),
            most_tokens=reader.most_tokens,
            end_token=reader.end_token if reader.end_token in marked["input_ids"] else None,
            mask_token=loaded.mask_token_id,
        )

    @classmethod
    def from_encoding(cls, encoding: Mapping[str, Any]) -> "Tokenizer":
        return cls(encoding["tokenizer"], **encoding["tokenizer_options"])

    def for_encoding(self) -> dict[str, Any]:
        options = asdict(self)
        return {"tokenizer": options.pop("definition"), "tokenizer_options": options}

    @cached_property
    def names(self) -> list[str]:
        """Of each token."""
        own = _parsed(self.definition)
        numbers = range(max(own.get_vocab().values()) + 1)
        return own.decode_batch([[number] for number in numbers], skip_special_tokens=False)

    @cached_property
    def special_tokens(self) -> frozenset[int]:
        """With the one for what it does not know."""
        own = _parsed(self.definition)
        added = own.get_added_tokens_decoder()
        special = {token for token in added if added[token].special}
        if unknown := getattr(own.model, "unk_token", None):
            special.add(own.token_to_id(unknown))
        return frozenset(special)

    def spelling(self, token: int) -> str:
        """As the vocabulary has it."""
        return _parsed(self.definition).id_to_token(token)

    def whole(self, text: str, splits_special: bool = False) -> Any:
        """The library's `Encoding`: uncut, and with the tokens that mark its ends."""
        own = _parsed(self.definition)
        own.no_truncation()
        own.encode_special_tokens = splits_special
        return own.encode(text)

    def running_text(self, text: str) -> Tensor:
        """With no token added at its ends."""
        own = _parsed(self.definition)
        own.no_truncation()
        own.encode_special_tokens = self.splits_special
        return torch.tensor(own.encode(text, add_special_tokens=False).ids, dtype=torch.int64)

    def length(self, context: int) -> int:
        """To which a sample is cut."""
        return min(context, self.most_tokens or context)

    def suited_to(self, texts: Sequence[str], context: int) -> "Tokenizer":
        """If every text has the end token equally often, it is meant, as between two sentences."""
        if self.end_token is None:
            return self
        rows = self._rows(texts, context, self.splits_special)[0]
        counts = {row.count(self.end_token) for row in rows}
        return replace(self, end_token=None) if len(counts) == 1 and max(counts) > 1 else self

    def samples(self, texts: Mapping[str, str], context: int) -> tuple[Tensor, int]:
        """A padded row for each text, with the tokens that mark its ends; and how many were cut.

        The keys say where each text stands.
        """
        rows, cut = self._rows(list(texts.values()), context, self.splits_special)
        if self.end_token is not None:
            rows = self._with_one_end(rows, texts, context)
        if empty := [place for place, row in zip(texts, rows, strict=True) if not row]:
            raise SetupError(f"A text has no token ({listing(empty)}). Leave it out.")
        return padded([torch.tensor(row, dtype=torch.int64) for row in rows]), cut

    def _rows(
        self, texts: Sequence[str], context: int, splits_special: bool
    ) -> tuple[list[list[int]], int]:
        own = _parsed(self.definition)
        if self.length(context) <= own.num_special_tokens_to_add(False):
            raise SetupError(f"dataset.context={context} leaves no room for a text.")
        own.enable_truncation(self.length(context), direction=self.cut_side)
        own.encode_special_tokens = splits_special
        rows = []
        cut = 0
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            for found in own.encode_batch(list(texts[start : start + _TEXTS_AT_ONCE])):
                rows.append(found.ids)
                cut += bool(found.overflowing)
        return rows, cut

    def _with_one_end(
        self, rows: list[list[int]], texts: Mapping[str, str], context: int
    ) -> list[list[int]]:
        """The end token's string in a text, such as the HTML tag </s>, is taken as plain text."""
        assert self.end_token is not None
        name = self.spelling(self.end_token)
        rows = [
            row if row.count(self.end_token) == 1 else self._rows([text], context, True)[0][0]
            for row, text in zip(rows, texts.values(), strict=True)
        ]
        places = zip(texts, rows, strict=True)
        if wrong := [place for place, row in places if row.count(self.end_token) != 1]:
            raise SetupError(
                f"The model takes {name} for the end of a text, and it stands within one "
                f"({listing(wrong)}). Take it out."
            )
        return rows

    def digest_with(self, *parts: bytes) -> bytes:
        return hashlib.sha256(repr(self.names).encode() + b"".join(parts)).digest()


def _loaded(name: str) -> Any:
    with quiet_transformers() as transformers:
        folder = folder_of("dataset.tokenizer", name, [*_FILES, *_SETTINGS])
        if not any(any(folder.glob(pattern)) for pattern in _FILES):
            raise SetupError(f"{name} has no tokenizer. Name one with dataset.tokenizer.")
        try:
            loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            cause = first_line(error)
            cause = "its own code is never run" if "custom code" in cause else cause
            raise SetupError(f"Cannot load the tokenizer of {name}: {cause}") from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise SetupError(
            f"The tokenizer of {name} is not one of the `tokenizers` library, so a checkpoint "
            "could not keep it. Name another with dataset.tokenizer."
        )
    return loaded


def _start(marked: Mapping[str, list[int]], bos: int | None) -> tuple[int, ...]:
    """What the tokenizer puts in front of a text, unless that only opens a pair of brackets."""
    is_added = marked["special_tokens_mask"]
    front = tuple(itertools.compress(marked["input_ids"], itertools.takewhile(bool, is_added)))
    return front if bos in front or sum(is_added) == len(front) else ()


def _segments(marked: Mapping[str, list[int]]) -> tuple[tuple[int, int], ...]:
    if "token_type_ids" not in marked:
        return ()
    columns = (marked[key] for key in ("input_ids", "token_type_ids", "special_tokens_mask"))
    rows = zip(*columns, strict=True)
    return tuple((token, kind) for token, kind, is_added in rows if is_added and kind)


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
    classes = source.classes or []
    title = source.title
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
