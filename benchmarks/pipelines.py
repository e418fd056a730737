"""Two ranks of one thread in a pipeline, against one process and against backprop on 1F1B."""

import json
import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.timing import at_least, at_most
from benchmarks.workloads import Bench, command

RULES = ("DRTP", "local")
STEPS = 60  # in an epoch
SHARED = (
    *("-m", "mode.parts=2", "epochs=2", "threads=1", "device=cpu", "alignment.every=0"),
    *("val_fraction=0", "dataset.test_fraction=0.01", "checkpoint_seconds=1000", "stack=1"),
    "wandb.mode=disabled",
)
IN_PIPELINE = ("parallel=pipeline", f"mode={','.join(RULES)},BP", "micro_batches=2,4,8")


def pipelines(bench: Bench) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    for name, workload in workloads(bench.folder).items():
        alone, piped = (bench.folder / f"{name} {kind}" for kind in ("alone", "piped"))
        words = (*SHARED, *workload)
        command("fa-run", *words, f"mode={','.join(RULES)},BP", f"output_dir={alone}")()
        ranks = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={_free_port()}")
        program = ("-m", "fa_runner", *words, *IN_PIPELINE, f"output_dir={piped}")
        command("torchrun", *ranks, *program)()
        singles = {run["mode"]: run for run in timed_runs(alone)}
        runs = timed_runs(piped)
        against_1f1b(name, runs, target=1.2)
        for run in (run for run in runs if run["mode"] in RULES):
            subject = f"{run['mode']} on {name}"
            single = singles[run["mode"]]["step_ms"]
            detail = f"{run['step_ms']:.0f} ms against {single:.0f}; {_idle(run)}"
            at_least(f"{subject}, against one process", single / run["step_ms"], 1.6, detail)
            if name == "a transformer":
                most = run["cost"]["step_bytes"]
                whole = singles["BP"]["cost"]["step_bytes"]
                detail = f"{most / 1e6:.1f} MB against {whole / 1e6:.1f}"
                at_most(f"{subject}: a rank's `step_bytes` over BP's", most / whole, 0.6, detail)


def workloads(folder: Path) -> dict[str, tuple[str, ...]]:
    """Each one's settings. Its random data is written into the folder."""
    random = np.random.default_rng(0)
    samples = round(64 * STEPS / 0.99)
    images = random.integers(0, 256, (samples, 32, 32, 3), dtype=np.uint8)
    np.savez(folder / "images.npz", x=images, y=np.arange(samples) % 10)
    letters = random.integers(ord("!"), ord("a"), round(24 * 64 * STEPS / 0.99), dtype=np.uint8)
    (folder / "letters.txt").write_bytes(letters.tobytes())
    return {
        "ResNet-32": (
            *("model=resnet32", "batch_size=64"),
            *("dataset=npz", f"dataset.path={folder / 'images.npz'}"),
        ),
        "a transformer": (
            *("model=transformer", "model.depth=12", "model.width=128", "batch_size=24"),
            *("dataset=text", f"dataset.path={folder / 'letters.txt'}", "dataset.context=64"),
        ),
    }


def timed_runs(folder: Path) -> list[dict]:
    """Their results, each with the "step_ms" of its second epoch."""
    runs = []
    for path in sorted(folder.glob("runs/*/result.json")):
        first, second = map(json.loads, path.with_name("metrics.jsonl").read_text().splitlines())
        seconds = (second["seconds"] - first["seconds"]) / first["step"]
        runs.append(json.loads(path.read_text()) | {"step_ms": 1e3 * seconds})
    return runs


def against_1f1b(name: str, runs: Sequence[dict], target: float) -> None:
    backprop = {run["config"]["micro_batches"]: run for run in runs if run["mode"] == "BP"}
    best = min(backprop.values(), key=lambda run: run["step_ms"])
    each = ", ".join(f"{run['step_ms']:.0f} in {count}" for count, run in sorted(backprop.items()))
    for run in (run for run in runs if run["mode"] in RULES):
        detail = f"{run['step_ms']:.0f} ms against {each} micro-batches, at best with {_idle(best)}"
        ratio = best["step_ms"] / run["step_ms"]
        at_least(f"{run['mode']} on {name}, against BP on 1F1B", ratio, target, detail)


def _idle(run: dict) -> str:
    shares = " and ".join(f"{share:.0%}" for share in run["pipeline"]["idle_share"])
    return f"ranks idle for {shares}"


def _free_port() -> int:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]
