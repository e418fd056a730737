"""Memory, fixed costs, and growth with the size of the work."""

import itertools
import json
import shutil
import statistics
import time
import weakref

import torch
from torch import Tensor

from benchmarks.timing import at_most, interleaved
from benchmarks.workloads import Bench, command, one_step, results_in
from fa_runner.training.recorded.graph import state_of


def activations(bench: Bench) -> None:
    def peak(depth: int, *overrides: str) -> float:
        """The most that autograd holds at one time for the backward pass, weights aside."""
        loop = bench.loop("batch_size=1024", f"model.hidden={[256] * depth}", *overrides)
        weights = {p.untyped_storage().data_ptr() for p in state_of(loop.parts)}
        held: weakref.WeakSet[Tensor] = weakref.WeakSet()
        peaks = []

        def pack(tensor: Tensor) -> Tensor:
            held.add(tensor := tensor.detach())
            storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in held}
            peaks.append(sum(size for place, size in storages.items() if place not in weights))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            one_step(loop)()
        return max(peaks) / 2**20

    backprop = peak(64, "mode=BP")
    for mode in ("DRTP", "local", "predsim"):
        deep, few = (
            peak(depth, f"mode={mode}", "mode.update_in_forward=true") for depth in (64, 4)
        )
        detail = f"{deep:.1f} MB against {few:.1f}; BP at 64 layers holds {backprop:.1f}"
        at_most(f"{mode}'s activation memory, 64 layers over 4", deep / few, 1.2, detail)


def startup(bench: Bench) -> None:
    commands = {
        f"`fa-run {word}`": command("fa-run", word, status=status)
        for word, status in (("--help", 0), ("lr=abc", 2))
    }
    for name, seconds in interleaved(commands, rounds=3).items():
        at_most(name, seconds, 1, "", " s")


def sweep(bench: Bench) -> None:
    def timed(jobs: int) -> tuple[float, list[dict]]:
        folder = bench.folder / f"sweep{jobs}"
        grid = ("-m", "mode=BP,DFA", f"seed=range({jobs // 2})", "epochs=1", "wandb.mode=offline")
        started = time.perf_counter()
        command("fa-run", *grid, *bench.common, f"output_dir={folder}")()
        spent = time.perf_counter() - started
        return spent - sum(r["seconds_per_epoch"] for r in results_in(folder)), results_in(folder)

    (few, _), (many, results) = timed(2), timed(100)
    at_most("Fixed cost of a further job", (many - few) / 98, 0.5, "with offline W&B", " s")
    peaks = [r["peak_memory_mb"] for mode in ("BP", "DFA") for r in results if r["mode"] == mode]
    early, late = statistics.median(peaks[5:15]), statistics.median(peaks[-10:])
    at_most(
        "Memory of jobs 91–100 over jobs 6–15",
        late / early,
        1.05,
        f"{late:.0f} MB against {early:.0f}",
    )

    copies = bench.folder / "copies"
    for source, index in itertools.product((bench.folder / "sweep100").glob("runs/*"), range(10)):
        target = copies / f"{source.name}-{index}"
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.pt"))
        result = json.loads((target / "result.json").read_text())
        result["config"]["lr"] *= 2**index
        (target / "result.json").write_text(json.dumps(result))
    seconds = interleaved({"": command("fa-report", str(copies))}, rounds=1, warm_up=0)[""]
    at_most("`fa-report` on 1,000 runs", seconds, 15, "", " s")


def samples(bench: Bench) -> None:
    measured = []
    for count in (20000, 200000):
        folder = bench.folder / f"samples{count}"
        sizes = (f"dataset.train_samples={count}", f"dataset.test_samples={count // 5}")
        task = ("dataset=synth_regression", "batch_size=200", "epochs=2", "wandb.mode=disabled")
        command("fa-run", *task, *sizes, *bench.common, f"output_dir={folder}")()
        measured += results_in(folder)
    for what, key, unit in (("Time", "seconds_per_epoch", "s"), ("Memory", "peak_memory_mb", "MB")):
        small, large = (result[key] for result in measured)
        at_most(
            f"{what} at 10× the samples",
            large / small,
            10,
            f"{large:.4g} {unit} against {small:.4g}",
        )
