"""`dataset=npz`: finding each split's arrays in an archive, and checking them."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fa_runner.data import source
from fa_runner.data.holdout import AUTOMATIC, INDEPENDENT, Holdout, names_a_group
from fa_runner.data.in_memory import held_at, is_in_memory
from fa_runner.data.targets import (
    InputForm,
    are_whole,
    encode_targets,
    require_finite,
    vocabulary_size,
)
from fa_runner.data.tokens import under_mask, with_vocabulary
from fa_runner.data.transforms import has_channels_first, narrowed
from fa_runner.errors import SetupError, first_line, listing, require_choice, suggestion

_ROLES = {
    **dict.fromkeys(["x", "images", "inputs", "features", "data"], "x"),
    **dict.fromkeys(["y", "labels", "targets", "target"], "y"),
}
# These count only where no name above takes the role.
_SPARE_ROLES = {**dict.fromkeys(["image", "input", "feature", "tokens"], "x"), "label": "y"}
_MASK_NAMES = ("attention_mask", "mask")
_EXAMPLE = "dataset.splits='{train:[inputs,targets],test:[…,…]}'"
_HEADER = 128  # bytes before each array of an archive
_SMALLEST_SET = 160  # bytes; anything smaller is a header and a number, such as test_size
_COPIES = 3  # as read, as converted, and for the training set's statistics


class Named(NamedTuple):
    key: str
    values: np.ndarray


def read_archive(
    path: str, splits: Mapping[str, Any] | None, group: str, max_bytes: float
) -> tuple[list[dict[str, Named]], list[str]]:
    """The inputs, the targets, and any groups and masks, by split; and the other arrays' names."""
    with _opened(path) as (sizes, read):
        keys = _guessed(sizes, path) if splits is None else _given(splits, sizes, path)
        keys |= _group_keys(sizes, keys, group, path) | _mask_keys(sizes)
        source.require_room(_COPIES * sum(sizes[key] for key in keys.values()), max_bytes, path)
        arrays = {meaning: Named(key, _array(read, key, path)) for meaning, key in keys.items()}
    found = [{s: arrays[r, s] for s in source.SPLITS if (r, s) in arrays} for r in "xygm"]
    return found, [key for key in sizes if key not in keys.values()]


@contextmanager
def _opened(path: str) -> Iterator[tuple[dict[str, int], Callable[[str], Any]]]:
    """The bytes of each array as it is stored, and the function that reads one."""
    if is_in_memory(path):
        held = held_at(path)
        sizes = {key: _HEADER + array.nbytes for key, array in held.items()}
        yield sizes, lambda key: np.copy(held[key])
        return
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:  # noqa: PTH123
            members = archive.zip.infolist() if archive.zip else []
            sizes = {it.filename.removesuffix(".npy"): it.file_size for it in members}
            yield sizes, archive.__getitem__
    except SetupError:
        raise
    except OSError as error:
        raise SetupError(f"Cannot read dataset.path={path}: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise SetupError(
            f"{path} is not a whole .npz archive ({first_line(error)}). Write it with numpy.savez."
        ) from None


def _array(read: Callable[[str], Any], key: str, path: str) -> np.ndarray:
    try:
        array = np.asarray(read(key))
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
    for split, pair in source.named_by_user(splits, _EXAMPLE).items():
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
    hinted = (source.split_named(key) for key, size in sizes.items() if size > _SMALLEST_SET)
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
        words = source.words_of(key.replace("input_ids", "input"))
        split = source.split_named(key)
        roles = [known[word] for word in words if word in known]
        if len(roles) == 1 and len(words) == 1 + bool(split):
            first = keys.setdefault((roles[0], split or "train"), key)
            if first != key:
                raise SetupError(f"{path}: {first} and {key} mean the same. Set {_EXAMPLE}.")
    return keys


def _without_split(key: str) -> str:
    return "_".join(word for word in source.words_of(key) if not source.split_named(word))


def _mask_keys(sizes: dict[str, int]) -> dict[tuple[str, str], str]:
    masks = (key for key in sizes if _without_split(key).removesuffix("s") in _MASK_NAMES)
    return {("m", source.split_named(key) or "train"): key for key in masks}


