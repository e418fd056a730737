"""The run that `init_from` names. A job is known by that run's content, not by its path."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from fa_runner.errors import SetupError, listing
from fa_runner.store.format import CHECKPOINT
from fa_runner.store.runs import read_result

_TRAINING = (
    "mode",
    "lr",
    "lr_source",
    "optimizer",
    "scheduler",
    "preconditioner",
    "clip_norm",
    "lr_scale",
)


def pin_origin(config: dict[str, Any]) -> None:
    """Makes `init_from` the run's own folder, and adds `init_digest`."""
    if config.get("init_from") is not None:
        folder = _run_folder(Path(str(config["init_from"])).expanduser().absolute())
        config.update(init_from=str(folder), init_digest=digest_of(folder))
        if config.get("epochs") == 0:  # the score is that run's, and must go by its rule
            trained = result_of(folder).get("config", {})
            config.update({key: trained[key] for key in _TRAINING if key in trained})


def result_of(folder: Path) -> dict[str, Any]:
    """Empty if only the checkpoint was kept."""
    try:
        return read_result(folder)
    except (OSError, ValueError):
        return {}


def digest_of(folder: Path) -> str:
    path = folder / CHECKPOINT
    try:
        status = path.stat()
        return _digest(path, status.st_size, status.st_ctime_ns)
    except OSError as error:
        raise SetupError(f"init_from: cannot read {path}: {error.strerror}.") from None


@functools.lru_cache(maxsize=64)
def _digest(path: Path, *state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _run_folder(path: Path) -> Path:
    """A run's folder, its checkpoint, or an `output_dir` that holds one run."""
    if path.name == CHECKPOINT:
        return path.parent
    if (path / CHECKPOINT).exists():
        return path
    runs = sorted(found.parent for found in path.glob(f"runs/*/{CHECKPOINT}"))
    if not runs:
        raise SetupError(f"init_from={path} is no run's folder: it has no {CHECKPOINT}.")
    if len(runs) > 1:
        names = listing(f"runs/{run.name}" for run in runs)
        raise SetupError(f"init_from={path} holds {len(runs)} runs. Name one of {names}.")
    return runs[0]
