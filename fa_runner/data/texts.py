"""A text file, in which each character or token is the target of the one before it."""

import contextlib
import hashlib
import lzma
import math
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import torch
from bs4 import UnicodeDammit
from torch import Tensor
from torch.nn import functional as F

from fa_runner.data.holdout import Holdout
from fa_runner.data.source import IGNORED, InMemory, Source, gather, require_readable, require_room
from fa_runner.data.tokens import Reader, Tokenizer
from fa_runner.errors import SetupError, first_line, listing
from fa_runner.options import Count, Text

_BYTES_PER_CHARACTER = 32
_WITH_TOKENIZER = 200


def text(
    path: str,
    *,
    tokenizer: Text | None = None,
    context: Count = 32,
    encoding: Text = "auto",
    holdout: Holdout = Holdout(),  # noqa: B008
    fitted: Mapping[str, Any] | None = None,
    max_bytes: float = math.inf,
    reader: Reader = Reader(),  # noqa: B008
) -> Source:
    """Training, validation and test are three stretches of the text, in that order.

    `fitted` is the encoding of an earlier run, whose characters or tokenizer are kept.
    """
    growth = _WITH_TOKENIZER if tokenizer else _BYTES_PER_CHARACTER
    content, notes = read_text(path, encoding, growth, max_bytes)
    start: tuple[int, ...] = ()
    if tokenizer:
        own = Tokenizer.of(tokenizer, fitted, reader)
        start = own.start
        if context <= len(start):
            raise SetupError(f"dataset.context={context} leaves no room behind the start token.")
        tokens = _subset(own.running_text(content), holdout, context)
        names = own.names
        unit = "tokens"
        kept = own.for_encoding()
        digest = own.digest_with(tokens.numpy().tobytes())
    else:
        content = _subset(content, holdout, context)
        characters = (fitted or {}).get("characters") or "".join(sorted(set(content)))
        if len(characters) < 2:
            raise SetupError(f"{path} has fewer than two different characters.")
        tokens = tokens_of(content, characters, path)
        names = list(characters)
        unit = "characters"
        kept = {"characters": characters}
        digest = hashlib.sha256(content.encode()).digest()
    sizes = holdout.sizes(len(tokens), unit)
    if sizes["train"] <= context or min(sizes.values()) < 2:
        raise SetupError(
            f"{path} has {len(tokens)} {unit}, too few for three splits and "
            f"dataset.context={context}. Use a longer text or a shorter context."
        )
    stretches = tokens.split(list(sizes.values()))
    found = ", ".join(f"{split} {size:,}" for split, size in sizes.items())
    return gather(
        {s: _windows(part, context, start) for s, part in zip(sizes, stretches, strict=True)},
        names,
        path,
        notes=[*notes, f"{unit.capitalize()}, of {len(names):,} kinds: {found}"],
        vocabulary=len(names),
        per_position=True,
        encoding=kept,
        digest=digest,
        split="random",
    )


def _subset(text: Any, holdout: Holdout, context: int) -> Any:
    """Its beginning, if `subset` limits the windows."""
    if not holdout.subset:
        return text
    by_length = replace(holdout, subset=holdout.subset * context + 1)
    return text[: by_length.kept_sizes({"train": len(text) or 1})["train"]]


def tokens_of(content: str, characters: str, where: str) -> Tensor:
    """Each character's place in `characters`, which is sorted."""
    if unknown := sorted(set(content) - set(characters)):
        raise SetupError(
            f"{where} has {listing(map(repr, unknown), most=8)}, which the model's vocabulary "
            "lacks. Remove or replace them."
        )
    known, codes = (np.frombuffer(s.encode("utf-32-le"), "<u4") for s in (characters, content))
    return torch.from_numpy(np.searchsorted(known, codes).astype(np.int64, copy=False))


def _windows(tokens: Tensor, context: int, start: tuple[int, ...]) -> InMemory:
    """Every token but the first is a target once; the last window is padded.

    Each window begins with the `start` tokens, which have no target.
    """
    width = context - len(start)
    padding = (0, -(len(tokens) - 1) % width)
    inputs = F.pad(tokens[:-1], padding).view(-1, width)
    targets = F.pad(tokens[1:], padding, value=IGNORED).view(-1, width)
    front = torch.tensor(start, dtype=torch.int64).expand(len(inputs), -1)
    return InMemory(torch.cat([front, inputs], 1), F.pad(targets, (len(start), 0), value=IGNORED))


_UNMARKED = ("utf-8", "cp1252")  # the first that can decode the file is taken
_DAMAGED = (EOFError, ValueError, zipfile.BadZipFile, tarfile.TarError, lzma.LZMAError, zlib.error)


def read_text(path: str, encoding: Text, growth: int, max_bytes: float) -> tuple[str, list[str]]:
    """With \\n for every line end, and notes. `growth` is as for `require_readable`."""
    content = _unpacked(path, growth, max_bytes)
    notes = []
    try:
        text, used = _decoded(content, encoding)
    except UnicodeError:
        raise _not_text(path, encoding) from None
    except LookupError:
        raise SetupError(f"Unknown dataset.encoding {encoding!r}.") from None
    if "\0" in text:
        raise _not_text(path, encoding)
    if encoding == "auto" and used == "cp1252":
        notes.append("The file is not UTF-8, and is read as Windows-1252 (dataset.encoding).")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), notes


def _decoded(content: bytes, encoding: str) -> tuple[str, str | None]:
    """The text and its encoding. `auto` goes by a byte order mark, or else by `_UNMARKED`."""
    if encoding != "auto":
        return content.decode(encoding), encoding
    if not content:
        return "", None
    found = UnicodeDammit(content, user_encodings=_UNMARKED)
    text = found.unicode_markup or ""
    marked = found.detector.sniffed_encoding
    is_guess = found.original_encoding not in ([marked] if marked else _UNMARKED)
    if is_guess or (text and found.contains_replacement_characters):
        raise UnicodeError
    return text, found.original_encoding


def _not_text(path: str, encoding: str) -> SetupError:
    tried = "UTF-8, UTF-16 or Windows-1252" if encoding == "auto" else encoding
    return SetupError(f"{path} is not text in {tried}. Save it as UTF-8, or set dataset.encoding.")


def _unpacked(path: str, growth: int, max_bytes: float) -> bytes:
    require_readable(path, growth, max_bytes)
    chunks = []
    size = 0
    try:
        with _opened(path) as opened:
            while chunk := opened.read(2**22):
                chunks.append(chunk)
                size += len(chunk)
                require_room(size * growth, max_bytes, f"Even a part of {path}, once unpacked,")
    except SetupError:
        raise
    except (OSError, ImportError, *_DAMAGED) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise SetupError(f"Cannot read {path}: {cause}") from None
    return b"".join(chunks)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    """A file, which may be compressed, or the only one in an archive."""
    suffixes = Path(path.lower()).suffixes
    local = fsspec.filesystem("file")
    if suffixes[-1:] != [".zip"] and ".tar" not in suffixes[-2:]:
        with local.open(path, compression="infer") as file:
            yield file
        return
    with local.open(path) as packed:
        archive = fsspec.filesystem("zip" if suffixes[-1] == ".zip" else "tar", fo=packed)
        if len(names := archive.find("")) != 1:
            raise SetupError(f"{path} holds {len(names)} files. Unpack the one that is meant.")
        yield archive.open(names[0])
