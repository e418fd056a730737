"""Training small runs on all cores: one forked process for each core, with one thread.

A small step is mostly Python and short kernels, which threads cannot share out. A result does not
depend on which worker takes its stack.

`ProcessPoolExecutor` would end all workers when one is killed, and it passes on no progress.
"""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from fa_runner.config.sweep import Planned
from fa_runner.jobs.display import Display
from fa_runner.jobs.machine import usable_threads
from fa_runner.jobs.process import importing, is_guest
from fa_runner.jobs.train import run_stacks
from fa_runner.store.runs import Run

_PR_SET_PDEATHSIG = 1
_SECONDS_BETWEEN_REPORTS = 0.25


def available_workers() -> int:
    """Forking is safe only on Linux, and only if autograd has no threads for a GPU.

    A caller's process may have any threads, as a notebook's kernel does.
    """
    can_fork = sys.platform == "linux" and not torch.accelerator.is_available()
    return usable_threads() if can_fork and not is_guest() else 1


def run_on_workers(
    stacks: Sequence[list[Planned]], workers: int, display: Display
) -> list[Run | None]:
    """As `run_stacks`. The jobs of a worker that is lost give None."""
    if stacks[0][0].config["wandb"]["mode"] != "disabled":
        with importing(), contextlib.suppress(Exception):  # once, and not in each worker
            import wandb  # noqa: F401
    context = multiprocessing.get_context("fork")
    taken = context.Value("i", 0)  # how many stacks the workers have begun
    processes: dict[Any, Any] = {}
    found: list[list[Run | None]] = [[None] * len(stack) for stack in stacks]
    try:
        for _ in range(min(len(stacks), workers)):
            ours, theirs = context.Pipe(duplex=False)
            processes[ours] = context.Process(target=_work, args=(stacks, taken, theirs, display))
            with contextlib.closing(theirs):
                processes[ours].start()
        open_pipes = list(processes)
        while open_pipes:
            ready: list[Any] = wait(open_pipes)
            for pipe in ready:
                try:
                    kind, place, content = pipe.recv()
                except EOFError:
                    open_pipes.remove(pipe)
                    continue
                if kind == "error":
                    raise content
                if kind == "warning":
                    display.warn(content)
                elif kind == "progress":
                    display.in_worker(place, len(stacks[place]), *content)
                else:
                    found[place], lines = content
                    display.from_worker(place, len(stacks[place]), lines)
    finally:
        for process in processes.values():
            if process.is_alive():
                process.terminate()
        for pipe, process in processes.items():
            pipe.close()
            if process.pid:
                process.join()
    return [run for runs in found for run in runs]


class _Messenger(Display):
    """Keeps a stack's lines until it has ended, so that those of two do not mix."""

    def __init__(self, pipe: Connection, place: int, first_run: int, runs: int) -> None:
        super().__init__(quiet=True, brief=True)
        self._pipe = pipe
        self._place = place
        self._ended = first_run
        self._runs = runs
        self.lines: list[tuple[str, str | None, bool]] = []
        self._reported_at = 0.0
        self._line = ""

    def say(self, text: str, style: str | None = None) -> None:
        self.lines.append((text, style, False))

    def say_once(self, text: str) -> None:
        self.lines.append((text, None, True))

    def warn(self, text: str) -> None:
        self._pipe.send(("warning", self._place, text))

    def _tell_of_epoch(self, line: str, is_landmark: bool) -> None:
        self._line = line

    def _show(self, share: float, **fields: Any) -> None:
        if share and time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self._reported_at = time.monotonic()
            self._pipe.send(("progress", self._place, (share, self._line)))


def _work(stacks: Sequence[list[Planned]], taken: Any, pipe: Connection, display: Display) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command passes it on, as SIGTERM
    torch.set_num_threads(1)  # more would hang, since the parent's threads are not here
    try:
        while True:
            with taken.get_lock():
                place = taken.value
                taken.value += 1
            if place >= len(stacks):
                break
            messenger = _Messenger(pipe, place, *display.count_from(sum(map(len, stacks[:place]))))
            runs = run_stacks([stacks[place]], messenger)
            pipe.send(("ended", place, (runs, messenger.lines)))
    except Exception as error:
        pipe.send(("error", 0, error))
    finally:
        if wandb := sys.modules.get("wandb"):
            with contextlib.suppress(BaseException):
                wandb.teardown()
        os._exit(0)
