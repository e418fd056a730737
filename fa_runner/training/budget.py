"""The memory that a job may use, and refusing one that would need more."""

import contextlib
import math
import os
from pathlib import Path

import torch

from fa_runner.config.settings import Settings
from fa_runner.errors import SetupError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Budget:
    def __init__(self, settings: Settings) -> None:
        gpu = _gpu_limit(settings)
        self.is_a_gpus, self._limit = gpu is not None, gpu or host_limit(settings)
        self._needs: dict[str, float] = {}

    @property
    def spare(self) -> float:
        return self._limit - sum(self._needs.values())

    def count(self, what: str, size: float) -> None:
        """In place of any earlier figure for the same thing."""
        self._needs[what] = size
        if self.spare < 0:
            largest = sorted(self._needs.items(), key=lambda need: -need[1])[:3]
            shares = "; ".join(f"{name} {_mb(size)}" for name, size in largest if size)
            raise SetupError(
                f"This job needs {_mb(sum(self._needs.values()))} or more ({shares}), and the "
                f"limit is {_mb(self._limit)}. Make it smaller, or raise limits.memory_mb."
            )


def host_limit(settings: Settings) -> float:
    """In bytes: `limits.memory_mb`, or else what this process is allowed."""
    if settings.limits.memory_mb:
        return settings.limits.memory_mb * 2**20
    limits = [math.inf]
    with contextlib.suppress(ImportError):  # Windows has neither
        import resource

        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        limits += [resource.getrlimit(k)[0] for k in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_bytes()))
    return min(limit for limit in limits if limit > 0)


def _gpu_limit(settings: Settings) -> float | None:
    if settings.limits.memory_mb or settings.device == "cpu":
        return None
    if torch.cuda.is_available():
        cards = range(torch.cuda.device_count())
        return max(torch.cuda.get_device_properties(card).total_memory for card in cards)
    # A login node knows nothing of the card that the job will get.
    return None if settings.device == "auto" else math.inf


def _mb(size: float) -> str:
    return f"{size / 2**20:,.0f} MB" if size >= 2**24 else f"{size / 2**20:.2g} MB"
