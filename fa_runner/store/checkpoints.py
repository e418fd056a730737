"""Reading and writing the files of a checkpoint, with no second copy of them in memory."""

import pickle
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from fa_runner.errors import SetupError, first_line
from fa_runner.files import replacing
from fa_runner.store import format as run_format
from fa_runner.store.format import CHECKPOINT, FROZEN
from fa_runner.store.migrations import migrated_checkpoint
from fa_runner.store.moves import relocated
from fa_runner.store.runs import earlier_result
from fa_runner.store.stages import joined

Record = dict[str, Any]
MODELS = ("model", "best_model")
_GLANCED_BYTES = 2**23  # the most that is read of a file to decide whether its run is skipped
_MAPPED_BYTES = 2**25  # about the most of a file that is resident while weights are copied from it


class Damaged(ValueError):
    pass


def write(path: Path, state: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        writer = _Writer(file)
        try:
            torch.save({"format": run_format.FORMAT, **state}, writer)  # type: ignore[arg-type]
        except RuntimeError as error:  # torch goes on to close the archive, and fails at that
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise
        if writer.error:
            raise writer.error


class _Writer:
    """Holds an OSError back, because torch would turn a full disk into an obscure RuntimeError."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, content: memoryview) -> int:
        try:
            if not self.error:
                self._file.write(content)
        except OSError as error:
            self.error = error
        return len(content)

    def flush(self) -> None:
        """`replacing` does it."""


def load_verified(path: Path, mapped: bool = False) -> Record:
    """A checkpoint, with any weights that stand in the files beside it.

    The tensors of one that is `mapped` take no memory until they are read.
    """
    checkpoint = migrated_checkpoint(_verified(path, mapped), earlier_result(path.parent) or {})
    checkpoint = relocated(checkpoint, path.parent)
    if name := checkpoint.get("best_file"):
        best = _beside(path, name, mapped)
        checkpoint |= {key: best[key] for key in ("best_model", "best_rule")}
    if files := checkpoint.get("stage_files"):
        checkpoint = joined(checkpoint, [_beside(path, name, mapped) for name in files])
    if names := checkpoint.get("frozen"):
        weights = _beside(path, FROZEN, mapped).get("weights", {})
        if set(weights) != set(names):
            raise _lacking(FROZEN)
        checkpoint |= {key: checkpoint[key] | weights for key in MODELS if key in checkpoint}
    return checkpoint


def read_into(live: Mapping[str, Any], path: Path, key: str) -> Record:
    """Copies the tensors under this key of a verified file into their namesakes, and gives those.

    One that does not fit is left out. The file is mapped anew from time to time, since a page that
    has been read stays resident as long as its mapping.
    """
    filled: Record = {}
    stored = _mapped(path)[key]
    resident = 0
    for name, tensor in live.items():
        if resident >= _MAPPED_BYTES:
            stored = _mapped(path)[key]
            resident = 0
        if _are_alike(tensor, stored.get(name)):
            filled[name] = tensor.copy_(stored[name])
            resident += tensor.nbytes
    return filled


def stored_best(path: Path) -> Record:
    """The best epoch's weights in a verified file, without those that stand beside it."""
    return _mapped(path)["best_model"]


def looks_whole(folder: Path) -> bool:
    """Whether a run's checkpoint is there and undamaged, as far as can be told quickly."""
    try:
        if _verified(folder / CHECKPOINT, mapped=True, at_a_glance=True).get("frozen"):
            _verified(folder / FROZEN, mapped=True, at_a_glance=True)
    except (Damaged, FileNotFoundError):
        return False
    return True


def _are_alike(one: object, other: object) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return False
    return one.shape == other.shape and one.layout == other.layout == torch.strided


def _mapped(path: Path) -> Record:
    return torch.load(path, "cpu", weights_only=True, mmap=True)


def _beside(path: Path, name: str, mapped: bool) -> Record:
    try:
        return _verified(path.with_name(name), mapped)
    except (Damaged, FileNotFoundError):
        raise _lacking(name) from None


def _lacking(name: str) -> Damaged:
    return Damaged(f"it needs the {name} of its run, which is missing or damaged")


def _verified(path: Path, mapped: bool, at_a_glance: bool = False) -> Record:
    """The file is a zip archive, whose checksums torch writes and never reads."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if at_a_glance:
                    _glance_at(archive)
                elif member := archive.testzip():
                    raise ValueError(f"{member} does not match its checksum")
            file.seek(0)
            checkpoint = _mapped(path) if mapped else torch.load(file, "cpu", weights_only=True)
            run_format.require_format(checkpoint, path)
        except SetupError:
            raise
        except (
            *(OSError, RuntimeError, EOFError, ValueError),
            *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError),
        ) as error:
            raise Damaged(first_line(error)[:80]) from None
    return checkpoint


def _glance_at(archive: zipfile.ZipFile) -> None:
    """Opening a member checks its header, and reading it checks its checksum."""
    left = _GLANCED_BYTES
    for member in sorted(archive.infolist(), key=lambda member: member.file_size):
        left -= member.file_size
        with archive.open(member) as content:
            if left >= 0:
                content.read()


def read_checkpoint(folder: Path) -> Record:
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
