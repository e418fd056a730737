"""A prompt such as "{text} It was {label}.", and the word that stands for each class."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from fa_runner.data.tokens import Tokenizer, padded
from fa_runner.errors import SetupError, listing

_TEXT = "{text}"
_LABEL = "{label}"
_FIELD = re.compile(r"\{\s*\w*\s*(?:[!:][^{}]*)?\}")
_SOME_TEXT = "A text."  # stands in where only the prompt's own tokens matter
# YAML reads each of these as true or false, also as a key.
_FLAGS = {"true": ("true", "yes", "on"), "false": ("false", "no", "off")}


@dataclass(frozen=True)
class Prompt:
    template: str
    words: tuple[str, ...]  # one for each class
    tokens: tuple[int, ...]  # one for each word
    mask_token: int | None  # None for a causal model, which answers behind its last token

    @classmethod
    def of(
        cls,
        template: str,
        label_words: Mapping[Any, Any],
        classes: Sequence[str],
        tokenizer: Tokenizer,
        is_masked: bool,
    ) -> "Prompt":
        template = template.replace("\\n", "\n")  # Hydra reads no escape for a line break
        _require_fields(template, is_masked)
        mask_token = _mask_token(template, tokenizer) if is_masked else None
        words = _word_of_each(classes, label_words)
        context = template.partition(_LABEL)[0].replace(_TEXT, _SOME_TEXT)
        tokens = [_token_of(word, context, tokenizer) for word in words]
        for token in tokens:
            sharing = [name for name, own in zip(classes, tokens, strict=True) if own == token]
            if len(sharing) > 1:
                raise SetupError(
                    f"dataset.label_words gives the classes {listing(sharing)} the same token, "
                    f"{tokenizer.spelling(token)!r}. Each needs its own."
                )
        return cls(template, tuple(words), tuple(tokens), mask_token)

    @classmethod
    def from_encoding(cls, encoding: Mapping[str, Any]) -> "Prompt | None":
        return cls(**encoding["prompt"]) if "prompt" in encoding else None

    def for_encoding(self) -> dict[str, Any]:
        return {"prompt": asdict(self)}

    def samples(
        self, tokenizer: Tokenizer, texts: Mapping[str, str], context: int
    ) -> tuple[Tensor, int]:
        """As `Tokenizer.samples`, with the prompt around each text. Only a text is ever cut."""
        length = tokenizer.length(context)
        before, after = self._around_text(tokenizer)
        plain = self._plain_in_a_text(tokenizer)
        rows = []
        cut = 0
        for place, text in texts.items():
            encode = self._spelled_out if any(it in text for it in plain) else self._parts
            front, own, back = encode(tokenizer, before, text, after)
            if self.mask_token is not None and (front + own + back).count(self.mask_token) != 1:
                raise SetupError(
                    f"The text at {place} holds the model's mask, and the tokenizer cannot spell "
                    "that out. Take it out."
                )
            room = length - len(front) - len(back)
            if room < 1:
                raise SetupError(
                    f"dataset.prompt takes {len(front) + len(back)} of the {length} tokens, which "
                    "leaves no room for a text. Shorten it, or raise dataset.context."
                )
            if len(own) > room:
                own = own[:room] if tokenizer.cut_side == "right" else own[-room:]
                cut += 1
            rows.append(torch.tensor(front + own + back, dtype=torch.int64))
        return padded(rows), cut

    def _around_text(self, tokenizer: Tokenizer) -> tuple[str, str]:
        if self.mask_token is None:
            # The space belongs to the word's token.
            shown = self.template.partition(_LABEL)[0].removesuffix(" ")
        else:
            shown = self.template.replace(_LABEL, tokenizer.spelling(self.mask_token))
        before, _, after = shown.partition(_TEXT)
        return before, after

    def _parts(
        self, tokenizer: Tokenizer, before: str, text: str, after: str, splits_special: bool = False
    ) -> tuple[list[int], list[int], list[int]]:
        """The tokens of the whole string: those in front of the text, its own, and those behind."""
        found = tokenizer.whole(before + text + after, splits_special)
        tokens = found.ids
        written = [at for at, is_added in enumerate(found.special_tokens_mask) if not is_added]
        if self.mask_token is None and written:  # an end token would stand in the answer's place
            tokens = tokens[: written[-1] + 1]
        spans = found.offsets
        start = len(before.removesuffix(" "))
        end = len(before) + len(text)
        # A token that is partly the prompt's counts as the prompt's, but for a word's own space.
        own = [at for at in written if len(before) < spans[at][1] <= end and start <= spans[at][0]]
        if not own:
            return tokens, [], []
        return tokens[: own[0]], tokens[own[0] : own[-1] + 1], tokens[own[-1] + 1 :]

    def _spelled_out(
        self, tokenizer: Tokenizer, before: str, text: str, after: str
    ) -> tuple[list[int], list[int], list[int]]:
        """As `_parts`, where a special token's string is that token only in the prompt."""
        front, _, back = self._parts(tokenizer, before, "a", after)
        space = " " if before.endswith(" ") else ""
        own = self._parts(tokenizer, space, text, "", splits_special=True)[1]
        return front, own, back

    def _plain_in_a_text(self, tokenizer: Tokenizer) -> list[str]:
        """The special tokens' strings that a text must not turn into tokens."""
        if tokenizer.splits_special:
            return [tokenizer.spelling(token) for token in tokenizer.special_tokens]
        return [] if self.mask_token is None else [tokenizer.spelling(self.mask_token)]


