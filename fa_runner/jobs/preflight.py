"""Trying every job's data, model and rule before the first job starts."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fa_runner import results
from fa_runner.config.schema import checked
from fa_runner.config.settings import Settings
from fa_runner.errors import SetupError, first_line
from fa_runner.jobs import backend
from fa_runner.jobs.job import require_same_data
from fa_runner.jobs.memory import collected_afterwards
from fa_runner.jobs.run_folder import RunFolder
from fa_runner.jobs.tracking import choose_mode
from fa_runner.ranks import world_size
from fa_runner.training.assembly import Assembly, assemble
from fa_runner.training.batches import smallest_batch
from fa_runner.training.datasets import load_data


def check_jobs(configs: Sequence[Mapping[str, Any]], *, run_here: bool) -> list[str]:
    """The name of each job's folder. Fetches the data. `run_here` is false on a login node."""
    names, tried = [], set()
    for config in configs:
        settings = checked(config)
        if run_here:
            device = backend.choose_device(settings.device)
            if device.type == "cpu":
                backend.speed_up_cpu()
            if settings.cuda_graphs and device.type != "cuda":
                raise SetupError("cuda_graphs=true needs a CUDA GPU.")
        choose_mode(settings.wandb.mode)
        with _explained(f"dataset={settings.dataset.name}"):
            data = load_data(settings)
        names.append(results.run_name(config, data.fingerprint))
        folder = Path(settings.output_dir, "runs", names[-1])
        require_same_data(RunFolder(folder, print, writer=False).earlier_result(), data, folder)
        shape = json.dumps({k: v for k, v in config.items() if k not in ("seed", "lr", "epochs")})
        if shape not in tried:
            tried.add(shape)
            subject = " ".join(f"{g}={config[g]['name']}" for g in ("mode", "dataset", "model"))
            with _explained(subject), collected_afterwards():
                _check_batches(settings, assemble(settings, data, torch.device("cpu")))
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


def _check_batches(settings: Settings, parts: Assembly) -> None:
    least = smallest_batch(parts.model)
    if min(settings.batch_size, len(parts.splits.train)) < least:
        normalises = least > world_size()
        reason = "batch normalisation needs two samples" if normalises else "a sample is needed"
        raise SetupError(f"batch_size must be at least {least}: {reason} in each process.")
