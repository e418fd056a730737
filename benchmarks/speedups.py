"""What each small speed-up is worth: the CPU time without it, over the CPU time with it."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.timing import at_least
from benchmarks.workloads import Bench, first_batch
from fa_runner.training.recorded import kernels, optimizer, simplify, step

Switch = Callable[[], AbstractContextManager[Any]]

_LEAST_GAIN = 1.05
_ROUNDS = 41
_SECONDS_PER_ROUND = 0.03
_COMMAND_ROUNDS = 5

_TINY = ("mode=DRTP", "model.hidden=[32,32]", "batch_size=32")
_PC = ("experiment=pc_mnist", "subset=1024")
_TANH = ("dataset=mnist", "subset=1024", "mode=DRTP", "batch_size=256")


def _without_simplifying() -> AbstractContextManager[Any]:
    return patch.object(step, "simplified", lambda module: module)


def _without_pass(name: str) -> Switch:
    return partial(patch.object, simplify, name, lambda *arguments: None)


def _without_kernel(operation: Any) -> Switch:
    large = kernels._large

    def others(module: Any, wanted: Any) -> list[Any]:
        return [] if wanted is operation else large(module, wanted)

    return partial(patch.object, kernels, "_large", others)


def _without_own_kernels() -> AbstractContextManager[Any]:
    return patch.object(kernels, "_is_too_small_for_onednn", lambda node: False)


def _without_adams_kernel() -> AbstractContextManager[Any]:
    patches = ExitStack()
    for module in (step, optimizer):
        patches.enter_context(patch.object(module, "take_step", lambda own: own.step()))
    return patches


def _with_autograd() -> AbstractContextManager[Any]:
    return patch.object(step, "without_autograd", torch.no_grad)


def step_speedups(bench: Bench) -> None:
    colour = ("dataset=npz", f"dataset.path={bench.folder / 'colour.npz'}")
    conv = (*colour, "model=cnn", "mode=DRTP", "batch_size=100", "compile=true")
    tiny_pc = (*_TINY, "mode=PC")
    bias = kernels.aten.convolution_backward.default
    cases = [
        ("Simplifying a recording", _without_simplifying, _PC, 1),
        ("Skipping idle calls", _without_pass("_skip_idle_calls"), tiny_pc, 8),
        ("Merging repeats", _without_pass("_merge_repeats"), tiny_pc, 8),
        ("Calling directly", _without_pass("_call_directly"), tiny_pc, 8),
        ("Making constants once", _without_pass("_make_constants_once"), _TINY, 1),
        ("Leaving out autograd's dispatch", _with_autograd, tiny_pc, 8),
        ("Calling Adam's kernel", _without_adams_kernel, _TINY, 1),
        ("oneDNN's tanh", _without_kernel(kernels.aten.tanh.default), _TANH, 1),
        ("PyTorch's own small kernels", _without_own_kernels, _PC, 1),
        ("PyTorch's own small kernels, in a tiny MLP", _without_own_kernels, _TINY, 1),
        ("Summing a convolution's bias", _without_kernel(bias), conv, 1),
        ("Max-pooling by comparisons", _without_kernel(kernels._POOLING_BACKWARD), conv, 1),
    ]
    threads = torch.get_num_threads()
    for what, switch, overrides, runs in cases:
        on, off = (_timer(bench, it, overrides, runs) for it in (nullcontext, switch))
        _report(what, on, off, _ROUNDS)
    torch.set_num_threads(threads)


def _timer(
    bench: Bench, switch: Switch, overrides: tuple[str, ...], runs: int
) -> Callable[[], float]:
    """Gives the CPU seconds of one recorded step."""
    shared = (*overrides, "threads=1", "alignment.every=0")
    with switch():
        loops = [bench.loop(*shared, f"seed={seed}") for seed in range(runs)]
        steps = [loop.step for loop in loops]
        recorded = step.RecordedStep(steps, loops[0].examples()[:1], loops[0].settings)
    batches = [first_batch(loop) for loop in loops]

    def seconds() -> float:
        with switch():
            recorded(batches)  # the other side has emptied the cache
            calls = 0
            started = time.process_time()
            while (spent := time.process_time() - started) < _SECONDS_PER_ROUND:
                recorded(batches)
                calls += 1
        return spent / calls

    return seconds


_COMMAND = """
import contextlib, gc
from fa_runner.cli import run
{before}
status = run.main()
{after}
raise SystemExit(status)
"""


def process_speedups(bench: Bench) -> None:
    cases = [
        ("No collection during imports", "run.importing = contextlib.nullcontext", ""),
        ("No collection at the exit", "", "gc.unfreeze()"),
    ]
    on = partial(_command_seconds, bench, "", "")
    for what, before, after in cases:
        _report(what, on, partial(_command_seconds, bench, before, after), _COMMAND_ROUNDS)


def _command_seconds(bench: Bench, before: str, after: str) -> float:
    code = _COMMAND.format(before=before, after=after)
    folder = tempfile.mkdtemp(dir=bench.folder)
    overrides = ["epochs=1", "threads=1", "wandb.mode=disabled", f"output_dir={folder}"]
    started = _seconds_of_children()
    words = [sys.executable, "-c", code, *overrides, *bench.common]
    subprocess.run(words, check=True, capture_output=True)
    return _seconds_of_children() - started


def _seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _report(what: str, on: Callable[[], float], off: Callable[[], float], rounds: int) -> None:
    pairs = [(on(), off()) for _ in range(rounds)]
    ratio = statistics.median(without / with_it for with_it, without in pairs)
    seconds = statistics.median(with_it for with_it, _ in pairs)
    at_least(what, ratio, _LEAST_GAIN, f"{1e3 * seconds:.2f} ms with it")
