"""Finding each split's inputs and targets among the arrays of an .npz file."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from fa_runner.data.holdout import AUTOMATIC, INDEPENDENT, names_a_group
from fa_runner.data.limits import require_room
from fa_runner.data.split_names import SPLITS, named_by_user, split_named, words_of
from fa_runner.errors import SetupError, first_line, listing, suggestion

_ROLES = {
    **dict.fromkeys(["x", "images", "inputs", "features", "data"], "x"),
    **dict.fromkeys(["y", "labels", "targets", "target"], "y"),
}
# These count only where no name above takes the role.
_SPARE_ROLES = {**dict.fromkeys(["image", "input", "feature", "tokens"], "x"), "label": "y"}
_EXAMPLE = "dataset.splits='{train:[inputs,targets],test:[…,…]}'"
_SMALLEST_SET = 160  # bytes; anything smaller is a header and a number, such as test_size
_COPIES = 3  # as read, as converted, and for the training set's statistics


class Named(NamedTuple):
    key: str
    values: np.ndarray


def read_archive(
    path: str, splits: Mapping[str, Any] | None, group: str, max_bytes: float
) -> tuple[dict[str, Named], dict[str, Named], dict[str, Named], list[str]]:
    """The inputs, the targets and any groups by split, and a note on the other arrays."""
    with _opened(path) as archive:
        sizes = {i.filename.removesuffix(".npy"): i.file_size for i in archive.zip.infolist()}
        keys = _guessed(sizes, path) if splits is None else _given(splits, sizes, path)
        keys |= _group_keys(sizes, keys, group, path)
        require_room(_COPIES * sum(sizes[key] for key in keys.values()), max_bytes, path)
        arrays = {meaning: Named(key, _array(archive, key, path)) for meaning, key in keys.items()}
    inputs, targets, groups = ({s: arrays[r, s] for s in SPLITS if (r, s) in arrays} for r in "xyg")
    unused = [key for key in sizes if key not in keys.values()]
    notes = [f"Left out: the arrays {listing(unused, most=8)}"] if unused else []
    return inputs, targets, groups, notes


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:  # noqa: PTH123
            yield archive
    except SetupError:
        raise
    except OSError as error:
        raise SetupError(f"Cannot read dataset.path={path}: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise SetupError(
            f"{path} is not a whole .npz archive ({first_line(error)}). Write it with numpy.savez."
        ) from None


def _array(archive: Any, key: str, path: str) -> np.ndarray:
    try:
        array = np.asarray(archive[key])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise SetupError(
            f"{path}: {key} holds Python objects, which are never unpickled. "
            "Save it as numbers, or as text with .astype(str)."
        ) from None
    if array.ndim == 0 or array.size == 0:
        raise SetupError(f"{path}: {key} is empty.")
    return array


def _given(
    splits: Mapping[str, Any], sizes: dict[str, int], path: str
) -> dict[tuple[str, str], str]:
    keys = {}
    for split, pair in named_by_user(splits, _EXAMPLE).items():
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise SetupError(f"Each split needs the names of two arrays, as in {_EXAMPLE}.")
        for role, key in zip("xy", map(str, pair), strict=True):
            if key not in sizes:
                raise SetupError(f"{path} has no array '{key}'. {suggestion(key, sizes)}")
            keys[role, split] = key
    return keys


def _guessed(sizes: dict[str, int], path: str) -> dict[tuple[str, str], str]:
    keys = _by_meaning(sizes, _SPARE_ROLES, path) | _by_meaning(sizes, _ROLES, path)
    # A key such as x_test_clean shows that there is meant to be a test set.
    hinted = (split_named(key) for key, size in sizes.items() if size > _SMALLEST_SET)
    splits = {"train", *filter(None, hinted), *(split for _, split in keys)}
    if missing := sorted(f"{r}_{s}" for s in splits for r in "xy" if (r, s) not in keys):
        raise SetupError(
            f"{path} has no {' or '.join(missing)}; its keys are {listing(sizes, most=8)}. "
            f"Use x_train, y_train, x_test and y_test, or just x and y; or set {_EXAMPLE}."
        )
    return keys


def _by_meaning(
    sizes: dict[str, int], known: dict[str, str], path: str
) -> dict[tuple[str, str], str]:
    keys: dict[tuple[str, str], str] = {}
    for key in sizes:
        words, split = words_of(key), split_named(key)
        roles = [known[word] for word in words if word in known]
        if len(roles) == 1 and len(words) == 1 + bool(split):
            first = keys.setdefault((roles[0], split or "train"), key)
            if first != key:
                raise SetupError(f"{path}: {first} and {key} mean the same. Set {_EXAMPLE}.")
    return keys


def _group_keys(
    sizes: dict[str, int], taken: dict[tuple[str, str], str], group: str, path: str
) -> dict[tuple[str, str], str]:
    """An array such as `subject_id`, or one for each split, such as `groups_train`."""
    found: dict[str, dict[tuple[str, str], str]] = {}
    for key in (key for key in sizes if key not in taken.values() and group != INDEPENDENT):
        name = "_".join(word for word in words_of(key) if not split_named(word))
        is_likely = names_a_group(name) or name in ("group", "groups")
        if is_likely if group == AUTOMATIC else group.lower() in (name, key.lower()):
            found.setdefault(name, {})["g", split_named(key) or "train"] = key
    wanted = {("g", split) for _, split in taken}
    whole = [keys for keys in found.values() if keys.keys() == wanted]
    if len(whole) == len(found) == 1 or not (found or group not in (AUTOMATIC, INDEPENDENT)):
        return whole[0] if whole else {}
    raise SetupError(
        f"{path}: dataset.group must name one array that each split has, as `groups` does for "
        f"groups_train and groups_test, or be none. The arrays are {listing(sizes, most=12)}."
    )
