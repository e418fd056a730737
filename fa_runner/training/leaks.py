"""Whether the run that this one starts from has trained on what is now held out."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fa_runner import results
from fa_runner.config.settings import Settings
from fa_runner.data.splits import Data, Splits

_MOST_NUMBERS = 2**22  # so that the record costs a run little time, and its checkpoint 256 kB
Checkpoint = Mapping[str, Any]


def trained_on(
    old: Checkpoint | None, settings: Settings, data: Data, splits: Splits
) -> Tensor | None:
    """Digests of every row that the weights will have seen, or None if not all are known."""
    parts = [_comparable_rows(old, data)] if old else []
    parts += [data.row_digests(splits, "train", _MOST_NUMBERS)] if settings.epochs else []
    known = [part for part in parts if part is not None]
    return torch.cat(known).unique() if known and len(known) == len(parts) else None


def leaks(old: Checkpoint, settings: Settings, data: Data, splits: Splits) -> list[str]:
    if old.get("fingerprint") == data.fingerprint:
        return list(dict.fromkeys([*old.get("leaks", ()), *_other_split(old, settings, data)]))
    seen, found = _comparable_rows(old, data), []
    for name, word in [("test", "test"), ("val", "validation")][: 2 if splits.val else 1]:
        if seen is None or (rows := data.row_digests(splits, name)) is None:
            return [
                "The run that it starts from had other or unrecorded data, and may have trained "
                "on what is held out now. That could not be checked."
            ]
        if count := int(torch.isin(rows, seen).sum()):
            found.append(f"{count:,} of the {len(rows):,} {word} samples")
    if not found:
        return []
    return [f"The run that it starts from trained on the inputs of {' and '.join(found)}."]


def _comparable_rows(old: Checkpoint, data: Data) -> Tensor | None:
    alike = (tuple(old["input_shape"]), old.get("stored_as")) == (data.input_shape, data.stored_as)
    return old.get("trained_on") if alike else None


def _other_split(old: Checkpoint, settings: Settings, data: Data) -> list[str]:
    config = old["config"]
    then = {"val_fraction": config["val_fraction"]}
    then["dataset.test_fraction"] = config["dataset"]["test_fraction"]
    then |= {"seed": config["seed"]} if data.validation_follows_seed else {}
    now, idle = results.flatten(settings.plain), data.no_effect(settings.plain)
    changed = [key for key, value in then.items() if value != now[key] and key not in idle]
    if not changed:
        return []
    held = "the test set" if "dataset.test_fraction" in changed else "the validation set"
    had = " ".join(f"{key}={then[key]}" for key in changed)
    return [f"The run that it starts from had {had}, so it may have trained on {held}."]
