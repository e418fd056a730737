"""Which jobs train together. It follows from their configs, so one command has one plan."""

import functools
import itertools
import json
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fa_runner.config.instantiate import impure_code, targets_in
from fa_runner.config.settings import checked
from fa_runner.config.sweep import Planned
from fa_runner.data.source import InMemory
from fa_runner.jobs import machine
from fa_runner.models.sequential import Chain
from fa_runner.ranks import world_size
from fa_runner.report.rows import grouped
from fa_runner.schema import Settings
from fa_runner.training.setup.assembly import Assembly, assemble
from fa_runner.training.setup.data import load_data
from fa_runner.training.setup.memory import bytes_of

# A stack saves Python's time in each step. With more bytes than these, its tensors leave a CPU's
# cache, and a GPU no longer waits for Python.
_CPU_BYTES = 2**25
_GPU_BYTES = 2**29
_MOST_RUNS = 32
LEAST_SAVED_STEPS = 1000  # which pay for the recording


def stacks_of(jobs: Sequence[Planned], workers: int = 1, shared_by: int = 1) -> list[list[Planned]]:
    """The jobs of a stack differ only in seed or rate.

    Under `stack=auto`, stacks are split until each of the `workers` has one. A number for `stack`
    is `shared_by` so many processes, which then also get a stack each.
    """
    kinds = grouped(jobs, lambda job: id(job) if job.config["stack"] == 1 else _kind(job))
    counts = [-(-len(alike) // _max_stack_size(alike, shared_by)) for alike in kinds]
    splittable = [
        at for at, alike in enumerate(kinds) if alike[0].config["stack"] == "auto" or shared_by > 1
    ]
    while sum(counts) < workers and splittable:
        largest = max(splittable, key=lambda at: len(kinds[at]) / counts[at])
        if counts[largest] == len(kinds[largest]):
            break
        counts[largest] += 1
    stacks = []
    for alike, count in zip(kinds, counts, strict=True):
        if count < len(alike):
            # Equal rates share a call of the optimizer; and all processes lock in one order.
            alike.sort(key=lambda job: (job.config["lr"], job.config["seed"]))
        bounds = [len(alike) * index // count for index in range(count + 1)]
        stacks += [alike[start:end] for start, end in itertools.pairwise(bounds)]
    places = {id(job): place for place, job in enumerate(jobs)}
    return sorted(stacks, key=lambda stack: min(places[id(job)] for job in stack))


def workers_for(jobs: Sequence[Planned], cores: int) -> int:
    """How many processes of one thread are to share the jobs. That pays if all are small."""
    if min(len(jobs), cores) < 2 or any(job.config["threads"] for job in jobs):
        return 1
    sizes = [_size_of(_kind(job)) for job in jobs]
    if not all(sizes) or sum(size.steps for size in sizes if size) < 2 * LEAST_SAVED_STEPS:
        return 1
    fitting = (size.max_runs_in_memory // size.max_useful_runs for size in sizes if size)
    # Each worker has to get a stack of two at least, if a size is asked for.
    asked = (job.config["stack"] // 2 for job in jobs if job.config["stack"] != "auto")
    return max(1, min(cores, *fitting, *asked))


def obstacle_to_stacking(settings: Settings) -> str | None:
    """What is known before a step is recorded, to follow "because"."""
    if settings.plain["preconditioner"].get("_target_"):
        return "K-FAC updates its factors only in some steps"
    if settings.is_pipeline:
        return "each is a pipeline"
    if world_size() > 1:
        return "torchrun spreads each run over its ranks"
    return impure_code(settings) if settings.epochs else "they only evaluate"


def forget_sizes() -> None:
    _size_of.cache_clear()


def _kind(job: Planned) -> str:
    return json.dumps({k: v for k, v in job.config.items() if k not in ("seed", "lr")})


def _max_stack_size(alike: Sequence[Planned], shared_by: int) -> int:
    if (asked := alike[0].config["stack"]) != "auto":
        return max(1, asked // shared_by)
    # A run that has ended keeps its place in the stack, so patience would save nothing.
    size = len(alike) > 1 and not alike[0].config["patience"] and _size_of(_kind(alike[0]))
    if not size or not size.can_stack:
        return 1
    most = min(len(alike), size.max_useful_runs, size.max_runs_in_memory)
    return most if (most - 1) * size.steps >= LEAST_SAVED_STEPS else 1


class _Size(NamedTuple):
    steps: int
    max_useful_runs: int  # up to how many such runs a stack pays
    max_runs_in_memory: int  # how many fit in the memory limit
    can_stack: bool


@functools.lru_cache(maxsize=1024)
def _size_of(kind: str) -> _Size | None:
    """None unless it is a small run of our own code, which may be stacked."""
    settings = checked(json.loads(kind) | {"seed": 0, "lr": 1.0})
    is_ours = all(name.startswith(("fa_runner.", "torch.")) for name in targets_in(settings.plain))
    is_ours &= "arch" not in settings.plain["model"]  # which a library builds
    if settings.stack == 1 or not is_ours or settings.compile or world_size() > 1:
        return None
    if settings.is_pipeline:
        return None
    with machine.collected_afterwards():
        parts = assemble(settings, load_data(settings), torch.device("cpu"))
        size = _measured(settings, parts)
        parts.rule.remove()
        return size


def _measured(settings: Settings, parts: Assembly) -> _Size | None:
    trained = (p for p in (*parts.model.parameters(), *parts.rule.parameters()) if p.requires_grad)
    each = 4 * bytes_of(trained) + settings.batch_size * parts.activations.total
    on_gpu = torch.cuda.is_available() if settings.device == "auto" else settings.device != "cpu"
    room = _GPU_BYTES if on_gpu else _CPU_BYTES
    if each > room or not isinstance(parts.splits.train.samples, InMemory):
        return None
    # Batched, a convolution is a grouped one, which is slower.
    has_convolutions = any(layer.kind.startswith("conv") for layer in parts.rule.plan.layers)
    # A GPU has its own kernels for attention and recurrence, which no stack has been tried on.
    is_untried = on_gpu and not isinstance(parts.model, Chain)
    suits_recording = parts.cost.is_short and not parts.splits.train.trims
    return _Size(
        settings.epochs * -(-len(parts.splits.train) // settings.batch_size),
        min(_MOST_RUNS, room // each),
        int(min(2**20, parts.spare_bytes / (2 * parts.own_bytes) + 1)),
        suits_recording and not (has_convolutions or is_untried or obstacle_to_stacking(settings)),
    )
