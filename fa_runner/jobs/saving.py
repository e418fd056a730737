"""When a checkpoint is due."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from fa_runner.ranks import from_first_rank, world_size

_SAVING_SHARE = 0.01  # of the time, at most, goes to checkpoints within an epoch
_STEPS_PER_VOTE = 16  # ranks have to agree on a checkpoint, and agreeing stalls a GPU


class Schedule:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._took = seconds, 0.0
        self._saved_at = time.monotonic()

    def is_due(self, step: int, ends_epoch: bool) -> bool:
        if not ends_epoch and world_size() > 1 and step % _STEPS_PER_VOTE:
            return False
        wait = self._seconds if ends_epoch else max(self._seconds, self._took / _SAVING_SHARE)
        return from_first_rank(lambda: time.monotonic() - self._saved_at >= wait)

    @contextmanager
    def saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._saved_at = time.monotonic()
        self._took = self._saved_at - began
