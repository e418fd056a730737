"""Config keys that came after the first release, with the value that changes nothing.

At that value a key is left out of a run's name, so that old folders go on.
"""

from collections.abc import Mapping
from typing import Any

ADDED_KEYS: dict[str, Any] = {
    "mode.share_feedback": False,
    "mode.error_at": "output",
    "model.input_dropout": True,
    "model.bias": True,
    "model.init": "default",
    "model.zero_output": False,
    "dataset.splits": None,
    "dataset.ignore_label": None,
    "dataset.whiten_patches": 0,
    "optimizer.conv_only": False,
    "optimizer.betas": [0.9, 0.999],
    "optimizer.eps": 1e-8,
    "label_smoothing": 0,
    **dict.fromkeys(["clip_norm", "patience", "top_k", "lr_scale", "metric", "init_from"]),
}
_OWNERS = {"model": "fa_runner.models.mlp", "optimizer": "fa_runner.training.muon.Muon"}


def is_ours(key: str, config: Mapping[str, Any]) -> bool:
    """A user's own class may have an option of the same name, with another default."""
    group = key.partition(".")[0]
    return group not in _OWNERS or config[group].get("_target_") == _OWNERS[group]
