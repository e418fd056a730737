"""Many runs at once against one after another."""

import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timing import at_least, at_most, interleaved, report
from benchmarks.workloads import Bench, command, results_in
from fa_runner.training.stack import RunStack

_TINY = ("mode=DRTP", "model.hidden=[32,32]", "batch_size=32")


def _sweep(
    bench: Bench, name: str, runs: int, stack: int | str, *overrides: str
) -> tuple[float, float]:
    """The seconds of the whole command, and those that its runs report as training."""
    folder = bench.folder / f"{name}-{stack}"
    sweep = ("-m", f"seed=range({runs})", f"stack={stack}", "wandb.mode=disabled", *overrides)
    started = time.perf_counter()
    command("fa-run", *sweep, *bench.common, f"output_dir={folder}")()
    whole, results = time.perf_counter() - started, results_in(folder)
    assert [result["status"] for result in results] == ["finished"] * runs
    assert all((result["stacked"] == 1) == (stack == 1) for result in results)
    return whole, sum(result["seconds_per_epoch"] * result["epochs"] for result in results)


def stacked_command(bench: Bench) -> None:
    small = ("dataset=mnist", "mode=DRTP", "model.hidden=[100,100]", "batch_size=64", "epochs=5")
    single, default, asked = (_sweep(bench, "mnist", 16, it, *small)[0] for it in (1, "auto", 16))
    what = "16 runs of 784-100-100-10, the whole command, against `stack=1`"
    at_least(what, single / default, 3, f"{default:.1f} s against {single:.1f}, 5 epochs")
    detail = f"{asked:.1f} s against {default:.1f}"
    at_most("That command with `stack=16`, over `stack=auto`", asked / default, 1, detail)


def stacked_training(bench: Bench) -> None:
    """One stack, since the times of several workers cannot be added."""
    in_one = (*_TINY, f"threads={torch.get_num_threads()}")
    single, stacked = (_sweep(bench, "tiny", 32, stack, *in_one)[1] for stack in (1, 32))
    what = "32 runs of 64-32-32-10 with angles, training time of one stack, against `stack=1`"
    at_least(what, single / stacked, 12, f"{stacked:.1f} s against {single:.1f}, 30 epochs")


def stacked_steps(bench: Bench) -> None:
    """Eight runs of these sizes are one stack under `stack=auto` on a GPU."""
    for hidden in ("[500,500]", "[1000,1000,1000,1000]"):
        shared = ("dataset=mnist", "mode=DFA", f"model.hidden={hidden}", "alignment.every=0")
        alone, *others = (bench.loop(*shared, f"seed={seed}") for seed in range(9))
        rivals = {"singly": alone.advance, "stacked": RunStack(others).advance}
        single, stacked = interleaved(rivals, rounds=9, calls=10).values()
        what = f"DFA steps of 8 runs with the hidden layers {hidden}, stacked against singly"
        detail = f"{1e3 * stacked:.1f} ms against {8e3 * single:.1f}"
        report(what, f"{8 * single / stacked:.1f}×", "", None, detail)


class _Counter(TorchDispatchMode):
    """Counts the operators that compute or copy, and not those that only make a view."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view and operation.namespace == "aten"
        return operation(*args, **(kwargs or {}))


def operators(bench: Bench) -> None:
    """Over one epoch's steps, with the preparation of their batches."""
    loops = [bench.loop(*_TINY, "alignment.every=0", f"seed={seed}") for seed in range(33)]
    steps, counts = len(loops[0].batches.sizes) - 1, []
    for advance, runs in ((loops[0].advance, 1), (RunStack(loops[1:]).advance, 32)):
        with _Counter() as counter:
            for _ in range(steps):
                advance()
        counts.append(counter.count / steps / runs)
    ratio, detail = counts[0] / counts[1], f"{counts[1]:.2f} against {counts[0]:.1f}"
    what = "Operators for each run and step, in a stack of 32 over singly"
    report(what, f"1/{ratio:.0f}", "≤ 1/15", ratio >= 15, detail)
