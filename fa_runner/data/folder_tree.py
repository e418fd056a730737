"""One walk over a folder, in which no link loses or repeats images unnoticed."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fa_runner.data.images import SUFFIXES
from fa_runner.errors import SetupError, listing


@dataclass(eq=False)
class Tree:
    path: Path
    own_images: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)
    folders: list["Tree"] = field(default_factory=list)
    count: int = 0  # of the images in it, at any depth

    @property
    def name(self) -> str:
        # macOS and Linux spell the same accent with different code points.
        return unicodedata.normalize("NFC", self.path.name)

    @property
    def filled(self) -> list["Tree"]:
        """The subfolders that hold images."""
        return [folder for folder in self.folders if folder.count]

    def walk(self) -> Iterator["Tree"]:
        yield self
        for folder in self.folders:
            yield from folder.walk()

    def images(self) -> list[Path]:
        return [path for folder in self.walk() for path in folder.own_images]


def read_tree(path: Path, above: tuple[Path, ...] = ()) -> Tree:
    tree, real = Tree(path), path.resolve()
    if any(real == earlier or real in earlier.parents for earlier in above):
        raise SetupError(f"The link {path} leads back to {real}, in a loop. Remove it.")
    try:
        with os.scandir(path) as found:
            entries = sorted((e for e in found if _visible(e.name)), key=lambda e: e.name)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    for entry in entries:
        place = Path(entry.path)
        if entry.is_symlink() and not os.path.exists(place):  # noqa: PTH110
            raise SetupError(
                f"The link {place} leads to {place.readlink()}, which is not there. "
                "Restore or remove it."
            )
        if entry.is_dir():
            tree.folders.append(read_tree(place, (*above, real)))
        else:
            is_image = place.suffix.lower() in SUFFIXES
            (tree.own_images if is_image else tree.other_files).append(place)
    tree.count = len(tree.own_images) + sum(folder.count for folder in tree.folders)
    return tree


def omissions(root: Tree, used: list[Path]) -> list[str]:
    """Notes on what is under `root` and not used, and on what is used twice."""
    taken, notes = set(used), []
    unused = Counter(f.path for f in root.walk() for path in f.own_images if path not in taken)
    if unused:
        places = listing(map(str, unused))
        notes.append(f"Left out: {unused.total()} images that are in no class, in {places}")
    others = Counter(p.suffix.lower() or p.name for f in root.walk() for p in f.other_files)
    if others:
        kinds = listing(f"{count} {suffix}" for suffix, count in others.most_common())
        notes.append(f"Left out: files that are not read as images ({kinds})")
    if empty := [str(e.path) for f in root.walk() if f.count for e in f.folders if not e.count]:
        notes.append(f"Left out: folders with no image, {listing(empty)}")
    first: dict[tuple[int, int], Path] = {}
    twins = []
    for path in used:
        status = path.stat()
        if status.st_ino and first.setdefault((status.st_dev, status.st_ino), path) != path:
            twins.append(f"{path} is {first[status.st_dev, status.st_ino]}")
    if twins:
        notes.append(f"Links make {len(twins)} images count more than once: {twins[0]}")
    return notes


def _visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "@eaDir"))
