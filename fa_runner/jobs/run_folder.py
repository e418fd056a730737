"""Writing a run's folder, so that neither a crash nor a full disk loses a result."""

import contextlib
import io
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from filelock import FileLock, Timeout

from fa_runner import results
from fa_runner.errors import SetupError, first_line
from fa_runner.files import replacing, write_text

_RESERVED_BYTES = 2**19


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


class RunFolder:
    """Only the `writer`, which is rank 0, changes anything."""

    def __init__(self, path: Path, warn: Callable[[str], None], writer: bool) -> None:
        self.path, self._warn, self._writer = path, warn, writer
        self._reserve = path / ".reserve"
        self._warned: set[str] = set()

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

    def earlier_result(self) -> dict[str, Any] | None:
        try:
            return results.read_result(self.path)
        except SetupError:
            raise
        except (OSError, ValueError):
            return None

    def start(self, config: Mapping[str, Any], result: Mapping[str, Any]) -> None:
        """The result says "interrupted" until the run ends, since kill -9 gives no notice."""
        if self._writer:
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            write_text(self.path / results.CONFIG, yaml.safe_dump(dict(config), sort_keys=False))
            write_text(self.path / results.RESULT, results.strict_json(result, indent=2))
            self._reserve.write_bytes(os.urandom(_RESERVED_BYTES))

    def load_checkpoint(self) -> dict[str, Any] | None:
        """Also drops what was logged after it, which the run is about to log again."""
        checkpoint = (
            read_checkpoint(self.path) if (self.path / results.CHECKPOINT).exists() else None
        )
        if self._writer:
            last_step = checkpoint["progress"]["step"] if checkpoint else -1
            kept = [r for r in results.read_metrics(self.path) if r["step"] <= last_step]
            write_text(self.path / results.METRICS, "".join(map(results.strict_json, kept)))
        return checkpoint

    def log(self, record: Mapping[str, Any]) -> None:
        if self._writer:
            with self._optional(results.METRICS), (self.path / results.METRICS).open("a") as file:
                file.write(results.strict_json(record))

    def save_checkpoint(self, state: Mapping[str, Any]) -> None:
        if self._writer:
            # Through a buffer, because torch reports a full disk as an obscure RuntimeError.
            buffer = io.BytesIO()
            torch.save({"format": results.FORMAT, **state}, buffer)
            with (
                self._optional(results.CHECKPOINT),
                replacing(self.path / results.CHECKPOINT) as file,
            ):
                file.write(buffer.getbuffer())

    def finish(self, result: Mapping[str, Any]) -> None:
        if self._writer:
            self._reserve.unlink(missing_ok=True)
            try:
                write_text(self.path / results.RESULT, results.strict_json(result, indent=2))
            except OSError as error:
                self._warn(
                    f"Cannot write {self.path / results.RESULT}: {error.strerror}. Its content:\n"
                    + results.strict_json(result)
                )

    @contextlib.contextmanager
    def _optional(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if name not in self._warned:
                self._warned.add(name)
                self._warn(f"Cannot write {self.path / name}: {error.strerror}. Training goes on.")
