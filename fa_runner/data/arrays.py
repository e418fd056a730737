"""A user's NumPy archive."""

import re
import zipfile
import zlib

import numpy as np
import torch
from torch import Tensor

from fa_runner.data.samples import InMemory, Source, gather, split_named
from fa_runner.data.targets import encode_targets, require_finite
from fa_runner.errors import SetupError, first_line, listing, require_choice

_ROLES = {
    **dict.fromkeys(["x", "images", "inputs", "features", "data"], "x"),
    **dict.fromkeys(["y", "labels", "targets", "target"], "y"),
}


def npz(path: str, *, task: str = "auto", layout: str = "auto") -> Source:
    require_choice(
        "dataset.layout", layout, ("auto", "channels_first", "channels_last", "sequence")
    )
    arrays = _read(path)
    splits = [split for split in ("train", "val", "test") if ("x", split) in arrays]
    targets, classes = encode_targets({s: arrays["y", s][1] for s in splits}, task, path)
    parts = {}
    for split in splits:
        (key, inputs), (target_key, _) = arrays["x", split], arrays["y", split]
        if len(inputs) != len(targets[split]):
            raise SetupError(
                f"{path}: {key} has {len(inputs)} samples, but {target_key} has "
                f"{len(targets[split])}."
            )
        train_key, train = arrays["x", "train"]
        if inputs.shape[1:] != train.shape[1:]:
            raise SetupError(f"{path}: {key} is {inputs.shape}, but {train_key} is {train.shape}.")
        if inputs.ndim > 2 and (inputs.dtype == np.uint8) != (train.dtype == np.uint8):
            raise SetupError(
                f"{path}: {key} is {inputs.dtype}, but {train_key} is {train.dtype}, so their "
                "scales may differ. Save them alike."
            )
        parts[split] = InMemory(_inputs(inputs, layout, f"{path}: {key}"), targets[split])
    return gather(parts, classes, path)


def _read(path: str) -> dict[tuple[str, str], tuple[str, np.ndarray]]:
    """Each array with its key, by role and split."""
    arrays: dict[tuple[str, str], tuple[str, np.ndarray]] = {}
    key = None
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:  # noqa: PTH123
            keys = list(archive)
            for key in keys:
                if meaning := _meaning(key):
                    if meaning in arrays:
                        raise SetupError(f"{path}: {arrays[meaning][0]} and {key} mean the same.")
                    arrays[meaning] = key, np.asarray(archive[key])
    except SetupError:
        raise
    except OSError as error:
        raise SetupError(f"Cannot read dataset.path={path}: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        if "allow_pickle" in str(error):
            raise SetupError(
                f"{path}: {key} holds Python objects, which are never unpickled. "
                "Save it as numbers, or as text with .astype(str)."
            ) from None
        raise SetupError(
            f"{path} is not a whole .npz archive ({first_line(error)}). Write it with numpy.savez."
        ) from None
    # A key such as x_test_clean shows that there is meant to be a test set.
    splits = {"train", *(split for key in keys if (split := split_named(key)))}
    missing = sorted(f"{r}_{s}" for s in splits for r in "xy" if (r, s) not in arrays)
    if missing:
        raise SetupError(
            f"{path} has no {' or '.join(missing)}; its keys are {listing(keys, most=8)}. "
            "Use x_train, y_train, x_test and y_test, or just x and y."
        )
    for key, array in arrays.values():
        if array.ndim == 0 or array.size == 0:
            raise SetupError(f"{path}: {key} is empty.")
    return arrays


def _meaning(key: str) -> tuple[str, str] | None:
    words = re.findall(r"^[xy](?=train|test|val|dev)|[a-z]+", key.lower())
    roles = [_ROLES[word] for word in words if word in _ROLES]
    split = split_named(key)
    if len(roles) == 1 and len(words) == 1 + bool(split):
        return roles[0], split or "train"
    return None


def _inputs(values: np.ndarray, layout: str, what: str) -> Tensor:
    if values.dtype.kind not in "biuf" or values.ndim > 4:
        raise SetupError(
            f"{what} is {values.dtype} of shape {values.shape}. "
            "Inputs must be numbers: feature vectors, sequences or images."
        )
    is_image = values.ndim == 4 or (values.ndim == 3 and layout != "sequence")
    if not (values.dtype == np.uint8 and is_image):
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
    require_finite(values, f"{what}: the inputs")
    if values.ndim == 1 or (values.ndim == 3 and is_image):
        values = values[..., None]
    elif values.ndim == 4 and _channels_first(values.shape, layout, what):
        values = np.moveaxis(values, 1, -1)
    return torch.from_numpy(np.require(values, requirements=("C", "W")))


def _channels_first(shape: tuple[int, ...], layout: str, what: str) -> bool:
    if layout in ("channels_first", "channels_last"):
        return layout == "channels_first"
    if (shape[1] <= 4) == (shape[3] <= 4):
        raise SetupError(
            f"{what} has the shape {shape}, in which the channels could come first or last. "
            "Set dataset.layout=channels_first or dataset.layout=channels_last."
        )
    return shape[1] <= 4
