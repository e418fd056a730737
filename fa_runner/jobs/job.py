"""The life of one job: lock its folder, skip, resume or start it, and record what becomes of it.

`train.py` does the training. Inside `with job` it calls `begin`, `describe` and `resume`, then
`ended_epoch` and `save` as it goes, and at the end `complete` or `fail`.
"""

import secrets
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fa_runner.config.file_watch import following_paths
from fa_runner.config.sweep import Planned
from fa_runner.data.source import SPLITS
from fa_runner.data.splits import Data
from fa_runner.errors import SetupError, first_line
from fa_runner.jobs.code_digest import imported_modules
from fa_runner.jobs.display import Display
from fa_runner.jobs.identity import Identity
from fa_runner.jobs.machine import describe_device, peak_memory_mb
from fa_runner.jobs.provenance import versions
from fa_runner.jobs.rank_watch import cause_on_other_rank
from fa_runner.jobs.saved_adapter import adapter_files, can_be_saved
from fa_runner.jobs.tracking import Tracker
from fa_runner.jobs.wiring_notes import wiring_notes
from fa_runner.ranks import from_every_rank, from_first_rank, rank, world_size
from fa_runner.schema import Settings
from fa_runner.store.checkpoints import looks_whole
from fa_runner.store.folder import RunFolder
from fa_runner.store.format import FORMAT
from fa_runner.store.runs import Run, earlier_result, read_metrics
from fa_runner.store.stages import stage_files
from fa_runner.training.best import SCORED
from fa_runner.training.loop import ONLY_FOR_STEPS, Loop, Record
from fa_runner.training.setup.assembly import Assembly
from fa_runner.training.setup.data import settled


