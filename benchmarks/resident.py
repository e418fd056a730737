"""The memory that a whole process takes, beside what the table counts. It needs Linux."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.timing import at_most, report
from benchmarks.workloads import ENCODER, Bench, results_in, table_of_sentences


class Use(NamedTuple):
    """In MB."""

    resident: float
    counted: float


def resident_resnet(bench: Bench) -> None:
    """resnet56 at batch 256, above a tiny model on the same images."""
    generator = np.random.default_rng(0)
    images = generator.integers(256, size=(720, 3, 32, 32), dtype=np.uint8)
    path = bench.folder / "resident.npz"
    np.savez(path, x=images, y=np.arange(len(images)) % 10)
    data = ("dataset=npz", f"dataset.path={path}", "subset=512", "batch_size=256")
    tiny = _fa_run(bench, *data, "mode=BP", "model.hidden=[8]").resident
    above = {}
    for rule in ("BP", "BP mode.checkpoint=true", "DFA", "DRTP", "local", "MeZO"):
        use = _fa_run(bench, *data, "model=resnet56", "lr=1e-5", *f"mode={rule}".split())
        above[rule] = use.resident - tiny
        detail = f"{use.resident:.0f} MB, {above[rule]:.0f} above the tiny run"
        detail += f"; step_bytes {use.counted:.0f}"
        what = f"resnet56: {rule}'s resident excess over BP's"
        share = above[rule] / above["BP"]
        if rule == "BP":
            what = "resnet56: BP's resident excess over its step_bytes"
            at_most(what, above[rule] / use.counted, 1.4, detail)
        elif rule in ("DRTP", "local"):
            at_most(what, share, 0.35, detail)
        else:
            report(what, f"{share:.2f}", "", None, detail)


def resident_fine_tuning(bench: Bench) -> None:
    """DistilBERT on sentences of up to 55 words, beside plain transformers. It downloads."""
    path = bench.folder / "sentences.csv"
    data = table_of_sentences(path, 64, lambda generator: generator.randint(5, 55))
    plain = (sys.executable, "-m", "benchmarks.plain_transformers", ENCODER, str(path))
    floors = {"BP": _peak(*plain, "train"), "MeZO": _peak(*plain, "infer")}
    for rule, rival, limit in (("BP", "a plain loop", 1.15), ("MeZO", "plain inference", 1.3)):
        use = _fa_run(bench, *data, f"mode={rule}")
        detail = f"{use.resident:.0f} MB against {floors[rule]:.0f}; step_bytes {use.counted:.0f}"
        at_most(f"DistilBERT: {rule} over {rival}", use.resident / floors[rule], limit, detail)


def _fa_run(bench: Bench, *words: str) -> Use:
    folder = Path(tempfile.mkdtemp(dir=bench.folder))
    shared = ("epochs=2", "device=cpu", "wandb.mode=disabled", f"output_dir={folder}")
    resident = _peak(sys.executable, "-m", "fa_runner", *words, *shared)
    (result,) = results_in(folder)
    return Use(resident, result["cost"]["step_bytes"] / 1e6)


def _peak(*command: str) -> float:
    """Read again and again, because fa-run resets the kernel's mark at the start of each job."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    status = Path(f"/proc/{process.pid}/status")
    most = 0
    while process.poll() is None:
        with contextlib.suppress(OSError):
            marks = (line for line in status.read_text().splitlines() if line.startswith("VmHWM"))
            most = max([most, *(int(line.split()[1]) for line in marks)])
        time.sleep(0.005)
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} ended with the status {process.returncode}.")
    return most * 1024 / 1e6
