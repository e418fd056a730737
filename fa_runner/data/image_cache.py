"""What takes a pass over every image file, kept until one of them changes.

The cache only saves time, so one that is absent, damaged or read-only is no error.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from fa_runner.data.images import ImageFiles
from fa_runner.errors import SetupError
from fa_runner.files import replacing


def decoded(files: ImageFiles, cache_dir: Path) -> Tensor:
    def decode() -> Tensor:
        first = files[0][0]
        images = first.new_empty(len(files), *first.shape)
        for index in range(len(files)):
            images[index] = files[index][0]
        return images

    return _cached(cache_dir / f"images-{_state(files)}.pt", decode)


def file_digests(files: ImageFiles, cache_dir: Path) -> Tensor:
    """A row of bytes for each file, which changes with its content and not with its place."""

    def read_all() -> Tensor:
        digests = bytearray()
        for path in files.paths:
            with _reading(path):
                digests += hashlib.sha256(path.read_bytes()).digest()
        return torch.frombuffer(digests, dtype=torch.uint8).view(len(files), -1).clone()

    return _cached(cache_dir / f"digests-{_state(files)}.pt", read_all)


def _state(files: ImageFiles) -> str:
    digest = hashlib.sha256(repr((files.form, files.labels)).encode())
    for path in files.paths:
        with _reading(path):
            status = path.stat()
        # A copy can keep the time of modification, but not the time of change.
        state = (str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        digest.update(repr(state).encode(errors="backslashreplace"))
    return digest.hexdigest()[:24]


def _cached(path: Path, compute: Callable[[], Tensor]) -> Tensor:
    with contextlib.suppress(Exception):
        stored = torch.load(path, weights_only=True)
        if _checksum(stored["values"]) == stored["checksum"]:
            return stored["values"]
    values = compute()
    with contextlib.suppress(OSError, RuntimeError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            torch.save({"values": values, "checksum": _checksum(values)}, file)
    return values


def _checksum(values: Tensor) -> str:
    digest = hashlib.sha256(repr((tuple(values.shape), values.dtype)).encode())
    digest.update(values.numpy().data)
    return digest.hexdigest()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Replace or remove it.") from None
