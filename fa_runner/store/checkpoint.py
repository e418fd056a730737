"""The bytes of a run's checkpoint, and trusting them when they are read."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fa_runner.errors import SetupError, first_line
from fa_runner.store.format import CHECKPOINT, FORMAT, require_format
from fa_runner.store.migrate import migrated_checkpoint
from fa_runner.store.runs import earlier_result


class Damaged(ValueError):
    pass


def serialised(state: Mapping[str, Any]) -> memoryview:
    """In memory first, because torch reports a full disk as an obscure RuntimeError."""
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, **state}, buffer)
    return buffer.getbuffer()


def load_verified(path: Path) -> dict[str, Any]:
    """The file is a zip archive, whose checksums torch writes and never reads."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if member := archive.testzip():
                    raise ValueError(f"{member} does not match its checksum")
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
            require_format(checkpoint, path)
        except SetupError:
            raise
        except (
            *(OSError, RuntimeError, EOFError, ValueError),
            *(zipfile.BadZipFile, pickle.UnpicklingError),
        ) as error:
            raise Damaged(first_line(error)[:80]) from None
    return migrated_checkpoint(checkpoint, earlier_result(path.parent) or {})


def read_checkpoint(folder: Path) -> dict[str, Any]:
    """The checkpoint that holds the model which the folder's result reports."""
    path = folder / CHECKPOINT
    result = earlier_result(folder) or {}
    advice = "To train this run again, delete the file and repeat its command."
    try:
        checkpoint = load_verified(path)
    except FileNotFoundError:
        raise SetupError(f"{folder} has no {CHECKPOINT}.") from None
    except Damaged as error:
        raise SetupError(f"{path} is damaged ({error}). {advice}") from None
    progress = checkpoint["progress"]
    if result.get("status") == "finished" and progress["best"].get("epoch") != result["best_epoch"]:
        raise SetupError(
            f"{path} was last written after epoch {progress['epoch']}, and does not hold the model "
            f"of epoch {result['best_epoch']} that the result reports. {advice}"
        )
    return checkpoint