class Job:
    def __init__(
        self,
        planned: Planned,
        settings: Settings,
        data: Data,
        device: torch.device,
        display: Display,
    ) -> None:
        self._planned = planned
        self._settings = settled(settings, data)
        self._device = device
        self._identity = Identity.of(self._settings, data)
        self._display = display
        self._result = blank_result(self._identity, device) | planned.provenance
        imported = imported_modules(settings.plain)
        self._result["versions"] = versions(settings.plain, data.encoding, imported)
        self._tracker = Tracker(settings.plain["wandb"], Path(settings.output_dir), display.warn)
        self._unit = "windows" if data.is_running_text else "samples"
        self._earlier: Record | None = None
        self._has_checkpoint = False
        self._new_angle: float | None = None  # measured in this epoch
        self.is_done = False  # already, in an earlier command

    @property
    def run(self) -> Run:
        return Run(self._folder.path, self._result)

    @property
    def earlier_stack(self) -> str | None:
        return (self._earlier or {}).get("stack_id")

    def __enter__(self) -> "Job":
        with ExitStack() as stack:
            path = from_first_rank(self._identity.folder)
            self._folder = RunFolder(path, self._display.warn, writer=rank() == 0)
            stack.enter_context(self._folder.locked())
            self._earlier = from_first_rank(lambda: earlier_result(path))
            self._identity.require_continues(self._earlier, path)
            self._announce(self._earlier)
            stack.enter_context(self._identity.files.watched())
            self._building = stack.enter_context(ExitStack())
            self._lock = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._lock:
            if not self.is_done:
                if error and (cause := cause_on_other_rank(error)):
                    self._result.update(status="interrupted", error=cause, traceback=None)
                self._record_files()
                peaks = self._result.get("pipeline", {}).get("peak_memory_mb", [])
                peaks = [*peaks, peak_memory_mb(self._device)]
                self._result["peak_memory_mb"] = max(filter(None, peaks), default=None)
                self._result["ended"] = datetime.now(UTC).isoformat(timespec="seconds")
                finished = self._result["status"] == "finished"
                is_written = self._folder.finish(self._result if finished else self._standing)
                # Not before the result is safe, since nothing can resume from the best epoch alone.
                if finished and is_written and self._folder.keep_only_best():
                    self._result["checkpoint_saved"] = True
                    self._folder.finish(self._result)
            self._tracker.close(self._result)
        if not self.is_done and error is None:
            self._display.result(self._folder.path.name, self._result)

    def begin(self, stack_id: str | None) -> None:
        self._result["stack_id"] = stack_id
        self._record_files()
        self._folder.start(self._settings.plain, self._standing)
        step = self._folder.saved_step()
        self._has_checkpoint = step is not None
        self._track(self._folder.log_up_to(-1 if step is None else step))
        self._building.enter_context(following_paths())

    def describe(self, parts: Assembly, cost: Record | None) -> None:
        self._building.close()
        sizes = {name: len(getattr(parts.splits, name) or ()) for name in SPLITS}
        self._result.update(
            data=self._result["data"] | {"sizes": sizes, "unit": self._unit},
            stacked=1,
            cost=cost,
            task=parts.task.scoring.stored(),
            wiring=parts.wiring(),
            output_layers=parts.rule.plan.output_layers,
            parameters=sum(parameter.numel() for parameter in parts.model.parameters()),
        )
        for note in parts.notes:
            self._display.say_once(note)
        if not self._display.brief:
            self._display.wiring(self._result["wiring"])

    def joins_stack(self, runs: int) -> None:
        self._result["stacked"] = max(self._result["stacked"], runs)

    def resume(self, loop: Loop) -> None:
        """From the checkpoint, if there is one."""
        if self._has_checkpoint:
            live = None if loop.parts.stage else loop.parts.model.state_dict()
            checkpoint = self._folder.load_checkpoint(live)
            loop.load_state_dict(checkpoint)
            if loop.has_best_on_disk and "best_file" not in checkpoint:  # from an earlier release
                self._save_best(loop, {key: checkpoint[key] for key in SCORED})
            is_saved = loop.finished and not loop.has_best_on_disk
            self._result.update(epochs=loop.progress.epoch, checkpoint_saved=is_saved)
            steps = loop.progress.step % len(loop.batches.sizes)
            further = f" and {steps} step{'s' * (steps > 1)}" if steps else ""
            self._display.say(f"resuming after epoch {loop.progress.epoch}{further}")

    def log(self, record: Record) -> None:
        self._folder.log(record)
        self._tracker.log(record)
        if record["step"] and "mean_angle/gradient" in record:
            self._new_angle = record["mean_angle/gradient"]

    def ended_epoch(self, loop: Loop, record: Record) -> None:
        if loop.parts.rule.traits.owns_pass and loop.parts.wiring() != self._result["wiring"]:
            self._result["wiring"] = loop.parts.wiring()
            if self._display.brief:
                for note in wiring_notes([(self._result, self._result["wiring"])]):
                    self._display.say_once(note)
            else:
                self._display.say("The rule's steps have shown which signal each layer gets:")
                self._display.wiring(self._result["wiring"])
        self._result["epochs"] = loop.progress.epoch
        self._display.epoch(record, loop.parts.task.scoring, self._new_angle)
        self._new_angle = None
        if loop.has_best_on_disk and loop.progress.best is record:
            self._save_best(loop, loop.best_weights.present_to_save())

    def save(self, loop: Loop, state: Record) -> None:
        if loop.finished:
            if loop.has_best_on_disk:  # that file is about to take the checkpoint's place
                return
            state = {key: part for key, part in state.items() if key not in ONLY_FOR_STEPS}
        self._update_files()
        if "stage" in state:
            names = stage_files(loop.progress.step, world_size())
            self._folder.save_stage(names[rank()], state.pop("stage"))
            self._folder.await_stages(state | loop.parts.recipe | {"stage_files": names})
            return
        saved = self._folder.save_checkpoint(state | loop.parts.recipe, loop.parts.frozen)
        self._result["checkpoint_saved"] = saved and loop.finished

    def is_saving(self) -> bool:
        """Whether a pipeline's checkpoint still lacks a rank's file. If not, it is written now."""
        return self._folder.still_awaits_stages()

    def complete(self, loop: Loop) -> None:
        is_on_disk = self._result["checkpoint_saved"] or self._folder.has_best_file
        if can_be_saved(loop.parts):
            weights = loop.weights()
            if is_on_disk:
                self._folder.save_adapter(partial(adapter_files, loop.parts, weights))
        self._result |= loop.summary() | {"status": "finished", "error": None}
        if loop.parts.stage:
            peaks = from_every_rank(peak_memory_mb(self._device))
            self._result["pipeline"]["peak_memory_mb"] = peaks

    def fail(self, error: Exception) -> None:
        """Records the error. Under torchrun or on Slurm's signal it is raised again."""
        self._building.close()
        if type(error).__module__.startswith("submitit."):  # from its handler of Slurm's signal
            self._result["error"] = f"Slurm stopped it. {error} Repeat the command to go on."
            raise error
        if isinstance(error, FloatingPointError):
            self._result.update(status="diverged", error=str(error))
            return
        known = isinstance(error, SetupError)
        message = str(error) if known else f"{type(error).__name__}: {first_line(error)}"
        details = None if known else "".join(traceback.format_exception(error))
        self._result.update(status="failed", error=message, traceback=details)
        if world_size() > 1:
            raise error  # the other ranks are waiting in a collective; torchrun ends them

    def _save_best(self, loop: Loop, scored: Record) -> None:
        self._update_files()
        state = scored | {"progress": asdict(loop.progress)} | loop.parts.recipe
        self._folder.save_best(state, loop.parts.frozen)

    def _update_files(self) -> None:
        """Before a checkpoint, since the process may be killed."""
        if self._record_files():
            self._folder.update_result(self._standing)

    def _record_files(self) -> bool:
        """Whether the record has changed."""
        files = self._identity.files.record(self._earlier)
        if files == self._result.get("files", {}):
            return False
        self._result["files"] = files
        return True

    @property
    def _standing(self) -> Record:
        """A run that trains again only for its checkpoint keeps its result meanwhile."""
        if self._earlier and self._earlier["status"] == "finished":
            return self._earlier | {"checkpoint_saved": False}
        return self._result

    def _announce(self, earlier: Record | None) -> None:
        path = self._folder.path
        say = self._display.say
        heading = " ".join([path.name, *self._planned.varied])
        lost = from_first_rank(lambda: earlier is not None and _lacks_checkpoint(earlier, path))
        if earlier and earlier["status"] in ("finished", "diverged") and not lost:
            self.is_done = True
            self._result = earlier
            self._display.skipped(heading, earlier["status"])
            if earlier["ranks"] != world_size():
                say(f"It ran on {earlier['ranks']} ranks, not on {world_size()}.", style="yellow")
            if self._tracker.serves_an_agent:  # which waits for this run's score
                self._track(read_metrics(path))
        else:
            self._display.heading(heading, is_new=earlier is None)
            if lost:
                say("Its last checkpoint is missing or damaged, so it is trained again.")
            self._result["wandb_id"] = (earlier or self._result)["wandb_id"]

    def _track(self, history: list[Record]) -> None:
        if rank() == 0:
            # The group is the name without the seed, so that W&B averages over seeds.
            stem, _, digest = self._identity.name.rsplit("-", 2)
            self._tracker.start(
                self._folder.path.name,
                id=self._result["wandb_id"],
                group=f"{stem}-{digest}",
                config=self._settings.plain,
                alone=not self._display.brief,
                history=history,
            )
            self._result["wandb_id"] = self._tracker.id or self._result["wandb_id"]


