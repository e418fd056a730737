"""The content of result.json before a run has any result."""

import platform
import secrets
from functools import cache
from importlib.metadata import version
from typing import Any

import torch

import fa_runner
from fa_runner.jobs.backend import describe_device
from fa_runner.jobs.identity import Identity
from fa_runner.ranks import world_size
from fa_runner.store.format import FORMAT


def blank_result(identity: Identity, device: torch.device) -> dict[str, Any]:
    config = identity.facts["config"]
    scores = ("test_accuracy", "val_accuracy", "test_loss", "val_loss", "best_epoch")
    return {
        "format": FORMAT,
        "status": "interrupted",
        "error": "The run was stopped, or is still going.",
        **{group: config[group]["name"] for group in ("mode", "dataset", "model")},
        "seed": config["seed"],
        "lr": config["lr"],
        **dict.fromkeys((*scores, "seconds_per_epoch", "peak_memory_mb", "ended")),
        "epochs": 0,
        "angles": {},
        "initial_angles": {},
        "output_layers": [],
        "wiring": [],
        "checkpoint_saved": False,
        "device": str(device),
        "hardware": describe_device(device),
        "threads": torch.get_num_threads(),
        "ranks": world_size(),
        "wandb_id": secrets.token_hex(8),
        **identity.facts,
        "versions": _versions(),
    }


@cache
def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "torchvision", "hydra-core", "wandb")}
    return {"fa-runner": fa_runner.__version__, "python": platform.python_version(), **libraries}
