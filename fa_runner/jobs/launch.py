"""Handing jobs to this process or to one of Hydra's launchers, whose workers share the GPUs."""

import base64
import functools
import itertools
import os
import pickle
import sys
import zlib
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock, Timeout
from omegaconf import DictConfig

from fa_runner.config.hydra_compat import Hydra, HydrasLoop
from fa_runner.config.overrides import quoted
from fa_runner.config.settings import checked
from fa_runner.config.sweep import Planned, Sweep
from fa_runner.errors import SetupError, first_line
from fa_runner.jobs.display import Display
from fa_runner.jobs.identity import Identity
from fa_runner.jobs.process import sigterm_interrupts
from fa_runner.jobs.stacks import stacks_of, workers_for
from fa_runner.jobs.train import run_stacks
from fa_runner.jobs.workers import available_workers, run_on_workers
from fa_runner.ranks import from_first_rank, rank, world_size
from fa_runner.store.runs import Run, earlier_result
from fa_runner.training.setup.data import load_data

_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class GpuSharing:
    """Gives each local worker its own GPU in turn. The command sends it along with the jobs."""

    locks: Path
    visible: str | None

    @classmethod
    def here(cls, output_dir: str) -> "GpuSharing":
        return cls(Path(output_dir, ".workers"), os.environ.get(_VISIBLE))

    def assign(self, jobs: list[Planned]) -> list[Planned]:
        """Gives this worker's GPU to the jobs that name none. CUDA must not have started."""
        # submitit hides every GPU from the processes that it starts.
        os.environ.pop(_VISIBLE, None)
        if self.visible is not None:
            os.environ[_VISIBLE] = self.visible
        if (gpus := torch.cuda.device_count()) < 2:
            return jobs
        own = {"device": f"cuda:{_worker_number(self.locks)[0] % gpus}"}
        return [j.changed(own) if j.config["device"] in ("auto", "cuda") else j for j in jobs]


@functools.cache
def _worker_number(locks: Path) -> tuple[int, BaseFileLock]:
    """The lowest number that no other worker holds. The cache keeps its lock until the exit."""
    locks.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        lock = FileLock(locks / str(number))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            continue
        break
    return number, lock


@dataclass
class _Task:
    """What a launcher pickles and calls.

    The jobs travel whole, so that a YAML file that is edited while they wait changes nothing.
    """

    import_path: list[str]
    brief: bool
    sharing: GpuSharing | None

    def __call__(self, composed: DictConfig) -> list[Run | None]:
        sys.path += [place for place in self.import_path if place not in sys.path]
        jobs = pickle.loads(zlib.decompress(base64.b64decode(composed.vars.planned)))
        jobs = self.sharing.assign(jobs) if self.sharing else jobs
        display = Display(quiet=rank() > 0, brief=self.brief)
        with sigterm_interrupts(), nullcontext() if self.brief else display.sweep(1):
            return run_stacks([jobs], display)

    @staticmethod
    def overrides(jobs: Sequence[Planned]) -> list[str]:
        packed = base64.b64encode(zlib.compress(pickle.dumps(list(jobs)))).decode()
        return [*jobs[0].overrides, f"++vars.planned={quoted(packed)}"]


class Launcher:
    def __init__(
        self, hydra: Hydra, sweep: Sweep, import_path: list[str], display: Display
    ) -> None:
        self._sweep = sweep
        self._display = display
        self.runs: list[Run | None] = []  # of all the jobs that it was given
        self._loop: HydrasLoop | None = None
        if sweep.through_hydra:
            overrides = sweep.overrides
            if not any(
                override.lstrip("+").startswith("hydra.sweep.dir=") for override in overrides
            ):
                folder = quoted(sweep.jobs[0].config["output_dir"])
                overrides = [*overrides, f"hydra.sweep.dir={folder}"]
            try:
                sharing = GpuSharing.here(sweep.jobs[0].config["output_dir"])
                task = _Task(import_path, display.brief, sharing if self._is_local else None)
                self._loop = HydrasLoop(hydra, overrides, sweep.multirun, task)
            except Exception as error:
                cause = first_line(error.__cause__ or error)
                raise SetupError(
                    f"Hydra cannot start its launcher or callbacks: {cause}"
                ) from error

    def run(self, jobs: Sequence[Planned]) -> list[Run | None]:
        """Returns when all have ended. None stands for a job that left no result."""
        workers = self._workers(jobs)
        stacks = stacks_of(jobs, workers, shared_by=1 if self._loop else workers)
        found = list[Run | None]()
        if self._loop is None and workers > 1:
            found += run_on_workers(stacks, workers, self._display)
        elif self._loop is None:
            found += run_stacks(stacks, self._display)
        else:
            size = self._loop.most_at_once or len(stacks) or 1
            for start in range(0, len(stacks), size):
                some = stacks[start : start + size]
                found += self._launch(self._loop, some, len(self.runs) + start)
        ended = dict(zip((id(job) for stack in stacks for job in stack), found, strict=True))
        runs = from_first_rank(lambda: [ended[id(job)] for job in jobs])
        self.runs += runs
        return runs

    def close(self) -> None:
        if self._loop:
            self._loop.close()

    def _launch(
        self, loop: HydrasLoop, stacks: Sequence[list[Planned]], number: int
    ) -> list[Run | None]:
        each = self._threads_each(len(stacks))
        # A worker is given one stack.
        shares = [[j.changed({"threads": j.config["threads"] or each}) for j in s] for s in stacks]
        try:
            returns = loop.launch([_Task.overrides(share) for share in shares], number)
        except Exception as error:
            # A job records its own errors, so this is a lost worker. The others get their table.
            self._display.warn(f"The launcher stopped: {type(error).__name__}: {first_line(error)}")
            return [_on_disk(job) for stack in stacks for job in stack]
        runs: list[Run | None] = []
        for share, returned in zip(shares, returns, strict=True):
            try:
                runs += returned.return_value
            except Exception as error:
                if world_size() > 1:
                    raise
                self._display.warn(f"A job stopped: {type(error).__name__}: {first_line(error)}")
                runs += map(_on_disk, share)
        return runs

    @property
    def _is_local(self) -> bool:
        return self._sweep.launcher in ("joblib", "submitit_local")

    def _workers(self, jobs: Sequence[Planned]) -> int:
        """submitit starts as many as there are jobs."""
        if self._loop is None:
            return workers_for(jobs, available_workers())
        if self._sweep.launcher != "joblib":
            return 1 if self._sweep.launcher == "basic" else len(jobs)
        import joblib

        return joblib.effective_n_jobs(self._sweep.workers)

    def _threads_each(self, jobs: int) -> int | None:
        if not self._is_local:
            return None
        import joblib

        workers = joblib.effective_n_jobs(self._sweep.workers) if self._sweep.workers else None
        # In a search, every round gets as many: the number of threads decides the order of sums.
        jobs = joblib.cpu_count() if self._sweep.intervals else jobs
        return max(1, joblib.cpu_count() // min(workers or jobs, jobs))


def _on_disk(job: Planned) -> Run | None:
    settings = checked(job.config)
    folder = Identity.of(settings, load_data(settings)).folder()
    result = earlier_result(folder)
    return Run(folder, result) if result else None
