"""Estimating the memory that a job needs, and refusing one that cannot fit."""

import contextlib
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fa_runner.errors import SetupError
from fa_runner.hooks.attached import AttachedRule
from fa_runner.layers.calls import untouched
from fa_runner.schema import Settings

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Budget:
    def __init__(self, settings: Settings) -> None:
        gpu = _gpu_limit(settings)
        self.is_a_gpus = gpu is not None
        self._limit = gpu or host_limit(settings)
        self._needs: dict[str, float] = {}

    @property
    def spare(self) -> float:
        return self._limit - sum(self._needs.values())

    def total_but(self, what: str) -> float:
        return sum(size for name, size in self._needs.items() if name != what)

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
    """A checkpoint copies all of it, and what is learned has a gradient and two moments."""
    return 2 * bytes_of(rule.state_dict().values()) + 3 * bytes_of(rule.parameters())


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
