"""Letting the ranks of a pipeline know when one of them has failed, and why.

A rank that waits for a message cannot tell a slow sender from a lost one. So a thread of each rank
keeps a count going in torch's store, with the rank's error beside it once there is one.
"""

import json
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

from fa_runner.errors import SetupError, first_line
from fa_runner.jobs.process import RankLost
from fa_runner.ranks import from_every_rank, rank, world_size

_TICK = 0.25  # seconds
SILENT_TICKS = 120  # after so many, a rank that has not stopped by itself is ended
_ANSWER_TICKS = 10  # how long a failing rank waits to be heard, and to hear the others
_DONE = "done"
_STOPPED = "stopped"  # by a signal, or because another rank has gone

_watch: "_Watch | None" = None


@contextmanager
def ranks_watched() -> Iterator[None]:
    """An error that follows from another rank's failure becomes `RankLost`."""
    global _watch
    _watch = _Watch()
    try:
        yield
    except BaseException as error:
        if cause := cause_on_other_rank(error):
            print(f"error: {cause}", file=sys.stderr, flush=True)
            raise RankLost from None
        raise
    finally:
        _watch.close()
        _watch = None


def cause_on_other_rank(error: BaseException) -> str | None:
    """For an error that ends this process. The first call tells the other ranks of it."""
    return _watch.explain(error) if _watch else None


class _Watch:
    def __init__(self) -> None:
        self._rank = rank()
        self._others = [number for number in range(world_size()) if number != rank()]
        self._report: str | None = None  # of this rank, once it is ending
        self._reports: dict[int, str] = {}
        self._counts = dict.fromkeys(range(world_size()), 0)
        self._silent_ticks = dict.fromkeys(range(world_size()), 0)
        self._cause: str | None = None
        self._is_closed = threading.Event()
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = dist.TCPStore(*address, timeout=timedelta(seconds=30))
        self._keys = from_every_rank(f"fa_runner/{secrets.token_hex(8)}")
        self._store.set(self._keys[self._rank], json.dumps([0, None]))
        # Two threads, since the first may wait for the store as long as the main one for a rank.
        self._exchange = threading.Thread(target=self._exchange_counts, daemon=True)
        self._exchange.start()
        threading.Thread(target=self._end_if_stuck, daemon=True).start()

    def explain(self, error: BaseException) -> str | None:
        if self._report is None:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun's, for the same cause
            self._report = _report_of(error)
            for _ in range(_ANSWER_TICKS):
                if len(self._reports) == len(self._keys) or self._is_explained:
                    break
                time.sleep(_TICK)
            if self._report == _STOPPED:
                self._cause = self._failure() or self._silence(_ANSWER_TICKS // 2)
        return self._cause

    def close(self) -> None:
        self._report = self._report or _DONE
        self._is_closed.set()
        self._exchange.join(_ANSWER_TICKS * _TICK)

    @property
    def _is_explained(self) -> bool:
        return self._report == _STOPPED and self._failure() is not None

    def _failure(self) -> str | None:
        for number in self._others:
            if (report := self._reports.get(number, _DONE)) not in (_DONE, _STOPPED):
                return f"Rank {number} has failed: {report}"
        return None

    def _silence(self, ticks: int) -> str | None:
        silent = [it for it in self._others if self._silent_ticks[it] >= ticks]
        if self._silent_ticks[self._rank] >= ticks:  # the store is on that machine
            silent = [0] if self._rank else []
        for number in silent:
            if number not in self._reports:
                return (
                    f"Rank {number} no longer answers. It was killed, as when memory runs out, or "
                    "its machine cannot be reached."
                )
        return None

    def _exchange_counts(self) -> None:
        with suppress(RuntimeError):  # the store has gone, and that shows as silence
            is_last = False
            while not is_last:
                is_last = self._is_closed.wait(_TICK)
                own = json.dumps([self._counts[self._rank] + 1, self._report])
                self._store.set(self._keys[self._rank], own)
                for number, entry in enumerate(self._store.multi_get(self._keys)):
                    count, report = json.loads(entry)
                    if count != self._counts[number]:
                        self._counts[number] = count
                        self._silent_ticks[number] = 0
                    if report:
                        self._reports[number] = report

    def _end_if_stuck(self) -> None:
        """It counts its own ticks and not the time, so a job that was suspended goes on."""
        since_failure = 0
        while not self._is_closed.wait(_TICK):
            for number in self._silent_ticks:
                self._silent_ticks[number] += 1
            since_failure += self._failure() is not None
            cause = self._failure() if since_failure > SILENT_TICKS else self._silence(SILENT_TICKS)
            if cause:
                print(f"error: {cause} Repeat the command to go on.", file=sys.stderr, flush=True)
                os._exit(1)  # the main thread is in a wait that nothing can interrupt


def _report_of(error: BaseException) -> str:
    is_lost_connection = isinstance(error, dist.DistError) or "/gloo/" in str(error)
    if is_lost_connection or not isinstance(error, Exception):
        return _STOPPED
    return (
        str(error)
        if isinstance(error, SetupError)
        else f"{type(error).__name__}: {first_line(error)}"
    )
