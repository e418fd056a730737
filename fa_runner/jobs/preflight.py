"""Trying every job's data, model and rule before the first job starts."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from fa_runner import results
from fa_runner.errors import SetupError, first_line
from fa_runner.jobs import backend
from fa_runner.jobs.job import require_same_data
from fa_runner.jobs.memory import collected_afterwards
from fa_runner.jobs.run_folder import RunFolder
from fa_runner.jobs.tracking import choose_mode
from fa_runner.ranks import world_size
from fa_runner.training.assembly import Assembly, assemble
from fa_runner.training.datasets import load_data


def check_jobs(configs: Sequence[Mapping[str, Any]], *, run_here: bool) -> list[str]:
    """The name of each job's folder. Fetches the data. `run_here` is false on a login node."""
    names, tried = [], set()
    for config in configs:
        if run_here:
            device = backend.choose_device(config["device"])
            if device.type == "cpu":
                backend.speed_up_cpu()
            if config["cuda_graphs"] and device.type != "cuda":
                raise SetupError("cuda_graphs=true needs a CUDA GPU.")
        choose_mode(config["wandb"]["mode"])
        with _explained(f"dataset={config['dataset']['name']}"):
            data = load_data(config)
        names.append(results.run_name(config, data.fingerprint))
        folder = Path(config["output_dir"], "runs", names[-1])
        require_same_data(RunFolder(folder, print, writer=False).earlier_result(), data, folder)
        shape = json.dumps({k: v for k, v in config.items() if k not in ("seed", "lr", "epochs")})
        if shape not in tried:
            tried.add(shape)
            subject = " ".join(f"{g}={config[g]['name']}" for g in ("mode", "dataset", "model"))
            with _explained(subject), collected_afterwards():
                _check_batches(config, assemble(config, data, torch.device("cpu")))
    return names


@contextmanager
def _explained(subject: str) -> Iterator[None]:
    """What fails here is most often a user's own model or data."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{subject}: {error}") from error
    except Exception as error:
        raise SetupError(
            f"{subject}: {type(error).__name__}: {first_line(error)}\n"
            "HYDRA_FULL_ERROR=1 shows the traceback."
        ) from error


def _check_batches(config: Mapping[str, Any], parts: Assembly) -> None:
    normalises = any(isinstance(module, _BatchNorm) for module in parts.model.modules())
    least = world_size() * (2 if normalises else 1)
    if min(config["batch_size"], len(parts.splits.train)) < least:
        reason = "batch normalisation needs two samples" if normalises else "a sample is needed"
        raise SetupError(f"batch_size must be at least {least}: {reason} in each process.")
    if world_size() > 1 and any(rule.update_in_forward for rule in parts.rule.circuit.paths):
        raise SetupError("mode.update_in_forward cannot be used with torchrun.")