def _lacks_checkpoint(result: Record, folder: Path) -> bool:
    if result["status"] != "finished":
        return False
    return not (result["checkpoint_saved"] and looks_whole(folder))


def blank_result(identity: Identity, device: torch.device) -> dict[str, Any]:
    config = identity.facts["config"]
    scores = ("test_accuracy", "val_accuracy", "test_loss", "val_loss", "best_epoch")
    return {
        "format": FORMAT,
        "status": "interrupted",
        "error": "The run was stopped, or is still going.",
        **{group: config[group]["name"] for group in ("mode", "dataset", "model")},
        "seed": config["seed"],
        "lr": config["lr"],
        **dict.fromkeys((*scores, "seconds_per_epoch", "peak_memory_mb", "ended")),
        "epochs": 0,
        "angles": {},
        "initial_angles": {},
        "output_layers": [],
        "wiring": [],
        "checkpoint_saved": False,
        "device": str(device),
        "hardware": describe_device(device),
        "threads": torch.get_num_threads(),
        "ranks": world_size(),
        "wandb_id": secrets.token_hex(8),
        **identity.facts,
    }


_SAVING_SHARE = 0.01  # of the time, at most, goes to checkpoints within an epoch


class Schedule:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._took = 0.0
        self._saved_at = time.monotonic()

    def is_due(self, ends_epoch: bool) -> bool:
        wait = self._seconds if ends_epoch else max(self._seconds, self._took / _SAVING_SHARE)
        return time.monotonic() - self._saved_at >= wait

    @contextmanager
    def saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._saved_at = time.monotonic()
        self._took = self._saved_at - began
