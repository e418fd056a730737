"""Our own trainer, on random data of the real sizes."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fa_runner.config.sources import start_hydra
from fa_runner.config.sweep import plan_sweep
from fa_runner.jobs import backend
from fa_runner.training.assembly import assemble
from fa_runner.training.datasets import load_data
from fa_runner.training.loop import Trainer
from fa_runner.training.step import Learner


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

    def config(self, *overrides: str) -> dict:
        return plan_sweep(start_hydra(None), [*self.common, *overrides], False, "unused").jobs[0]

    def learner(self, *overrides: str) -> Learner:
        config = self.config(*overrides)
        device = backend.choose_device(self.device)
        backend.configure(config, device)
        return Learner(config, assemble(config, load_data(config), device))

    def trainer(self, *overrides: str) -> Trainer:
        return Trainer(self.config(*overrides), self.learner(*overrides))


def run_epoch(trainer: Trainer) -> None:
    trainer.run_epoch(lambda record: None, lambda step: None)