def _group_keys(
    sizes: dict[str, int], taken: dict[tuple[str, str], str], group: str, path: str
) -> dict[tuple[str, str], str]:
    """An array such as `subject_id`, or one for each split, such as `groups_train`."""
    found: dict[str, dict[tuple[str, str], str]] = {}
    for key in (key for key in sizes if key not in taken.values() and group != INDEPENDENT):
        name = _without_split(key)
        is_likely = (names_a_group(name) and name != "token_type_ids") or name in (
            "group",
            "groups",
        )
        if is_likely if group == AUTOMATIC else group.lower() in (name, key.lower()):
            found.setdefault(name, {})["g", source.split_named(key) or "train"] = key
    wanted = {("g", split) for _, split in taken}
    whole = [keys for keys in found.values() if keys.keys() == wanted]
    if len(whole) == len(found) == 1 or not (found or group not in (AUTOMATIC, INDEPENDENT)):
        return whole[0] if whole else {}
    raise SetupError(
        f"{path}: dataset.group must name one array that each split has, as `groups` does for "
        f"groups_train and groups_test, or be none. The arrays are {listing(sizes, most=12)}."
    )


_LAYOUTS = ("auto", "channels_first", "channels_last", "sequence", "tokens")
# Between the typical inputs of two splits
_NOTED_RATIO = 4
_REFUSED_RATIO = 30


def npz(
    path: str,
    *,
    task: str = "auto",
    layout: str = "auto",
    splits: Mapping[str, Any] | None = None,
    ignore_label: int | None = None,
    vocabulary: Annotated[int, Field(ge=2, le=2**22)] | None = None,
    holdout: Holdout = Holdout(),  # noqa: B008
    max_bytes: float = math.inf,
    model_reads: Sequence[str] = (),
    model_vocabulary: int | None = None,
) -> source.Source:
    """`model_reads` has the layouts that the model implies: "tokens", "sequence" or neither."""
    require_choice("dataset.layout", layout, _LAYOUTS)
    (xs, ys, named, masks), unused = read_archive(path, splits, str(holdout.group), max_bytes)
    for split in xs:
        _require_alike(xs[split], ys[split], xs["train"], path)
    x = xs["train"].values
    y = ys["train"].values
    is_masked = any("attention" in mask.key.lower() for mask in masks.values())
    if (vocabulary or model_vocabulary or is_masked) and layout == "auto":
        layout = "tokens"
    if task == "positions":
        layout = _sequence_layout(x, y, layout, path)
    form = _form(x, layout)
    if layout != "tokens":
        unused = unused + [mask.key for mask in masks.values()]
        masks = {}
    elif masks and (lacking := xs.keys() - masks.keys()):
        raise SetupError(f"{path} has a mask for some splits, but none for {listing(lacking)}.")
    notes = [f"Left out: the arrays {listing(unused, most=8)}"] if unused else []
    labels = {split: array.values for split, array in ys.items()}
    for split, mask in masks.items() if y.shape == x.shape and are_whole(y) else ():
        labels[split] = under_mask(labels[split], mask.values, path)
    reads = [*model_reads, "tokens"] if layout == "tokens" else model_reads
    targets = encode_targets(labels, task, path, ignore_label, InputForm(*form, reads))
    if targets.per_position:
        layout = _sequence_layout(x, y, layout, path)
    inputs = {s: _inputs(x.values, layout, f"{path}: {x.key}") for s, x in xs.items()}
    inputs = narrowed(inputs) if inputs["train"].dtype == torch.float64 else inputs
    for split, mask in masks.items():
        inputs[split] = torch.from_numpy(under_mask(inputs[split].numpy(), mask.values, path))
    groups = {split: _group_names(array, xs[split], path) for split, array in named.items()}
    for split, rows in targets.rows.items():
        inputs[split] = inputs[split][rows]
        groups |= {split: groups[split][rows]} if groups else {}
    every = np.concatenate(list(groups.values())) if groups else np.empty(0)
    if holdout.group == AUTOMATIC and len(np.unique(every)) == len(every):
        groups = {}
    used = None
    if layout == "tokens":
        real = (part[part != source.IGNORED] if masks else part for part in inputs.values())
        used = vocabulary_size((part.numpy() for part in real), path)
        notes.append(f"The inputs are tokens from 0 to {used - 1}.")
    else:
        notes += _compare_scales(xs, path, named=splits is not None)
    if vocabulary and (used or math.inf) > vocabulary:
        raise SetupError(f"{path}: dataset.vocabulary={vocabulary} needs tokens below that number.")
    found = source.gather(
        {split: source.InMemory(inputs[split], targets.values[split]) for split in inputs},
        targets.classes,
        path,
        notes=notes + targets.notes,
        vocabulary=used,
        padded=bool(masks),
        target_shape=targets.shape,
        per_position=targets.per_position,
        groups=groups or None,
    )
    return with_vocabulary(found, vocabulary) if vocabulary else found


