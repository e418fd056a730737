"""Running the jobs of a sweep: here, under torchrun, or through one of Hydra's launchers."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from fa_runner.config.hydra_compat import Hydra
from fa_runner.config.resolve import plain_config
from fa_runner.config.sweep import Sweep
from fa_runner.errors import first_line

Result = dict[str, Any]


class Terminated(KeyboardInterrupt):
    """SIGTERM, handled as Ctrl-C is."""


@contextmanager
def sigterm_interrupts() -> Iterator[None]:
    def interrupt(number: int, frame: object) -> None:
        raise Terminated

    # A launcher that requeues jobs has a handler of its own.
    in_main_thread = threading.current_thread() is threading.main_thread()
    ours = in_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def process_group() -> Iterator[None]:
    """Joins the other ranks, if torchrun started this process."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
        yield
        return
    import torch

    gpus = torch.cuda.device_count() > int(os.environ["LOCAL_RANK"])
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo")
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@dataclass
class _Task:
    """What a launcher pickles and calls."""

    import_path: list[str]
    threads: int | None

    def __call__(self, composed: DictConfig) -> None:
        from fa_runner.jobs.job import run_job

        sys.path += [place for place in self.import_path if place not in sys.path]
        config = plain_config(composed, HydraConfig.get().runtime.choices)
        config["threads"] = config["threads"] or self.threads
        with sigterm_interrupts():
            run_job(config)


def launch(hydra: Hydra, sweep: Sweep, import_path: list[str]) -> list[Result]:
    """The results of the jobs, if they ran in this process."""
    from fa_runner.jobs.job import run_job

    if sweep.launcher == "basic":
        # Hydra's own loop would compose every config twice more, and stop at the first error.
        return [run_job(config) for config in sweep.jobs]
    try:
        hydra.multirun("config", _Task(import_path, _threads_each(sweep)), sweep.overrides)
    except Exception as error:
        # A job records its own errors, so this is a lost worker. The others still get their table.
        print(f"The launcher stopped: {type(error).__name__}: {first_line(error)}", file=sys.stderr)
    return []


def _threads_each(sweep: Sweep) -> int | None:
    if sweep.launcher not in ("joblib", "submitit_local"):
        return None
    import joblib

    workers = joblib.effective_n_jobs(sweep.workers) if sweep.workers else len(sweep.jobs)
    return max(1, joblib.cpu_count() // min(workers, len(sweep.jobs)))
