"""python -m benchmarks.gpu_check [--device cuda] [--epochs 10] [--minutes 7.5]

Runs the `cuda` tests, compares the device's results with the CPU's, runs a part of the benchmark,
and times a whole table. Each part has a share of the time, and one that fails costs no other.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.workloads import Bench, results_in
from fa_runner import SetupError, __version__
from fa_runner.jobs.machine import choose_device, describe_device

Section = tuple[bool, str]
FA_RUN = (sys.executable, "-m", "fa_runner", "-m", "wandb.mode=disabled")


def run(seconds: float, *words: str) -> Section:
    try:
        done = subprocess.run(
            words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=max(1, seconds)
        )
    except subprocess.TimeoutExpired as late:
        printed = (late.output or b"").decode(errors="replace")
        return False, f"{printed[-6000:]}\nStopped after {seconds:.0f} s."
    return done.returncode == 0, done.stdout.decode(errors="replace")[-12000:]


def tests(bench: Bench, seconds: float, epochs: int) -> Section:
    options = ("-q", "--tb=short", "--disable-warnings", "--numprocesses=4", "-m", "cuda")
    return run(seconds, sys.executable, "-m", "pytest", *options)


def comparison(bench: Bench, seconds: float, epochs: int) -> Section:
    """Rules that draw on the device have other noise there, so they are left out."""
    modes = "mode=BP,FA,DFA,sDFA,DRTP,shallow,uSF,KP,DKP,F3,local,predsim,NDFA,PEPITA"
    sweep = (*FA_RUN, modes, "model=mlp,cnn", "model.hidden=[64]", "model.activation=tanh")
    losses, deadline = [], time.monotonic() + seconds
    for side, device in enumerate(("cpu", bench.device)):
        folder = bench.folder / f"compared{side}"
        own = ("optimizer=sgd", "epochs=1", f"device={device}", f"output_dir={folder}")
        if not (done := run(deadline - time.monotonic(), *sweep, *own))[0]:
            return done
        losses.append({f"{r['mode']} {r['model']}": r["test_loss"] for r in results_in(folder)})
    gaps = {name: abs(losses[1][name] / loss - 1) for name, loss in sorted(losses[0].items())}
    lines = [f"{name:14} test loss differs by {gap:.1e}" for name, gap in gaps.items()]
    return max(gaps.values()) < 1e-2, "\n".join(lines)


def benchmark(bench: Bench, seconds: float, epochs: int) -> Section:
    parts = ("rules", "heads", "stacked_steps", "kfac", f"device={bench.device}")
    return run(seconds, sys.executable, "-u", "-m", "benchmarks", *parts)


def table(bench: Bench, seconds: float, epochs: int) -> Section:
    """On random data of MNIST's size."""
    folder, started = bench.folder / "table", time.monotonic()
    sweep = ("experiment=drtp_mnist", "seed=range(10)", "stack=10", f"epochs={epochs}")
    fast = ("compile=true", f"cuda_graphs={bench.device != 'cpu'}")
    if not (done := run(seconds, *FA_RUN, *sweep, *fast, *bench.common, f"output_dir={folder}"))[0]:
        return done
    whole = time.monotonic() - started
    epoch = sum(result["seconds_per_epoch"] for result in results_in(folder))
    return True, (
        f"Six modes, ten seeds and {epochs} epochs of drtp_mnist took {whole:.0f} s, {epoch:.2f} s "
        f"for each epoch.\nAt that rate 100 would take {whole + (100 - epochs) * epoch:.0f} s."
    )


PARTS: dict[str, tuple[Callable[[Bench, float, int], Section], float]] = {
    "Tests": (tests, 0.3),
    "Against the CPU": (comparison, 0.15),
    "Benchmark": (benchmark, 0.15),
    "A whole table": (table, 0.4),
}


def main() -> int:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--epochs", type=int, default=10, help="of the table")
    parser.add_argument("--minutes", type=float, default=7.5)
    flags, report = parser.parse_args(), Path("gpu-report.md")
    try:
        hardware = describe_device(choose_device(flags.device))
    except SetupError:
        sys.exit(f"There is nothing to check: PyTorch {torch.__version__} finds no {flags.device}.")
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    text = (
        f"# fa-runner {__version__} on {hardware}\n\n{platform.platform()}, Python "
        f"{platform.python_version()}, torch {torch.__version__}, CUDA {torch.version.cuda}\n"
    )
    deadline, verdicts = time.monotonic(), []
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), flags.device)
        for title, (part, share) in PARTS.items():
            deadline += 60 * flags.minutes * share  # what one part leaves goes to the next
            passed, printed = part(bench, deadline - time.monotonic(), flags.epochs)
            verdicts.append(passed)
            print(heading := f"{title}: {'passed' if passed else 'FAILED'}", flush=True)
            text += f"\n## {heading}\n\n```\n{printed.strip()}\n```\n"
            report.write_text(text, encoding="utf-8")
    print(f"The report is {report}.")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
