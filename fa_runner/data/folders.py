"""Images in one folder per class."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch

from fa_runner.data import image_cache
from fa_runner.data.folder_layout import find_classes
from fa_runner.data.folder_tree import omissions, read_tree
from fa_runner.data.images import ImageFiles, survey
from fa_runner.data.limits import require_room
from fa_runner.data.samples import InMemory, Samples, Source, Streamed, gather
from fa_runner.errors import SetupError


def folder(
    path: str,
    data_dir: str,
    *,
    image_size: int | None = None,
    channels: int | None = None,
    memory_limit_mb: float = 4096,
    workers: int = 2,
    splits: Any = None,
    max_bytes: float = math.inf,
) -> Source:
    if not Path(path).is_dir():
        raise SetupError(f"dataset.path={path} is not a folder.")
    root, cache_dir = read_tree(Path(path)), Path(data_dir) / "cache"
    found = find_classes(root, splits)
    classes = sorted(found["train"])
    paths = {s: [p for name in sorted(images) for p in images[name]] for s, images in found.items()}
    used = [path for listed in paths.values() for path in listed]
    form, notes = survey([p for listed in found["train"].values() for p in listed])
    size = (image_size, image_size) if image_size else form.size
    form = dataclasses.replace(form, size=size, channels=channels or form.channels)
    fits = len(used) * form.bytes <= memory_limit_mb * 2**20
    if fits:
        what = f"Holding {path} in memory, which dataset.memory_limit_mb=0 avoids,"
        require_room(len(used) * form.bytes, max_bytes, what)

    parts: dict[str, Samples] = {}
    for split, images in found.items():
        labels = [label for label, name in enumerate(classes) for _ in images.get(name, ())]
        files = ImageFiles(paths[split], labels, form)
        if fits:
            parts[split] = InMemory(image_cache.decoded(files, cache_dir), torch.tensor(labels))
        else:
            former = None if form.deep else image_cache.former_digest(files)
            identity = image_cache.content_digest(files, cache_dir)
            parts[split] = Streamed(files, identity, workers, former_identity=former)
    counts = ", ".join(f"{split} {len(listed):,}" for split, listed in paths.items())
    described = f"Images of {size[0]}×{size[1]}×{form.channels}: {counts}"
    notes = [described, *notes, *omissions(root, used)]
    return gather(parts, classes, str(root.path), notes=notes, encoding={"deep": form.deep})