def _require_fields(template: str, is_masked: bool) -> None:
    fields = _FIELD.findall(template)
    if unknown := [field for field in fields if field not in (_TEXT, _LABEL)]:
        raise SetupError(
            f"dataset.prompt has {listing(unknown)}, and knows only {_TEXT} and {_LABEL}."
        )
    if sorted(fields) != [_LABEL, _TEXT]:
        raise SetupError(
            f"dataset.prompt needs {_TEXT} and {_LABEL}, each once, as in "
            f"'{_TEXT} It was {_LABEL}.'"
        )
    if not is_masked and fields[0] == _LABEL:
        raise SetupError(
            f"A causal model sees only what stands before {_LABEL}, so dataset.prompt needs "
            f"{_TEXT} there."
        )


def _mask_token(template: str, tokenizer: Tokenizer) -> int:
    token = tokenizer.mask_token
    if token is None:
        raise SetupError("dataset.prompt needs a mask for this model, and its tokenizer has none.")
    mask = tokenizer.spelling(token)
    if tokenizer.whole(template.replace(_LABEL, mask)).ids.count(token) != 1:
        raise SetupError(
            f"dataset.prompt must give the model one mask, at {_LABEL}. Leave {mask} out, and set "
            f"{_LABEL} apart from other words."
        )
    return token


def _word_of_each(classes: Sequence[str], label_words: Mapping[Any, Any]) -> list[str]:
    words: dict[str, str] = {}
    for key, word in label_words.items():
        name = _class_named(str(key), classes)
        if name in words:
            raise SetupError(f"dataset.label_words gives the class {name} two words.")
        if type(word) not in (str, int) or not str(word).strip():
            raise SetupError(
                f"dataset.label_words needs a word for the class {name}, not {word!r}. Put words "
                "such as true and no in quotes."
            )
        words[name] = str(word)
    if lacking := [name for name in classes if name not in words]:
        raise SetupError(f"dataset.label_words has no word for the class {listing(lacking)}.")
    return [words[name] for name in classes]


def _class_named(key: str, classes: Sequence[str]) -> str:
    """A key may have been read as a number or a flag, and so have lost its spelling."""
    if key in classes:
        return key
    spellings = _FLAGS.get(key.casefold(), ())
    alike = [it for it in classes if it.casefold() in spellings or _are_one_number(it, key)]
    if len(alike) != 1:
        raise SetupError(
            f"dataset.label_words has a word for {key}, which is no class. The classes are "
            f"{listing(classes, most=12)}."
        )
    return alike[0]


def _are_one_number(first: str, second: str) -> bool:
    try:
        return float(first) == float(second)
    except ValueError:
        return False


def _token_of(word: str, context: str, tokenizer: Tokenizer) -> int:
    """As it is behind the `context`, where it may take in the space before it."""
    front = tokenizer.running_text(context.removesuffix(" ")).tolist()
    whole = tokenizer.running_text(context + word).tolist()
    if whole[: len(front)] != front:
        raise SetupError(
            f"The label word {word!r} merges with what stands before it. Put a space before "
            f"{_LABEL} in dataset.prompt."
        )
    tokens = whole[len(front) :]
    spelled = [tokenizer.spelling(token) for token in tokens]
    if len(tokens) != 1:
        raise SetupError(
            f"The label word {word!r} is {len(tokens)} tokens in this prompt: {spelled}. Choose a "
            "word of one token in dataset.label_words."
        )
    if tokens[0] in tokenizer.special_tokens:
        raise SetupError(
            f"The tokenizer does not know {word!r} as a word, and gives {spelled[0]}. Choose "
            "another in dataset.label_words."
        )
    return tokens[0]
