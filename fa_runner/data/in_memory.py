"""Arrays and frames that were handed over in Python. The loaders of files read them by a path."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fa_runner.errors import SetupError
from fa_runner.files import MEMORY_FOLDER

_held: dict[str, Any] = {}


def path_for(digest: str, name: str) -> str:
    return str(Path("/<memory>", digest, name).absolute())


def is_in_memory(path: str) -> bool:
    return bool(MEMORY_FOLDER.match(path))


def held_at(path: str) -> Any:
    if path not in _held:
        raise SetupError(
            "The run's data was given to fa_runner.compare, and no file has it. Repeat that "
            "call, or save the data and give its file as dataset.path."
        )
    return _held[path]


@contextmanager
def holding(by_path: Mapping[str, Any]) -> Iterator[None]:
    _held.update(by_path)
    try:
        yield
    finally:
        for path in by_path:
            del _held[path]
