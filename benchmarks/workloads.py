"""Our own trainer, on random data of the real sizes."""

import csv
import json
import random
import struct
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fa_runner.config.settings import checked
from fa_runner.config.sources import start_hydra
from fa_runner.config.sweep import plan_sweep
from fa_runner.jobs.machine import choose_device, configure, threads_for
from fa_runner.schema import Settings
from fa_runner.training.loop import Loop
from fa_runner.training.recorded.step import RecordedStep
from fa_runner.training.setup.assembly import assemble
from fa_runner.training.setup.data import load_data
from fa_runner.training.step import StepInput

ENCODER = "distilbert/distilbert-base-uncased"
_WORDS = ("the", "film", "was", "good", "but", "long", "and", "dull", "with", "great", "music")


@dataclass
class Bench:
    folder: Path
    device: str

    def __post_init__(self) -> None:
        random = np.random.default_rng(0)
        raw = self.folder / "MNIST" / "raw"
        raw.mkdir(parents=True)
        for split, count in (("train", 60000), ("t10k", 10000)):
            images = random.integers(0, 256, (count, 28, 28), dtype=np.uint8)
            labels = random.integers(0, 10, count, dtype=np.uint8)
            for name, array in (("images-idx3", images), ("labels-idx1", labels)):
                header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
                (raw / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())
        images = random.integers(0, 256, (500, 32, 32, 3), dtype=np.uint8)
        np.savez(self.folder / "colour.npz", x=images, y=np.arange(500) % 10)

    @property
    def common(self) -> list[str]:
        return [f"data_dir={self.folder}", f"device={self.device}"]

    def settings(self, *overrides: str) -> Settings:
        (job,) = plan_sweep(start_hydra(None), [*self.common, *overrides], False, "unused").jobs
        return checked(job.config)

    def loop(self, *overrides: str) -> Loop:
        settings, device = self.settings(*overrides), choose_device(self.device)
        configure(settings, device)
        return Loop(settings, assemble(settings, load_data(settings), device), lambda record: None)


def first_batch(loop: Loop) -> StepInput:
    return next(loop.batches.of_epoch(0))._replace(lr=1e-4)


def one_step(loop: Loop) -> Callable[[], None]:
    batch = first_batch(loop)
    return lambda: loop.tally.add(loop.step(batch))


def recorded_step(loop: Loop) -> Callable[[], object]:
    """As a long run takes it: replayed, or compiled."""
    batch, step = first_batch(loop), RecordedStep([loop.step], loop.examples(), loop.settings)
    return lambda: step([batch])


def run_epoch(loop: Loop) -> None:
    with threads_for(loop.parts):
        while not loop.advance():
            pass


def command(name: str, *arguments: str, status: int = 0) -> Callable[[], object]:
    path = str(Path(sys.executable).with_name(name))

    def run() -> None:
        done = subprocess.run([path, *arguments], capture_output=True, text=True)
        if done.returncode != status:
            raise RuntimeError(done.stderr)

    return run


def results_in(folder: Path) -> list[dict]:
    found = (json.loads(path.read_text()) for path in folder.glob("runs/*/result.json"))
    return sorted(found, key=lambda result: result["seed"])


def table_of_sentences(
    path: Path, rows: int, length: Callable[[random.Random], int]
) -> tuple[str, ...]:
    """Writes random sentences, and gives the settings that train DistilBERT on them."""
    generator = random.Random(0)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for row in range(rows):
            writer.writerow([" ".join(generator.choices(_WORDS, k=length(generator))), row % 2])
    data = ("dataset=csv", f"dataset.path={path}", "dataset.text_column=text")
    return (*data, "dataset.target=label", "model=hf", f"model.arch={ENCODER}")
