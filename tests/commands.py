"""Running fa-run from a test."""

import csv
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from fa_runner.cli.run import main
from fa_runner.report import publish
from fa_runner.store import checkpoints

FA_RUN = str(Path(sys.executable).with_name("fa-run"))
USER_CONF = str(Path(__file__).with_name("user_conf"))
QUICK = ("epochs=1", "wandb.mode=disabled", "device=cpu")
ONE_THREAD = {**os.environ, "OMP_NUM_THREADS": "1"}
# A forked child cannot use the threads that OpenMP, or autograd for a GPU, has started.
CAN_FORK = (
    sys.platform == "linux"
    and os.environ.get("OMP_NUM_THREADS") == "1"
    and not torch.cuda.is_available()
)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class Process:
    """fa-run in a process of its own. Where that can be forked, it has nothing to import."""

    def __init__(self, *arguments, figures=False, **environment):
        self._logs = Path(tempfile.mkdtemp(dir="."))
        context = multiprocessing.get_context("fork" if CAN_FORK else "spawn")
        self._process = context.Process(
            target=_main, args=(arguments, figures, environment, self._logs)
        )
        self._process.start()

    def kill(self, number):
        os.kill(self._process.pid, number)

    def wait(self):
        self._process.join(200)
        self._process.kill()
        printed = ((self._logs / name).read_text("utf-8") for name in ("stdout", "stderr"))
        return Outcome(self._process.exitcode, *printed, None)


def _main(arguments, figures, environment, logs):
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in ("stdout", "stderr"):
        setattr(sys, name, (logs / name).open("w", encoding="utf-8"))
    if not figures:
        publish.charts = lambda comparison: []
    sys.exit(main(arguments))


def interrupt_write(monkeypatch, number):
    """Stops a run as it begins this write of weights. The list gets the name of each file."""
    replacing = checkpoints.replacing
    written = []

    def noted(path):
        written.append(path.name)
        if len(written) == number:
            raise KeyboardInterrupt
        return replacing(path)

    monkeypatch.setattr(checkpoints, "replacing", noted)
    return written


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


# `python -m fa_runner`, and then a look for threads that could abort the process at its end.
RANK = """
import pathlib, runpy
try:
    runpy.run_module("fa_runner", run_name="__main__")
finally:
    threads = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    assert not any("gloo" in name for name in threads), threads
"""


def on_two_ranks(*arguments):
    """What fa-run prints under torchrun, whose ranks meet on the loopback address."""
    port = free_port()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    torchrun += ["--no-python", sys.executable, "-c", RANK]
    environment = {**ONE_THREAD, **LOOPBACK}
    done = subprocess.run(
        [*torchrun, *arguments], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def on_ranks(count, *arguments, **environment):
    """A `Process` for each rank. Forked, they start far sooner than under torchrun."""
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= LOOPBACK | environment
    return [Process(*arguments, RANK=str(it), LOCAL_RANK=str(it), **shared) for it in range(count)]


def read_results(folder):
    """Each run's result.json, with its folder added."""
    paths = sorted(Path(folder).glob("runs/*/result.json"))
    return [json.loads(path.read_text()) | {"folder": path.parent} for path in paths]


def read_metrics(result):
    lines = (result["folder"] / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def read_checkpoint(result):
    return torch.load(result["folder"] / "checkpoint.pt", weights_only=True)


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    folder: Path

    @property
    def results(self):
        return read_results(self.folder)

    @property
    def result(self):
        assert self.status == 0, self.err
        (only,) = self.results
        return only

    @property
    def table(self):
        with (self.folder / "comparison.csv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file))

    @property
    def weights(self):
        return read_checkpoint(self.result)["model"]


class Runner:
    def __init__(self, folder, capsys, monkeypatch):
        self._folder, self._capsys, self._monkeypatch = folder, capsys, monkeypatch
        self._calls = 0

    def __call__(self, *arguments, into=None, figures=False):
        self._calls += 1
        folder = into or self._folder / f"out{self._calls}"
        given = {argument.partition("=")[0] for argument in arguments}
        defaults = [default for default in QUICK if default.partition("=")[0] not in given]
        with self._monkeypatch.context() as patch:
            if not figures:  # they take longer than the training does
                patch.setattr("fa_runner.report.publish.charts", lambda comparison: [])
            status = main([*defaults, *arguments, f"output_dir={folder}"])
        return Outcome(status, *self._capsys.readouterr(), folder)

    def error(self, *arguments, **options):
        """The message of a command that must be refused before it trains."""
        outcome = self(*arguments, **options)
        assert outcome.status == 2, outcome.out + outcome.err
        assert 1 <= len(outcome.err.strip().splitlines()) <= 2, outcome.err
        assert "epoch 1" not in outcome.out
        return outcome.err
