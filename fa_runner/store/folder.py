"""Writing a run's folder so that no crash or full disk loses a result, and its checkpoint."""

import contextlib
import io
import os
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from filelock import FileLock, Timeout

from fa_runner.errors import SetupError, first_line
from fa_runner.files import replacing, write_text
from fa_runner.store import format as run_format
from fa_runner.store.format import CHECKPOINT, CONFIG, FROZEN, METRICS, RESULT, strict_json
from fa_runner.store.migrations import migrated_checkpoint
from fa_runner.store.moves import relocated
from fa_runner.store.runs import earlier_result, read_metrics

_MODELS = ("model", "best_model")
_GLANCED_BYTES = 2**23  # the most that is read of a file to decide whether its run is skipped


class Damaged(ValueError):
    pass


def serialised(state: Mapping[str, Any]) -> memoryview:
    """In memory first, because torch reports a full disk as an obscure RuntimeError."""
    buffer = io.BytesIO()
    torch.save({"format": run_format.FORMAT, **state}, buffer)
    return buffer.getbuffer()


def load_verified(path: Path) -> dict[str, Any]:
    """A checkpoint, with any weights that stand in the file beside it."""
    checkpoint = migrated_checkpoint(_verified(path), earlier_result(path.parent) or {})
    checkpoint = relocated(checkpoint, path.parent)
    if names := checkpoint.get("frozen"):
        try:
            weights = _verified(path.with_name(FROZEN))["weights"]
        except (Damaged, FileNotFoundError):
            weights = {}
        if set(weights) != set(names):
            raise Damaged(f"it needs the {FROZEN} of its run, which is missing or damaged")
        checkpoint |= {key: checkpoint[key] | weights for key in _MODELS}
    return checkpoint


def looks_whole(folder: Path) -> bool:
    """Whether a run's checkpoint is there and undamaged, as far as can be told quickly."""
    try:
        if _verified(folder / CHECKPOINT, at_a_glance=True).get("frozen"):
            _verified(folder / FROZEN, at_a_glance=True)
    except (Damaged, FileNotFoundError):
        return False
    return True


def _verified(path: Path, at_a_glance: bool = False) -> dict[str, Any]:
    """The file is a zip archive, whose checksums torch writes and never reads."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if at_a_glance:
                    _glance_at(archive)
                elif member := archive.testzip():
                    raise ValueError(f"{member} does not match its checksum")
            file.seek(0)
            source = path if at_a_glance else file
            checkpoint = torch.load(source, "cpu", weights_only=True, mmap=at_a_glance)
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


_RESERVED_BYTES = 2**19


class RunFolder:
    """Only the `writer`, which is rank 0, changes anything."""

    def __init__(self, path: Path, warn: Callable[[str], None], writer: bool) -> None:
        self.path = path
        self._warn = warn
        self._writer = writer
        self._reserve = path / ".reserve"
        self._warned: set[str] = set()
        self._has_frozen = False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if not self._writer:
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            self._warn(f"Another process is at work on {self.path.name}; waiting for it.")
            lock.acquire()
        try:
            yield
        finally:
            self._reserve.unlink(missing_ok=True)
            lock.release()

    def start(self, config: Mapping[str, Any], result: Mapping[str, Any]) -> None:
        """The result says "interrupted" until the run ends, since kill -9 gives no notice."""
        if self._writer:
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            write_text(self.path / CONFIG, yaml.safe_dump(dict(config), sort_keys=False))
            write_text(self.path / RESULT, strict_json(result, indent=2))
            self._reserve.write_bytes(os.urandom(_RESERVED_BYTES))

    def load_checkpoint(self) -> dict[str, Any] | None:
        path = self.path / CHECKPOINT
        try:
            checkpoint = load_verified(path) if path.exists() else None
            self._has_frozen = bool(checkpoint and checkpoint.get("frozen"))
            return checkpoint
        except Damaged as error:
            self._warn(f"{path} is damaged ({error}), so this run starts again.")
            return None

    def log_up_to(self, last_step: int) -> list[dict[str, Any]]:
        """Drops what was logged after that step, which the run is about to log again."""
        if not self._writer:
            return []
        kept = [r for r in read_metrics(self.path) if r["step"] <= last_step]
        write_text(self.path / METRICS, "".join(map(strict_json, kept)))
        return kept

    def log(self, record: Mapping[str, Any]) -> None:
        if self._writer:
            with self._optional(METRICS), (self.path / METRICS).open("a") as file:
                file.write(strict_json(record))

    def save_checkpoint(self, state: Mapping[str, Any], frozen: Sequence[str] = ()) -> bool:
        """Whether it is on the disk. The `frozen` weights are written once, beside it."""
        if not self._writer:
            return False
        if frozen:
            weights = {name: state["model"][name] for name in frozen}
            self._has_frozen = self._has_frozen or self._save(FROZEN, {"weights": weights})
            rest = {m: {k: v for k, v in state[m].items() if k not in weights} for m in _MODELS}
            state = {**state, **rest, "frozen": list(frozen)}
        return (self._has_frozen or not frozen) and self._save(CHECKPOINT, state)

    def update_result(self, result: Mapping[str, Any]) -> None:
        if self._writer:
            with self._optional(RESULT):
                write_text(self.path / RESULT, strict_json(result, indent=2))

    def finish(self, result: Mapping[str, Any]) -> None:
        if self._writer:
            self._reserve.unlink(missing_ok=True)
            try:
                write_text(self.path / RESULT, strict_json(result, indent=2))
            except OSError as error:
                self._warn(
                    f"Cannot write {self.path / RESULT}: {error.strerror}. Its content:\n"
                    + strict_json(result)
                )

    def _save(self, name: str, state: Mapping[str, Any]) -> bool:
        content = serialised(state)
        with self._optional(name):
            with replacing(self.path / name) as file:
                file.write(content)
            return True
        return False

    @contextlib.contextmanager
    def _optional(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if name not in self._warned:
                self._warned.add(name)
                self._warn(f"Cannot write {self.path / name}: {error.strerror}. Training goes on.")
