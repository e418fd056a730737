"""Which loader takes the data of a call: `npz` for arrays, `csv` for frames, or a user's own."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset

from fa_runner.config.given_code import GivenCode
from fa_runner.data.in_memory import path_for
from fa_runner.data.source import SPLITS
from fa_runner.data.tables.formats import frame_as_text
from fa_runner.data.torch_data import is_random
from fa_runner.errors import SetupError, first_line
from fa_runner.files import write_text
from fa_runner.jobs.object_digest import ObjectDigest
from fa_runner.notebook.choices import Choices
from fa_runner.store.format import RESULT, strict_json

# The settings, and what their paths stand for.
Prepared = tuple[dict[str, Any], dict[str, Any]]
_FORMS = "a name, a pair of arrays or tensors, a DataFrame, a Dataset, or a dict of splits"


def data_settings(dataset: Any, target: Any, name: str | None, choices: Choices) -> Prepared:
    if name is not None and not _is_name(name):
        raise SetupError(f"data_name must be a short text with no dot or slash, not {name!r:.60}.")
    if dataset is None or _is_named(dataset):
        if name:
            raise SetupError("data_name is for data in memory. Others have a name already.")
        named = {"dataset": dataset, "dataset.target": target}
        return {key: value for key, value in named.items() if value is not None}, {}
    if isinstance(dataset, str | PathLike):
        raise SetupError(
            "dataset takes no path. Give the kind of file, as in dataset='csv', with "
            f"settings={{'dataset.path': {str(dataset)!r}}}."
        )
    splits = _splits(dataset)
    parts = list(splits.values())
    if all(isinstance(part, pd.DataFrame) for part in parts):
        return _frames(splits, target, name)
    if target is not None:
        raise SetupError("target names a column, so dataset must be a DataFrame or a dict of them.")
    if not splits.keys() <= set(SPLITS):  # they are named as in an archive
        return _arrays(splits, name)
    if all(_is_pair(part) and isinstance(part[0], pd.DataFrame) for part in parts):
        return _labelled_frames(splits, name)
    if all(map(_is_pair, parts)):
        pairs = splits.items()
        arrays = {f"{r}_{s}": it for s, p in pairs for r, it in zip("xy", p, strict=True)}
        return _arrays(arrays, name)
    if all(map(_is_dataset, parts)):
        return _datasets(splits, name, choices)
    if any(isinstance(part, DataLoader) for part in parts):
        raise SetupError("Give the DataLoader's .dataset, since each run makes its own batches.")
    kinds = ", ".join(dict.fromkeys(type(part).__name__ for part in parts))
    raise SetupError(f"dataset must be {_FORMS} of one kind, not {kinds}.")


def rename_in_runs(output_dir: Path, path: str, target: Any) -> None:
    """Finished runs on this data and target take the name in `path`. No identity has that name."""
    for file in output_dir.glob(f"runs/*/{RESULT}"):
        with suppress(OSError, ValueError, KeyError, TypeError):  # the report tells of such a file
            result = json.loads(file.read_bytes())
            source = result["data"]["source"]
            is_alike = Path(source).parent == Path(path).parent
            is_alike &= result["config"]["dataset"].get("target") == target
            if source != path and is_alike and result["status"] in ("finished", "diverged"):
                result["data"]["source"] = path
                write_text(file, strict_json(result, indent=2))


def _is_name(name: Any) -> bool:
    """It is read as the name of a file, without a suffix."""
    is_text = isinstance(name, str) and name.isprintable()
    return is_text and bool(re.fullmatch(r"[^./\\]{1,60}", name.strip()))


def _is_named(dataset: Any) -> bool:
    names = dataset if isinstance(dataset, list | tuple) and dataset else [dataset]
    return all(isinstance(name, str) and name.isidentifier() for name in names)


def _splits(dataset: Any) -> dict[str, Any]:
    if isinstance(dataset, Mapping):
        splits = {str(key): part for key, part in dataset.items() if part is not None}
        is_archive = splits and all(_is_array(it) and np.ndim(it) for it in splits.values())
        if is_archive and splits.keys().isdisjoint(SPLITS):
            return splits
        if "train" not in splits or not splits.keys() <= set(SPLITS):
            raise SetupError(
                f"dataset needs 'train', and may have 'val' and 'test': {list(splits)}"
            )
        return splits
    parts = dataset if isinstance(dataset, tuple | list) else ()
    if len(parts) == 2 and all(isinstance(part, Dataset) for part in parts):
        return {"train": parts[0], "test": parts[1]}
    are_sets = bool(parts) and all(isinstance(part, Dataset) for part in parts)
    are_frames = len(parts) > 1 and all(isinstance(part, pd.DataFrame) for part in parts)
    if are_sets or (are_frames and set(parts[0].columns) == set(parts[1].columns)):
        raise SetupError("Name the splits, as in dataset={'train': …, 'val': …, 'test': …}.")
    return {"train": dataset}


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor | pd.Series)


def _is_pair(value: Any) -> bool:
    is_two = isinstance(value, tuple | list) and len(value) == 2
    return is_two and all(_is_array(it) or isinstance(it, list | pd.DataFrame) for it in value)


def _is_dataset(value: Any) -> bool:
    is_other = _is_array(value) or isinstance(value, tuple | pd.DataFrame)
    return not is_other and hasattr(value, "__getitem__") and hasattr(value, "__len__")


def _arrays(given: Mapping[str, Any], name: str | None) -> Prepared:
    arrays = {key: _as_array(key, values) for key, values in given.items()}
    path = path_for(ObjectDigest(arrays, "dataset").text, name or "arrays")
    return {"dataset": "npz", "dataset.path": path}, {path: arrays}


def _as_array(key: str, values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.float() if values.dtype == torch.bfloat16 else values
        return values.to_dense().numpy(force=True)
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SetupError(f"{key} is no array: {first_line(error)}") from None
    if not array.dtype.hasobject:
        return array
    if not all(isinstance(item, str) for item in array.flat):
        raise SetupError(f"{key} must hold only numbers or only texts, with no gaps.")
    return array.astype(str)


def _frames(splits: Mapping[str, pd.DataFrame], target: Any, data_name: str | None) -> Prepared:
    if target is None:
        raise SetupError("A DataFrame needs target=, the name of the column to predict.")
    names = list(target) if isinstance(target, list | tuple | pd.Index) else [target]
    names = [str(name) if name in splits["train"].columns else name for name in names]
    settings = {"dataset": "csv", "dataset.target": names[0] if len(names) == 1 else names}
    held = {}
    for split, frame in splits.items():
        cells = frame_as_text(frame)
        hashes = pd.util.hash_pandas_object(cells, index=False).to_numpy()
        is_first = split == "train"
        name = (data_name or "frame") if is_first else f"{split} frame"
        path = path_for(ObjectDigest(hashes, "dataset").text, name)
        settings["dataset.path" if is_first else f"dataset.{split}_path"] = path
        held[path] = cells
    return settings, held


def _labelled_frames(splits: Mapping[str, Any], data_name: str | None) -> Prepared:
    """Pairs as scikit-learn takes them. The columns keep their names and kinds."""
    frames = {}
    for split, (inputs, targets) in splits.items():
        if isinstance(targets, pd.Series | pd.DataFrame) and not targets.index.equals(inputs.index):
            raise SetupError(f"The inputs and the targets of '{split}' differ in their index.")
        if not isinstance(targets, pd.DataFrame):
            name = getattr(targets, "name", None) or "target"
            values = _as_array(f"y_{split}", targets) if torch.is_tensor(targets) else targets
            targets = pd.DataFrame(values)
            targets = targets.add_prefix(f"{name} ") if targets.shape[1] > 1 else targets
            targets = targets.set_axis([name], axis=1) if targets.shape[1] == 1 else targets
        if len(targets) != len(inputs):
            raise SetupError(f"'{split}' has {len(inputs)} inputs, but {len(targets)} targets.")
        if both := [name for name in targets if name in inputs]:
            raise SetupError(f"The target '{both[0]}' is also among the inputs. Drop it there.")
        frames[split] = inputs.assign(**{str(n): it.to_numpy() for n, it in targets.items()})
    return _frames(frames, [str(name) for name in targets], data_name)


def _datasets(splits: Mapping[str, Any], name: str | None, choices: Choices) -> Prepared:
    """The data's fingerprint has each sample. Only a random transform has to count by its code."""
    train = splits["train"]
    digest = ObjectDigest(train if is_random(train) else None, "dataset", may_read=True)
    if name and not re.match(r"(?ai)(?!(null|true|false|inf|nan)$)[a-z]", name):
        name = f"data_{name}"  # Hydra would not read it as a text
    code = GivenCode(lambda: dict(splits), digest.text, digest.libraries)
    return {"dataset": choices.dataset(name or train, code)}, {}
