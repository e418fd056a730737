"""Walking a folder of images, and telling its splits from its classes."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fa_runner.data.images.decode import SUFFIXES
from fa_runner.data.source import SPLITS, named_by_user, split_named
from fa_runner.errors import SetupError, listing, suggestion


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
    tree = Tree(path)
    real = path.resolve()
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
    taken = set(used)
    notes = []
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


_EXAMPLE = "dataset.splits='{train:FOLDER,test:FOLDER}'"
_SAY_WHICH = f"Name the splits with {_EXAMPLE}, or set dataset.splits=none if these are classes."


def find_classes(root: Tree, splits: Any) -> dict[str, dict[str, list[Path]]]:
    """The images of each class of each split."""
    if splits is None:
        places = _guessed(_unwrapped(root))
    elif splits in ("none", False):
        places = {"train": root}
    else:
        named = named_by_user(splits, _EXAMPLE).items()
        places = {split: _descend(root, str(name)) for split, name in named}
    train = _classes(_unwrapped(places.pop("train")))
    if len(train) < 2:
        raise SetupError(f"{root.path} needs a folder of images for each of two or more classes.")
    found = {"train": train}
    for split, place in places.items():
        inner = _unwrapped(place, train)
        if not _is_unlabelled(inner, train):
            found[split] = _classes(inner)
        elif listed := _listed_classes(place, train):
            found[split] = listed
        elif split == "test" and splits is None:
            continue
        else:
            raise SetupError(
                f"The images in {place.path} are in no folder of a training class, and no .txt or "
                ".csv file there lists each one's name and class. Sort them into class folders, or "
                f"leave the split out with {_EXAMPLE}."
            )
        if unknown := sorted(set(found[split]) - set(train)):
            raise SetupError(
                f"The class {listing(unknown)} is in the {split} set but not in the training "
                f"set: {found[split][unknown[0]][0].parent}. Rename or remove it, or leave "
                f"the split out with {_EXAMPLE}."
            )
    return found


def _unwrapped(tree: Tree, classes: Collection[str] = ()) -> Tree:
    """Past the single folders that an archive unpacks into."""
    while len(tree.filled) == 1 and tree.filled[0].filled and tree.filled[0].name not in classes:
        tree = tree.filled[0]
    return tree


def _descend(root: Tree, name: str) -> Tree:
    tree = root
    for part in Path(name).parts:
        if tree is root and part not in (folder.path.name for folder in root.folders):
            tree = _unwrapped(root)
        inside = {folder.path.name: folder for folder in tree.folders}
        if part not in inside:
            raise SetupError(f"{tree.path} has no folder '{part}'. {suggestion(part, inside)}")
        tree = inside[part]
    return tree


def _inner(tree: Tree) -> set[str]:
    return {folder.name for folder in _unwrapped(tree).filled}


def _is_unlabelled(tree: Tree, classes: Collection[str]) -> bool:
    """Loose images, or all in one folder such as "images" or "unknown"."""
    names = _inner(tree) | {folder.name for folder in tree.filled}
    return tree.count > 0 and len(tree.filled) < 2 and not names & set(classes)


def _listed_classes(tree: Tree, classes: Collection[str]) -> dict[str, list[Path]]:
    """From a file whose lines name an image and then its class, as Tiny ImageNet's does."""
    images = tree.images()
    others = (path for part in tree.walk() for path in part.other_files)
    for path in (path for path in others if path.suffix.lower() in (".txt", ".csv", ".tsv")):
        lines = path.read_text("utf-8-sig", errors="replace").replace('"', "").splitlines()
        rows = (re.split(r"\s*[\t,;]\s*" if re.search("[\t,;]", ln) else " ", ln) for ln in lines)
        named = {Path(row[0]).stem: row[1].strip() for row in rows if len(row) > 1}
        if all(named.get(image.stem) in classes for image in images):
            found: dict[str, list[Path]] = {}
            for image in images:
                found.setdefault(named[image.stem], []).append(image)
            return found
    return {}


def _guessed(root: Tree) -> dict[str, Tree]:
    entries = root.filled
    named = {entry: split for entry in entries if (split := split_named(entry.name))}
    # Among other classes, a folder named "train" that holds no classes is the class of trains.
    if not any(len(_inner(entry)) > 1 for entry in named):
        if len(named) == len(entries) and len(set(named.values())) > 1:
            raise SetupError(f"{entries[0].path} has no class folder with images. {_SAY_WHICH}")
        _refuse_repeated_subfolders(root)
        return {"train": root}
    # An empty "test" is more likely a copy that failed than a wish for no test set.
    named |= {entry: entry.name for entry in root.folders if entry.name in SPLITS}
    splits: dict[str, Tree] = {}
    for entry, split in named.items():
        if splits.setdefault(split, entry) is not entry:
            raise SetupError(
                f"Both {splits[split].path} and {entry.path} could be the {split} set. {_SAY_WHICH}"
            )
    if "train" not in splits:
        found = listing(entry.name for entry in splits.values())
        raise SetupError(f"{root.path} has {found} but no train folder. {_SAY_WHICH}")
    classes = _inner(splits["train"])
    confirmed = any(classes & _inner(entry) for entry in named if entry is not splits["train"])
    for entry in entries:
        if entry not in named and classes & _inner(entry):
            raise SetupError(f"{entry.path} looks like a split. {_SAY_WHICH}")
        if entry not in named and not confirmed:
            raise SetupError(
                f"{splits['train'].path} could be the training set, or a class beside "
                f"{entry.name}. {_SAY_WHICH}"
            )
    return splits


def _refuse_repeated_subfolders(root: Tree) -> None:
    counts = Counter(name for entry in root.filled for name in _inner(entry))
    shared = sorted(name for name, count in counts.items() if count == len(root.filled) > 1)
    if len(shared) > 1:
        raise SetupError(
            f"In {root.path}, {listing(entry.name for entry in root.filled)} each hold "
            f"{listing(shared)}, so either could be the classes. {_SAY_WHICH}"
        )


def _classes(tree: Tree) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for folder in tree.filled:
        found.setdefault(folder.name, []).extend(folder.images())
    if not found:
        raise SetupError(
            f"{tree.path} has no class folder with images ({' '.join(sorted(SUFFIXES))})."
        )
    return found
