"""Writing a file so that a reader, or a crash, never meets half of it."""

import functools
import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds conf/ inside the package, and a checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
# How the path of data that was given in memory begins. Its name follows.
MEMORY_FOLDER = re.compile(r"(\w:)?[/\\]<memory>[/\\]\w+[/\\]")


@functools.cache
def choices_of(group: str) -> frozenset[str]:
    """The names of our own files in a group of the config."""
    return frozenset(path.stem for path in (CONF / group).glob("*.yaml"))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def digest_of_file(path: Path) -> str:
    """It is read again only if it has changed."""
    status = path.stat()
    return _digest(path, status.st_size, status.st_ctime_ns)


def digest_of_files(paths: Iterable[Path], besides: bytes) -> str:
    return hashlib.sha256("".join(map(digest_of_file, paths)).encode() + besides).hexdigest()[:16]


@functools.lru_cache(maxsize=2**16)
def _digest(path: Path, *state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
