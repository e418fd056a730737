"""Reading a run's checkpoint."""

import pickle
from pathlib import Path
from typing import Any

import torch

from fa_runner import results
from fa_runner.errors import SetupError, first_line


def read_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / results.CHECKPOINT
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        results.require_format(checkpoint, path)
    except SetupError:
        raise
    except FileNotFoundError:
        raise SetupError(f"{folder} has no {results.CHECKPOINT}.") from None
    except (OSError, RuntimeError, EOFError, ValueError, pickle.UnpicklingError) as error:
        raise SetupError(
            f"{path} is damaged ({first_line(error)[:80]}). Delete it to train this run again."
        ) from None
    return checkpoint
