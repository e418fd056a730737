"""One job of a sweep: skip it, resume it or start it, and record whatever becomes of it."""

import platform
import secrets
import time
import traceback
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import fa_runner
from fa_runner import results
from fa_runner.config.schema import checked
from fa_runner.config.settings import Settings
from fa_runner.data.splits import Data
from fa_runner.errors import SetupError, first_line
from fa_runner.jobs import backend
from fa_runner.jobs.display import Display
from fa_runner.jobs.memory import collected_afterwards, peak_memory_mb, reset_peak_memory
from fa_runner.jobs.run_folder import RunFolder
from fa_runner.jobs.tracking import Tracker
from fa_runner.ranks import from_first_rank, rank, world_size
from fa_runner.training.assembly import Assembly, assemble
from fa_runner.training.datasets import load_data
from fa_runner.training.loop import Loop, Record

_SUMMARY = ("status", "error", "test_accuracy", "val_accuracy", "test_loss", "seconds_per_epoch")


def run_job(config: Mapping[str, Any]) -> Record:
    """The content of result.json. Only an interruption, or a folder that cannot be used, raises."""
    settings = checked(config)
    device = backend.choose_device(settings.device)
    backend.configure(settings, device)
    data = load_data(settings)
    with collected_afterwards():
        return _Job(settings, data, device).run()


def require_same_data(earlier: Record | None, data: Data, folder: Path) -> None:
    if earlier and earlier["data"]["fingerprint"] != data.fingerprint:
        raise SetupError(
            f"{folder} was trained on other data ({earlier['data']['source']}) than there is now "
            f"({data.origin}). Restore that data, or use a new output_dir."
        )


class _Job:
    def __init__(self, settings: Settings, data: Data, device: torch.device) -> None:
        self._settings, self._data, self._device = settings, data, device
        self._name = results.run_name(settings.plain, data.fingerprint)
        self._display = Display(quiet=rank() > 0)
        output_dir = Path(settings.output_dir)
        self._folder = RunFolder(output_dir / "runs" / self._name, self._display.warn, rank() == 0)
        self._tracker = Tracker(settings.plain["wandb"], output_dir, self._display.warn)
        self._result = self._blank_result()

    def run(self) -> Record:
        self._display.say(f"\n{self._name}", style="bold")
        with self._folder.locked():
            earlier = from_first_rank(self._folder.earlier_result)
            require_same_data(earlier, self._data, self._folder.path)
            if earlier and earlier["status"] in ("finished", "diverged"):
                self._display.say(f"already {earlier['status']}; skipped")
                return earlier
            self._result["wandb_id"] = (earlier or self._result)["wandb_id"]
            try:
                self._folder.start(self._settings.plain, self._result)
                self._train()
                self._result.update(status="finished", error=None)
            except FloatingPointError as error:
                self._result.update(status="diverged", error=str(error))
            except Exception as error:
                self._record_failure(error)
                if world_size() > 1:
                    raise  # the other ranks are waiting in a collective; torchrun ends them
            finally:
                self._close()
        self._display.result(self._result)
        return self._result

    def _train(self) -> None:
        settings = self._settings
        reset_peak_memory(self._device)
        if rank() == 0:
            # The group is the name without the seed, so that W&B averages over seeds.
            stem, _, digest = self._name.rsplit("-", 2)
            group, identity = f"{stem}-{digest}", self._result["wandb_id"]
            self._tracker.start(name=self._name, group=group, id=identity, config=settings.plain)
        parts = assemble(settings, self._data, self._device)
        try:
            self._describe(parts)
            self._run_loop(Loop(settings, parts, self._log))
        finally:
            parts.rule.remove()

    def _run_loop(self, loop: Loop) -> None:
        settings, folder = self._settings, self._folder
        if checkpoint := folder.load_checkpoint():
            loop.load_state_dict(checkpoint)
            self._display.say(f"resuming after epoch {loop.progress.epoch}")
            del checkpoint
        progress, saved_at = loop.progress, time.monotonic()
        with self._display.training(settings.epochs, loop.batches.total) as on_step:
            try:
                while not loop.finished:
                    record = loop.advance()
                    on_step(progress.step)
                    if record:
                        outputs = self._result["output_layers"]
                        self._display.epoch(
                            record, results.mean_angle(progress.angles, outputs, "gradient")
                        )
                        due = time.monotonic() - saved_at >= settings.checkpoint_seconds
                        if due or loop.finished:
                            folder.save_checkpoint(loop.state_dict() | loop.parts.recipe)
                            saved_at = time.monotonic()
            finally:
                self._result["epochs"] = progress.epoch
        self._result |= loop.summary()

    def _log(self, record: Record) -> None:
        self._folder.log(record)
        self._tracker.log(record)

    def _describe(self, parts: Assembly) -> None:
        wires, task = parts.wiring(), parts.task.scoring.stored()
        self._result.update(task=task, wiring=wires, output_layers=parts.rule.output_layers)
        for note in parts.notes:
            self._display.say(note)
        self._display.wiring(wires)

    def _record_failure(self, error: Exception) -> None:
        known = isinstance(error, SetupError)
        message = str(error) if known else f"{type(error).__name__}: {first_line(error)}"
        details = None if known else "".join(traceback.format_exception(error))
        self._result.update(status="failed", error=message, traceback=details)

    def _close(self) -> None:
        result = self._result
        result["peak_memory_mb"] = peak_memory_mb(self._device)
        result["ended"] = datetime.now(UTC).isoformat(timespec="seconds")
        self._folder.finish(result)
        exit_code = {"finished": 0, "interrupted": 255}.get(result["status"], 1)
        self._tracker.finish({key: result[key] for key in _SUMMARY}, exit_code)

    def _blank_result(self) -> Record:
        settings, data = self._settings, self._data
        scores = ("test_accuracy", "val_accuracy", "test_loss", "val_loss", "best_epoch")
        return {
            "format": results.FORMAT,
            "status": "interrupted",
            "error": "The run was stopped, or is still going.",
            **{group: getattr(settings, group).name for group in ("mode", "dataset", "model")},
            "seed": settings.seed,
            "lr": settings.plain["lr"],
            **dict.fromkeys((*scores, "seconds_per_epoch", "peak_memory_mb", "ended")),
            "epochs": 0,
            "angles": {},
            "initial_angles": {},
            "output_layers": [],
            "wiring": [],
            "data": {"fingerprint": data.fingerprint, "source": data.origin},
            "device": str(self._device),
            "hardware": backend.describe_device(self._device),
            "threads": torch.get_num_threads(),
            "ranks": world_size(),
            "versions": _versions(),
            "wandb_id": secrets.token_hex(8),
            "config": settings.plain,
        }


@cache
def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "torchvision", "hydra-core", "wandb")}
    return {"fa-runner": fa_runner.__version__, "python": platform.python_version(), **libraries}
