"""Memory, fixed costs, and growth with the size of the work."""

import dataclasses
import itertools
import json
import shutil
import statistics
import time

import torch

from benchmarks.timing import at_most, interleaved
from benchmarks.workloads import Bench, command, first_batch, results_in, run_epoch
from fa_runner.training.loop import Loop


def costs(bench: Bench) -> None:
    """`cost.step_bytes` on resnet56 at batch 64, beside torch's profiler."""
    colour = ("dataset=npz", f"dataset.path={bench.folder / 'colour.npz'}", "device=cpu")
    activations: dict[str, float] = {}
    for name in ("BP", "BP mode.checkpoint=true", "FA", "DFA", "DRTP", "local", "DTP", "MeZO"):
        loop = bench.loop(*f"mode={name}".split(), *colour, "model=resnet56", "batch_size=64")
        cost = loop.parts.cost.as_result()
        profiled = _profiled_step_bytes(loop)
        activations[name] = 64 * cost["activation_bytes"]
        detail = (
            f"{cost['step_bytes'] / 1e6:.1f} MB against {profiled / 1e6:.1f}, with "
            f"{activations[name] / 1e6:.1f} of activations; {cost['flops'] / 1e6:.0f} MFLOP"
        )
        gap = 100 * abs(cost["step_bytes"] / profiled - 1)
        at_most(f"{name}: `step_bytes` differs from the profiler by", gap, 10, detail, "%")
    for name in ("DRTP", "local"):
        at_most(f"{name}'s activations over BP's", activations[name] / activations["BP"], 0.2, "")


def _profiled_step_bytes(loop: Loop) -> int:
    """Of two real steps, since the first makes the optimizer's state, and what they are given."""
    batch = first_batch(loop)
    given = [batch.inputs, batch.targets]
    for part in (loop.parts.model, loop.parts.rule):
        given += part.state_dict().values()
    with torch.profiler.profile(profile_memory=True) as profile:
        loop.step(batch)
        loop.step(batch)
    events = (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")
    sizes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return sum(tensor.nbytes for tensor in given) + max(itertools.accumulate(sizes))


def counting(bench: Bench) -> None:
    loop = bench.loop("dataset=mnist")
    count = dataclasses.replace(loop.parts.cost).as_result  # a copy, which has not yet counted
    first = interleaved({"": count}, rounds=1, warm_up=0)[""]
    run = loop.settings.epochs * interleaved({"": lambda: run_epoch(loop)}, rounds=2)[""]
    detail = f"{1e3 * first:.0f} ms in {run:.0f} s"
    at_most("Counting the cost of a default MNIST run", 100 * first / run, 2, detail, "%")


def startup(bench: Bench) -> None:
    commands = {
        f"`fa-run {word}`": command("fa-run", word, status=status)
        for word, status in (("--help", 0), ("lr=abc", 2))
    }
    for name, seconds in interleaved(commands, rounds=3).items():
        at_most(name, seconds, 1, "", " s")
    folders = (f"output_dir={bench.folder / f'start{number}'}" for number in itertools.count())
    short = ("epochs=1", "wandb.mode=offline", *bench.common)
    rivals = {
        "run": lambda: command("fa-run", *short, next(folders))(),
        "import": command("python", "-c", "import torch"),
    }
    run, bare = interleaved(rivals, rounds=7).values()
    detail = f"{run:.2f} s against {bare:.2f}, with offline W&B and the report"
    at_most("`fa-run epochs=1` over importing torch", run / bare, 2.5, detail)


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
