"""Estimating the memory that a job needs, and refusing one that cannot fit."""

import contextlib
import ctypes
import math
import os
import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fa_runner.errors import SetupError
from fa_runner.hooks.attached import AttachedRule
from fa_runner.layers.calls import untouched
from fa_runner.schema import Settings

# What the process held before its first model, without the data. It is read only once, because the
# allocator keeps memory that earlier jobs have freed, and later ones use that again.
_held_at_first: dict[str, int] = {}


class Budget:
    def __init__(
        self,
        settings: Settings,
        data_bytes: float,
        remedies: Mapping[str, str],
        on_host: bool = False,
    ) -> None:
        """`remedies` say how to lessen a thing that is counted, by its name."""
        self._remedies = remedies
        gpu = None if on_host else _gpu_limit(settings)
        self.is_a_gpus = gpu is not None
        self._needs: dict[str, float] = {}
        self._advice = "Or raise limits.memory_mb."
        if gpu or settings.limits.memory_mb:
            self._limit = gpu or host_limit(settings)
            return
        if not _held_at_first:
            held = _held_by_process()
            _held_at_first.update({key: max(0, round(held[key] - data_bytes)) for key in held})
        limit = min(_host_limits(), key=lambda it: it.size - _held_at_first.get(it.counts, 0))
        self._limit = limit.size - _held_at_first.get(limit.counts, 0)
        self._advice = (
            f"The limit is what {limit.name} leaves of {as_mebibytes(limit.size)}, beside the "
            "process itself, and limits.memory_mb overrules it."
        )

    @property
    def spare(self) -> float:
        return self._limit - sum(self._needs.values())

    def total_but(self, what: str) -> float:
        return sum(size for name, size in self._needs.items() if name != what)

    def count(self, what: str, size: float) -> None:
        """In place of any earlier figure for the same thing."""
        self.count_all({what: size})

    def count_all(self, needs: Mapping[str, float]) -> None:
        self._needs |= needs
        if self.spare < 0:
            largest = sorted(self._needs.items(), key=lambda need: -need[1])[:3]
            shares = "; ".join(f"{name} {as_mebibytes(size)}" for name, size in largest if size)
            needed = as_mebibytes(sum(self._needs.values()))
            remedy = self._remedies.get(largest[0][0], "Make the job smaller.")
            raise SetupError(
                f"This job needs {needed} or more, since the count stopped there ({shares}), and "
                f"the limit is {as_mebibytes(self._limit)}. {remedy} {self._advice}"
            )


def host_limit(settings: Settings) -> float:
    """In bytes: `limits.memory_mb`, or else what this process is allowed."""
    if settings.limits.memory_mb:
        return settings.limits.memory_mb * 2**20
    return min(limit.size for limit in _host_limits())


class _Limit(NamedTuple):
    name: str
    size: float
    counts: str  # the line of /proc/self/status with what the process has used of it


def _host_limits() -> list[_Limit]:
    limits = [_Limit("the cgroup", cgroup_limit(), "RssAnon")]
    with contextlib.suppress(ImportError):  # Windows has neither
        import resource

        physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        limits += [
            _Limit("the machine", physical, "RssAnon"),
            _Limit("ulimit -d", resource.getrlimit(resource.RLIMIT_DATA)[0], "VmData"),
            _Limit("ulimit -v", resource.getrlimit(resource.RLIMIT_AS)[0], "VmSize"),
        ]
    return [limit for limit in limits if limit.size > 0]


def cgroup_limit(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> float:
    """The least limit of the process's cgroup and those above it, under version 1 or 2."""
    limits = [math.inf]
    for line in _lines_of(membership):
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            values = _lines_of(root / controllers / group / name)
            limits += [int(value) for value in values if value.isdigit()]  # or else it is "max"
    return min(limits)


def _held_by_process() -> dict[str, int]:
    lines = (line.split() for line in _lines_of(Path("/proc/self/status")) if line.endswith(" kB"))
    return {name.rstrip(":"): 1024 * int(size) for name, size, *_ in lines if size.isdigit()}


def _lines_of(path: Path) -> list[str]:
    """Empty where the system has no such file."""
    try:
        return path.read_text("utf-8", errors="replace").splitlines()
    except OSError:
        return []


def _gpu_limit(settings: Settings) -> float | None:
    if settings.limits.memory_mb or settings.device == "cpu":
        return None
    if torch.cuda.is_available():
        cards = range(torch.cuda.device_count())
        return max(torch.cuda.get_device_properties(card).total_memory for card in cards)
    # A login node knows nothing of the card that the job will get.
    return None if settings.device == "auto" else math.inf


def as_mebibytes(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB" if size >= 2**24 else f"{size / 2**20:.2g} MiB"


@dataclass(frozen=True)
class Activations:
    """For one sample."""

    largest: int
    total: int


def measure_activations(model: nn.Module, example: Tensor) -> Activations:
    """From the input and the modules' outputs, in one pass that leaves no trace."""
    sizes = [example.nbytes]
    kept = [example.nbytes]

    def record(module: nn.Module, args: Any, output: Any) -> None:
        parts = output if isinstance(output, tuple | list) else [output]
        sizes.append(sum(part.nbytes for part in parts if isinstance(part, Tensor)))
        is_leaf = next(module.children(), None) is None
        if is_leaf and not any(output is given for given in args):
            kept.append(sizes[-1])

    if not any(map(nn.parameter.is_lazy, model.parameters())):
        # A model that fails here is explained by the dry run that follows.
        with contextlib.ExitStack() as stack, contextlib.suppress(Exception), torch.no_grad():
            stack.enter_context(untouched(model))
            for module in model.modules():
                stack.enter_context(module.register_forward_hook(record))
            model(example)
    return Activations(math.ceil(max(sizes) / len(example)), sum(kept) // len(example))


class NothingAllocated(TorchFunctionMode):
    """Feedback is drawn on the CPU even for a model on the meta device, unless this is entered."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty:
            kwargs = {**(kwargs or {}), "device": "meta"}
        return func(*args, **(kwargs or {}))


def feedback_bytes(rule: AttachedRule) -> int:
    """A measurement copies all of it, to put it back afterwards."""
    return 2 * bytes_of(rule.state_dict().values())


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def return_freed_memory() -> None:
    """glibc keeps it for the next allocation, which one of another size may never use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
