"""Joining what the stages of a pipeline have saved, each to its own file, into one checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Record = dict[str, Any]
STAGE_FILES = "stage-[0-9]*.pt"


def stage_files(step: int, ranks: int) -> list[str]:
    return [f"stage-{rank}-of-{ranks}-step-{step}.pt" for rank in range(ranks)]


def joined(checkpoint: Mapping[str, Any], stages: Sequence[Mapping[str, Any]]) -> Record:
    """As one process would have saved it. `checkpoint` has what is no one stage's."""
    model = {key: value for stage in stages for key, value in stage["model"].items()}
    optimizer: Record = {}
    for stage in stages:
        for index, state in stage["optimizer"]["state"].items():
            if index not in optimizer or not _has_nan(state):
                optimizer[index] = state
    return {
        **checkpoint,
        "model": model,
        "best_model": model | checkpoint["best_model"],  # which lacks frozen weights, or is empty
        "rule": joined_rule(checkpoint["rule"], [stage["rule"] for stage in stages]),
        "optimizer": stages[0]["optimizer"] | {"state": optimizer},
        "stages": [stage["within_epoch"] for stage in stages],
    }


def joined_rule(
    common: Mapping[str, Tensor], stages: Sequence[Mapping[str, Tensor]]
) -> dict[str, Tensor]:
    """`common` is what all stages began with. Each number comes from the last that has changed it.

    NaN is no change: it is what a stage gets when it computes with what only another one has.
    """
    whole = dict(common)
    for state in stages:
        for key, value in state.items():
            if key in common and common[key].shape == value.shape == whole[key].shape:
                is_changed = (value != common[key]) & ~value.isnan()
                value = torch.where(is_changed, value, whole[key])
            elif key in whole and _has_nan({key: value}):
                continue
            whole[key] = value
    return whole


def _has_nan(state: Mapping[str, Any]) -> bool:
    return any(isinstance(value, Tensor) and value.isnan().any() for value in state.values())
