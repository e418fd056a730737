"""Loading a folder of images. A cache of the decoded pixels saves time, and may be lost."""

import contextlib
import dataclasses
import hashlib
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fa_runner.data.holdout import AUTOMATIC, INDEPENDENT, Holdout, row_digests
from fa_runner.data.images.decode import ImageFiles, read_small, survey
from fa_runner.data.images.find import find_classes, omissions, read_tree
from fa_runner.data.images.processor import Processor
from fa_runner.data.outlines import outlines_of
from fa_runner.data.source import InMemory, Samples, Source, Streamed, gather, require_room
from fa_runner.errors import SetupError
from fa_runner.files import replacing
from fa_runner.options import ImageSize, NotNegative


def folder(
    path: str,
    data_dir: str,
    *,
    image_size: ImageSize | None = None,
    channels: Literal[1, 3] | None = None,
    memory_limit_mb: NotNegative = 4096,
    workers: Annotated[int, Field(ge=0, le=256)] = 2,
    splits: Any = None,
    holdout: Holdout = Holdout(),  # noqa: B008
    max_bytes: float = math.inf,
    processor: Processor | None = None,
) -> Source:
    """With a `processor`, the samples are what it gives."""
    if not Path(path).is_dir():
        raise SetupError(f"dataset.path={path} is not a folder.")
    root = read_tree(Path(path))
    cache_dir = Path(data_dir) / "cache"
    found = find_classes(root, splits)
    classes = sorted(found["train"])
    paths = {}
    labels = {}
    for split, images in found.items():
        paths[split] = [path for name in classes for path in images.get(name, ())]
        labels[split] = torch.tensor(
            [at for at, name in enumerate(classes) for _ in images.get(name, ())]
        )
    every = [path for listed in paths.values() for path in listed]
    sizes = {split: len(listed) for split, listed in paths.items()}
    for split, rows in holdout.kept_rows(sizes, labels["train"]).items():
        paths[split] = [paths[split][row] for row in rows.tolist()]
        labels[split] = labels[split][rows]
    used = [path for listed in paths.values() for path in listed]
    form, notes = survey([p for listed in found["train"].values() for p in listed])
    size = (image_size, image_size) if image_size else form.size
    form = dataclasses.replace(form, size=size, channels=channels or form.channels)

    def parts(through: Processor | None) -> dict[str, Samples]:
        needed = len(used) * (4 * math.prod(through.shape) if through else form.bytes)
        fits = needed <= memory_limit_mb * 2**20
        if fits:
            what = f"Holding {path} in memory, which dataset.memory_limit_mb=0 avoids,"
            require_room(needed, max_bytes, what)
        files = {s: ImageFiles(paths[s], labels[s].tolist(), form, through) for s in labels}
        if fits:
            return {s: _in_memory(files[s], labels[s], cache_dir) for s in labels}
        return {s: _streamed(files[s], labels[s], cache_dir, workers) for s in labels}

    depth, *sides = processor.shape if processor else (form.channels, *size)
    described = f"{len(used):,} images of {sides[0]}×{sides[1]}×{depth}"
    notes = [described, *notes, *omissions(root, every)]
    groups = None
    if holdout.group not in (AUTOMATIC, INDEPENDENT):
        groups = {s: _groups(listed, root.path, str(holdout.group)) for s, listed in paths.items()}
    # The data is the same under every processor, so that their models share a table.
    digest = gather(parts(None), classes, path).content() if processor else None
    return gather(
        parts(processor),
        classes,
        str(root.path),
        notes=notes,
        encoding={"deep": form.deep},
        groups=groups,
        digest=digest,
        prepared_from=(form.channels, *size) if processor else None,
    )


def _in_memory(files: ImageFiles, targets: Tensor, cache_dir: Path) -> InMemory:
    images = decoded(files, cache_dir)
    return InMemory(images, targets, originals=row_digests(file_digests(files, cache_dir)))


def _streamed(files: ImageFiles, targets: Tensor, cache_dir: Path, workers: int) -> Streamed:
    digests = file_digests(files, cache_dir)
    identity = hashlib.sha256(files.description + digests.numpy().tobytes())
    originals = row_digests(digests)
    known = originals, _thumbnails(files, cache_dir), "files"
    return Streamed(files, identity.digest(), workers, targets, *known, originals=originals)


def _thumbnails(files: ImageFiles, cache_dir: Path) -> Tensor:
    def read_all() -> Tensor:
        return torch.cat([outlines_of(read_small(path, files.form)[None]) for path in files.paths])

    return _cached(cache_dir / f"thumbnails-{_state(files)}.pt", read_all)


def _groups(paths: list[Path], root: Path, pattern: str) -> np.ndarray:
    """What a regular expression finds in each file's path below the root."""
    try:
        found = [re.search(pattern, path.relative_to(root).as_posix()) for path in paths]
    except re.error as error:
        raise SetupError(f"dataset.group={pattern} is no regular expression: {error}.") from None
    if None in found:
        raise SetupError(f"dataset.group={pattern} finds nothing in {paths[found.index(None)]}.")
    return np.array([match[match.lastindex or 0] for match in found if match])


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
    digest = hashlib.sha256(files.description)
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
