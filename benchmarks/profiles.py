"""Where the time of a step goes."""

import collections
import itertools
import statistics
import time

import torch
from torch.profiler import profile

from benchmarks.steps import DEEP
from benchmarks.timing import report
from benchmarks.workloads import Bench
from fa_runner.training.loop import Loop

_KINDS = {"aten::mm": "products", "aten::addmm": "products", "aten::_fused_adam_": "Adam"}
_WORK = {
    "`drtp_mnist`, DRTP": (("experiment=drtp_mnist", "mode=DRTP"), 50),
    "784-4×1000-10, DFA": ((*DEEP, "mode=DFA"), 5),
    "784-4×1000-10, BP": ((*DEEP, "mode=BP"), 5),
}


def profiles(bench: Bench) -> None:
    """On a GPU this is the host's side: the time to launch each kernel."""
    loops = {name: bench.loop(*overrides) for name, (overrides, _) in _WORK.items()}
    rounds = [
        {name: _milliseconds(loops[name], steps) for name, (_, steps) in _WORK.items()}
        for _ in range(9)
    ]
    for name in _WORK:
        ms = {k: statistics.median(one[name][k] for one in rounds) for k in rounds[0][name]}
        detail = ", ".join(f"{kind} {spent:.2f}" for kind, spent in ms.items())
        report(f"Profile of a step: {name}", f"{sum(ms.values()):.2f} ms", "", None, detail)


def _milliseconds(loop: Loop, steps: int) -> dict[str, float]:
    batches = loop.batches.of_epoch(0)
    loop.step(next(batches))
    with profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        started = time.perf_counter()
        for batch in itertools.islice(batches, steps):
            loop.tally.add(loop.step(batch))
        seconds = time.perf_counter() - started
    spent = collections.Counter({"products": 0.0, "Adam": 0.0, "other kernels": 0.0})
    for event in profiler.key_averages():
        if event.key.startswith("aten::"):
            spent[_KINDS.get(event.key, "other kernels")] += event.self_cpu_time_total / 1e6
    spent["Python, autograd and the profiler"] = seconds - spent.total()
    return {kind: 1e3 * total / steps for kind, total in spent.items()}