def _form(x: np.ndarray, layout: str) -> tuple[str | None, int]:
    """What the inputs may be besides feature vectors, and their length."""
    if x.ndim == 2 and x.dtype.kind in "iu" and layout in ("auto", "tokens"):
        return "tokens", x.shape[1]
    if x.ndim == 3 and (layout == "sequence" or (layout == "auto" and x.dtype != np.uint8)):
        return "sequence", x.shape[1]
    return "images" if x.ndim > 2 else None, 0


def _group_names(groups: Named, inputs: Named, path: str) -> np.ndarray:
    if groups.values.size != len(inputs.values):
        raise SetupError(
            f"{path}: {groups.key} does not name a group for each sample of {inputs.key}. "
            "Set dataset.group to another array, or to none."
        )
    return groups.values.ravel()


def _require_alike(inputs: Named, targets: Named, train: Named, path: str) -> None:
    x = inputs.values
    y = targets.values
    first = train.values
    if len(x) != len(y):
        raise SetupError(
            f"{path}: {inputs.key} has {len(x)} samples, but {targets.key} has {len(y)}."
        )
    if x.shape[1:] != first.shape[1:]:
        raise SetupError(f"{path}: {inputs.key} is {x.shape}, but {train.key} is {first.shape}.")
    if x.ndim > 2 and (x.dtype == np.uint8) != (first.dtype == np.uint8):
        raise SetupError(
            f"{path}: {inputs.key} is {x.dtype}, but {train.key} is {first.dtype}, so their "
            "scales may differ. Save them alike."
        )


def _compare_scales(inputs: dict[str, Named], path: str, named: bool) -> list[str]:
    sizes = {}
    for split, array in inputs.items():
        sample = array.values[:: max(1, array.values.size // 2**20)].astype(np.float64)
        sizes[split] = float(np.median(np.abs(sample[sample != 0]))) if sample.any() else math.nan
    notes = []
    for split, size in sizes.items():
        ratio = max(size / sizes["train"], sizes["train"] / size)
        found = (
            f"{inputs[split].key} holds values of about {size:.3g}, but {inputs['train'].key} of "
            f"about {sizes['train']:.3g}, so their scales may differ."
        )
        if ratio > _REFUSED_RATIO and not named:
            raise SetupError(
                f"{path}: {found} Save them alike or, if that is meant, name the arrays with "
                "dataset.splits."
            )
        if ratio > _NOTED_RATIO:
            notes.append(found)
    return notes


def _sequence_layout(x: np.ndarray, y: np.ndarray, layout: str, path: str) -> str:
    if x.ndim not in (2, 3) or x.shape[:2] != y.shape[:2]:
        raise SetupError(
            f"{path}: a target for each position needs inputs of the shape (samples, positions) or "
            f"(samples, positions, features) and targets that begin alike; not {x.shape} and "
            f"{y.shape}."
        )
    return layout if layout != "auto" else "tokens" if x.ndim == 2 else "sequence"


def _inputs(values: np.ndarray, layout: str, what: str) -> Tensor:
    if values.dtype.kind not in "biuf" or values.ndim > 4:
        raise SetupError(
            f"{what} is {values.dtype} of shape {values.shape}. "
            "Inputs must be numbers: feature vectors, sequences or images."
        )
    if layout == "tokens":
        if values.ndim != 2 or not are_whole(values):
            raise SetupError(f"{what} must be whole numbers of the shape (samples, positions).")
        return torch.from_numpy(values.astype(np.int64, order="C"))
    is_image = values.ndim == 4 or (values.ndim == 3 and layout != "sequence")
    if not (values.dtype == np.uint8 and is_image):
        values = values.astype(np.result_type(values.dtype, np.float32), copy=False)
        values = values.astype(np.float64) if values.dtype.itemsize > 8 else values
    require_finite(values, f"{what}: the inputs")
    if values.ndim == 1 or (values.ndim == 3 and is_image):
        values = values[..., None]
    elif values.ndim == 4 and _channels_first(values.shape, layout, what):
        values = np.moveaxis(values, 1, -1)
    return torch.from_numpy(np.require(values, requirements=("C", "W")))


def _channels_first(shape: tuple[int, ...], layout: str, what: str) -> bool:
    if layout in ("channels_first", "channels_last"):
        return layout == "channels_first"
    if (first := has_channels_first(shape[1:])) is None:
        raise SetupError(
            f"{what} has the shape {shape}, in which the channels could come first or last. "
            "Set dataset.layout=channels_first or dataset.layout=channels_last."
        )
    return first
