"""Images in one folder per class."""

import contextlib
import hashlib
import os
import unicodedata
from pathlib import Path

import torch

from fa_runner.data.images import SUFFIXES, ImageFiles, survey
from fa_runner.data.samples import InMemory, Samples, Source, Streamed, gather, split_named
from fa_runner.errors import SetupError, listing
from fa_runner.files import replacing


def folder(
    path: str,
    data_dir: str,
    *,
    image_size: int | None = None,
    channels: int | None = None,
    memory_limit_mb: float = 4096,
    workers: int = 2,
) -> Source:
    root = Path(path)
    if not root.is_dir():
        raise SetupError(f"dataset.path={path} is not a folder.")
    listed = {split: _list_classes(place) for split, place in _find_splits(root).items()}
    classes = sorted(listed["train"])
    if len(classes) < 2:
        raise SetupError(f"{root} needs a folder of images for each of two or more classes.")
    for split, found in listed.items():
        if strangers := sorted(set(found) - set(classes)):
            raise SetupError(
                f"The class {listing(strangers)} is in the {split} set but not in the training "
                f"set: {found[strangers[0]][0].parent}. Rename or remove it."
            )
    size, found_channels = survey([p for paths in listed["train"].values() for p in paths])
    size = (image_size, image_size) if image_size else size
    channels = channels or found_channels
    total = sum(len(paths) for found in listed.values() for paths in found.values())
    fits = total * size[0] * size[1] * channels <= memory_limit_mb * 2**20

    parts: dict[str, Samples] = {}
    for split, found in listed.items():
        paths = [p for name in sorted(found) for p in found[name]]
        labels = [label for label, name in enumerate(classes) for _ in found.get(name, ())]
        files = ImageFiles(paths, labels, size, channels)
        parts[split] = (
            _decoded(files, Path(data_dir) / "cache")
            if fits
            else Streamed(files, _identity(files, moved=True), workers)
        )
    return gather(parts, classes, str(root))


def _visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "@eaDir"))


def _subfolders(root: Path) -> list[Path]:
    return sorted(entry for entry in root.iterdir() if entry.is_dir() and _visible(entry.name))


def _find_splits(root: Path) -> dict[str, Path]:
    entries = _subfolders(root)
    named = {entry: split for entry in entries if (split := split_named(entry.name))}
    # Among other classes, a folder named "train" that holds only images is the class of trains.
    if not any(map(_subfolders, named)) and len(named) < max(2, len(entries)):
        return {"train": root}
    splits: dict[str, Path] = {}
    for entry, split in named.items():
        if splits.setdefault(split, entry) != entry:
            raise SetupError(f"Both {splits[split]} and {entry} could be the {split} set.")
    if "train" not in splits:
        raise SetupError(
            f"{root} has {listing(p.name for p in splits.values())} but no train folder."
        )
    classes = {entry.name for entry in _subfolders(splits["train"])}
    for entry in entries:
        if entry not in named and classes & {inner.name for inner in _subfolders(entry)}:
            raise SetupError(f"{entry} looks like a split. Name it val or test, or move it away.")
    return splits


def _list_classes(root: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for entry in _subfolders(root):
        paths = []
        for place, subfolders, names in os.walk(entry, followlinks=True):
            subfolders[:] = sorted(filter(_visible, subfolders))
            paths += [Path(place, name) for name in sorted(filter(_visible, names))]
        images = [path for path in paths if path.suffix.lower() in SUFFIXES]
        if images:
            # macOS and Linux spell the same accent with different code points.
            found.setdefault(unicodedata.normalize("NFC", entry.name), []).extend(images)
    if not found:
        raise SetupError(f"{root} has no class folder with images ({' '.join(sorted(SUFFIXES))}).")
    return found


def _identity(files: ImageFiles, moved: bool) -> bytes:
    """Changes with the files. If they may have been `moved`, places and times are left out."""
    digest = hashlib.sha256(repr((files.size, files.channels, files.labels)).encode())
    for path in files.paths:
        try:
            status = path.stat()
        except OSError as error:
            raise SetupError(
                f"Cannot read {path}: {error.strerror}. Replace or remove it."
            ) from None
        place = path.name if moved else (str(path), status.st_mtime_ns)
        digest.update(repr((place, status.st_size)).encode(errors="backslashreplace"))
    return digest.digest()


def _decoded(files: ImageFiles, cache_dir: Path) -> InMemory:
    cache = cache_dir / f"images-{_identity(files, moved=False).hex()[:24]}.pt"
    labels = torch.tensor(files.labels)
    # The cache only saves time, so one that is absent, damaged or read-only is no error.
    with contextlib.suppress(Exception):
        return InMemory(torch.load(cache, weights_only=True), labels)
    images = torch.empty(len(files), *files.size, files.channels, dtype=torch.uint8)
    for index in range(len(files)):
        images[index] = files[index][0]
    with contextlib.suppress(OSError, RuntimeError):
        cache_dir.mkdir(parents=True, exist_ok=True)
        with replacing(cache) as file:
            torch.save(images, file)
    return InMemory(images, labels)
