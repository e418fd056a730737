"""The bytes of a run's checkpoint, and trusting them when they are read."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fa_runner import results
from fa_runner.errors import SetupError, first_line
from fa_runner.hooks.attached import AttachedRule


class Damaged(ValueError):
    pass


def serialised(state: Mapping[str, Any]) -> memoryview:
    """In memory first, because torch reports a full disk as an obscure RuntimeError."""
    buffer = io.BytesIO()
    torch.save({"format": results.FORMAT, **state}, buffer)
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
            results.require_format(checkpoint, path)
        except SetupError:
            raise
        except (
            *(OSError, RuntimeError, EOFError, ValueError),
            *(zipfile.BadZipFile, pickle.UnpicklingError),
        ) as error:
            raise Damaged(first_line(error)[:80]) from None
    return checkpoint


def read_checkpoint(folder: Path) -> dict[str, Any]:
    """The checkpoint that holds the model which the folder's result reports."""
    path = folder / results.CHECKPOINT
    try:
        result = results.read_result(folder)
    except SetupError:
        raise
    except (OSError, ValueError):
        result = {}
    # A finished run of the first release is skipped whatever has become of its checkpoint.
    kept = result.get("status") == "finished" and "checkpoint_saved" not in result
    advice = f"To train this run again, delete {'its folder' if kept else 'the file'} and repeat "
    advice += "its command."
    try:
        checkpoint = load_verified(path)
    except FileNotFoundError:
        raise SetupError(f"{folder} has no {results.CHECKPOINT}.") from None
    except Damaged as error:
        raise SetupError(f"{path} is damaged ({error}). {advice}") from None
    progress = checkpoint["progress"]
    if result.get("status") == "finished" and progress["best"].get("epoch") != result["best_epoch"]:
        raise SetupError(
            f"{path} was last written after epoch {progress['epoch']}, and does not hold the model "
            f"of epoch {result['best_epoch']} that the result reports. {advice}"
        )
    return checkpoint


def load_scored_state(rule: AttachedRule, checkpoint: Mapping[str, Any]) -> None:
    """For a rule with a prediction of its own: its state in the epoch that the result reports."""
    state, progress = checkpoint.get("best_rule"), checkpoint["progress"]
    learns = list(rule.parameters()) or rule.plan.assignment.default.state_dict()
    if state is None and learns and progress["best"].get("epoch") != progress["epoch"]:
        raise SetupError(
            f"{rule.name} predicts with what it has learned, and the checkpoint holds that only "
            "for the last epoch, not for the best. Delete the run's folder and repeat its command."
        )
    rule.load_state_dict(checkpoint["rule"] if state is None else state)
