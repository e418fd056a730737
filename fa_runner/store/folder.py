"""Writing a run's folder so that no crash or full disk loses a result."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from torch import Tensor

from fa_runner.files import replacing, write_text
from fa_runner.store import checkpoints
from fa_runner.store.checkpoints import MODELS, Damaged, load_verified, read_into
from fa_runner.store.format import ADAPTER, CHECKPOINT, CONFIG, FROZEN, METRICS, RESULT, strict_json
from fa_runner.store.runs import read_metrics
from fa_runner.store.stages import STAGE_FILES
from fa_runner.torch_compat import map_tensors

_RESERVED_BYTES = 2**19


class RunFolder:
    """Only the `writer`, which is rank 0, changes anything but the files of stages.

    A large model's best epoch has a file of its own, which the checkpoint names. When the run has
    finished, that file takes the checkpoint's place.

    In a pipeline each rank saves its own stage, and the checkpoint names those files. It is written
    once all of them are there.
    """

    def __init__(self, path: Path, warn: Callable[[str], None], writer: bool) -> None:
        self.path = path
        self._warn = warn
        self._writer = writer
        self._reserve = path / ".reserve"
        self._warned: set[str] = set()
        self._has_frozen = False
        self._best: str | None = None  # the best epoch's file, if it has reached the disk
        self._needed_best: str | None = None  # the one that the checkpoint on the disk names
        self._waiting: Mapping[str, Any] | None = None  # a checkpoint, for its stages' files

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

    def saved_step(self) -> int | None:
        """Checks the checkpoint, and gives its step. None if the run has to start again."""
        path = self.path / CHECKPOINT
        try:
            checkpoint = load_verified(path, mapped=True) if path.exists() else {}
        except Damaged as error:
            self._warn(f"{path} is damaged ({error}), so this run starts again.")
            checkpoint = {}
        self._has_frozen = bool(checkpoint.get("frozen"))
        self._needed_best = checkpoint.get("best_file")
        self._best = self._needed_best
        self._remove_stages_but(checkpoint.get("stage_files", ()))
        return checkpoint["progress"]["step"] if "model" in checkpoint else None

    def load_checkpoint(self, live: Mapping[str, Any] | None) -> dict[str, Any]:
        """The weights are read into the `live` ones. Those of `best_model` stay in their file.

        Without live ones, all tensors stay there.
        """
        path = self.path / CHECKPOINT
        if live is None:
            return load_verified(path, mapped=True)
        frozen = read_into(live, self.path / FROZEN, "weights") if self._has_frozen else {}
        filled = frozen | read_into(live, path, "model")
        checkpoint = load_verified(path, mapped=True)
        model = checkpoint.pop("model")
        model.update(filled)
        best_model = checkpoint.pop("best_model") | frozen
        return map_tensors(Tensor.clone, checkpoint) | {"model": model, "best_model": best_model}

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
        """Whether it is on the disk. A state without `best_model` names the best epoch's file."""
        if not self._writer:
            return False
        best = None
        if "best_model" not in state:
            if not self._best:
                return False
            best = self._best
            state = {**state, "best_file": best}
        is_saved = self._save_with_frozen(CHECKPOINT, state, frozen)
        if is_saved:
            self._needed_best = best
            self._remove_old_bests()
            self._remove_stages_but(state.get("stage_files", ()))
        return is_saved

    def save_stage(self, name: str, state: Mapping[str, Any]) -> None:
        self._save(name, state)

    def await_stages(self, checkpoint: Mapping[str, Any]) -> None:
        self._waiting = checkpoint if self._writer else None
        self.still_awaits_stages()

    def still_awaits_stages(self) -> bool:
        """Writes the waiting checkpoint if it can."""
        waiting = self._waiting
        if waiting and all((self.path / name).exists() for name in waiting["stage_files"]):
            self._waiting = None
            self.save_checkpoint(waiting)
        return self._waiting is not None

    def save_best(self, state: Mapping[str, Any], frozen: Sequence[str]) -> None:
        if self._writer:
            name = f"best-{state['progress']['best']['epoch']}.pt"
            self._best = None
            self._waiting = None  # which has an earlier best epoch
            self._remove_old_bests()
            self._best = name if self._save_with_frozen(name, state, frozen) else None

    def keep_only_best(self) -> bool:
        """Whether the best epoch's file has taken the checkpoint's place."""
        if self._writer and self._best:
            with self._optional(CHECKPOINT):
                (self.path / self._best).replace(self.path / CHECKPOINT)
                self._needed_best = None
                self._remove_old_bests()
                self._remove_stages_but(())
                return True
        return False

    def save_adapter(self, files_of: Callable[[Mapping[str, Tensor]], Mapping[str, bytes]]) -> None:
        """`files_of` gets the best epoch's weights that are not frozen, which must be on disk."""
        if not self._writer:
            return
        with self._optional(ADAPTER):
            files = files_of(checkpoints.stored_best(self.path / (self._best or CHECKPOINT)))
            shutil.rmtree(self.path / ADAPTER, ignore_errors=True)  # so that no two runs' files mix
            (self.path / ADAPTER).mkdir()
            for name, content in files.items():
                with replacing(self.path / ADAPTER / name) as file:
                    file.write(content)

    @property
    def has_best_file(self) -> bool:
        return self._best is not None

    def update_result(self, result: Mapping[str, Any]) -> None:
        if self._writer:
            with self._optional(RESULT):
                write_text(self.path / RESULT, strict_json(result, indent=2))

    def finish(self, result: Mapping[str, Any]) -> bool:
        """Whether the result is on the disk."""
        if not self._writer:
            return False
        self._reserve.unlink(missing_ok=True)
        try:
            write_text(self.path / RESULT, strict_json(result, indent=2))
        except OSError as error:
            self._warn(
                f"Cannot write {self.path / RESULT}: {error.strerror}. Its content:\n"
                + strict_json(result)
            )
            return False
        return True

    def _remove_old_bests(self) -> None:
        for path in self.path.glob("best-[0-9]*.pt"):
            if path.name not in (self._best, self._needed_best):
                with self._optional(path.name):
                    path.unlink()

    def _remove_stages_but(self, needed: Sequence[str]) -> None:
        for path in self.path.glob(STAGE_FILES) if self._writer else ():
            if path.name not in needed:
                with self._optional(path.name):
                    path.unlink()

    def _save_with_frozen(self, name: str, state: Mapping[str, Any], frozen: Sequence[str]) -> bool:
        """The `frozen` weights are written once, to a file of their own."""
        if not frozen:
            return self._save(name, state)
        models = [key for key in MODELS if key in state]
        weights = {weight: state[models[0]][weight] for weight in frozen}
        self._has_frozen = self._has_frozen or self._save(FROZEN, {"weights": weights})
        rest = {m: {k: v for k, v in state[m].items() if k not in weights} for m in models}
        return self._has_frozen and self._save(name, {**state, **rest, "frozen": list(frozen)})

    def _save(self, name: str, state: Mapping[str, Any]) -> bool:
        with self._optional(name):
            checkpoints.write(self.path / name, state)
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
