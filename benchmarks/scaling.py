"""Memory, fixed costs, and growth with the size of the work."""

import itertools
import json
import shutil
import statistics
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.timing import at_most, interleaved
from benchmarks.workloads import Bench
from fa_runner.training.step import Tally


def _command(name: str, *arguments: str) -> Callable[[], object]:
    path = str(Path(sys.executable).with_name(name))
    # Status 2 is a refused config, which is one of the things that are timed.
    expected = 2 if "lr=abc" in arguments else 0

    def run() -> None:
        done = subprocess.run([path, *arguments], capture_output=True, text=True)
        if done.returncode != expected:
            raise RuntimeError(done.stderr)

    return run


def _results(folder: Path) -> list[dict]:
    found = (json.loads(path.read_text()) for path in folder.glob("runs/*/result.json"))
    return sorted(found, key=lambda result: result["seed"])


def activations(bench: Bench) -> None:
    def peak(depth: int, *overrides: str) -> float:
        """The most that autograd holds at one time for the backward pass, weights aside."""
        learner = bench.learner("batch_size=1024", f"model.hidden={[256] * depth}", *overrides)
        weights = {p.untyped_storage().data_ptr() for p in learner.parts.model.parameters()}
        held: weakref.WeakSet[Tensor] = weakref.WeakSet()
        peaks = []

        def pack(tensor: Tensor) -> Tensor:
            held.add(tensor := tensor.detach())
            storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in held}
            peaks.append(sum(size for place, size in storages.items() if place not in weights))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            learner.step(next(learner.batches(0)), 1e-4, Tally(learner.parts.device))
        return max(peaks) / 2**20

    deep, shallow = (peak(depth, "mode=DRTP", "mode.update_in_forward=true") for depth in (64, 4))
    detail = f"{deep:.1f} MB against {shallow:.1f}; BP at 64 layers holds {peak(64, 'mode=BP'):.1f}"
    at_most("DRTP's activation memory, 64 layers over 4", deep / shallow, 1.2, detail)


def startup(bench: Bench) -> None:
    commands = {f"`fa-run {word}`": _command("fa-run", word) for word in ("--help", "lr=abc")}
    for name, seconds in interleaved(commands, rounds=3).items():
        at_most(name, seconds, 1, "", " s")


def sweep(bench: Bench) -> None:
    def timed(jobs: int) -> tuple[float, list[dict]]:
        folder = bench.folder / f"sweep{jobs}"
        grid = ("-m", "mode=BP,DFA", f"seed=range({jobs // 2})", "epochs=1", "wandb.mode=offline")
        started = time.perf_counter()
        _command("fa-run", *grid, *bench.common, f"output_dir={folder}")()
        spent = time.perf_counter() - started
        return spent - sum(r["seconds_per_epoch"] for r in _results(folder)), _results(folder)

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
    seconds = interleaved({"": _command("fa-report", str(copies))}, rounds=1, warm_up=0)[""]
    at_most("`fa-report` on 1,000 runs", seconds, 15, "", " s")


def samples(bench: Bench) -> None:
    measured = []
    for count in (20000, 200000):
        folder = bench.folder / f"samples{count}"
        sizes = (f"dataset.train_samples={count}", f"dataset.test_samples={count // 5}")
        task = ("dataset=synth_regression", "batch_size=200", "epochs=2", "wandb.mode=disabled")
        _command("fa-run", *task, *sizes, *bench.common, f"output_dir={folder}")()
        measured += _results(folder)
    for what, key, unit in (("Time", "seconds_per_epoch", "s"), ("Memory", "peak_memory_mb", "MB")):
        small, large = (result[key] for result in measured)
        at_most(
            f"{what} at 10× the samples",
            large / small,
            10,
            f"{large:.4g} {unit} against {small:.4g}",
        )
