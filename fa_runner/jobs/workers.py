"""Sharing a machine's GPUs among the workers of a local launcher."""

import functools
import itertools
import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock, Timeout

from fa_runner.config.planned import Planned

_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Seating:
    """Made by the command, and sent to each worker."""

    locks: Path
    visible: str | None

    @classmethod
    def here(cls, output_dir: str) -> "Seating":
        return cls(Path(output_dir, ".workers"), os.environ.get(_VISIBLE))

    def seat(self, jobs: list[Planned]) -> list[Planned]:
        """Gives this worker's GPU to the jobs that name none. CUDA must not have started."""
        # submitit hides every GPU from the processes that it starts.
        os.environ.pop(_VISIBLE, None)
        if self.visible is not None:
            os.environ[_VISIBLE] = self.visible
        if (gpus := torch.cuda.device_count()) < 2:
            return jobs
        own = {"device": f"cuda:{_free_seat(self.locks)[0] % gpus}"}
        return [
            replace(job, config=job.config | own)
            if job.config["device"] in ("auto", "cuda")
            else job
            for job in jobs
        ]


@functools.cache
def _free_seat(locks: Path) -> tuple[int, BaseFileLock]:
    """The cache holds the lock for as long as this process lives."""
    locks.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        lock = FileLock(locks / str(number))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            continue
        break
    return number, lock
