"""The loop over epochs: what is measured when, and which epoch counts."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from fa_runner.results import mean_angle
from fa_runner.training.step import Learner, Tally

Record = dict[str, Any]


@dataclass
class Progress:
    epoch: int = 0
    step: int = 0
    seconds: float = 0.0
    best: Record = field(default_factory=dict)  # the record of the best epoch
    angles: Record = field(default_factory=dict)
    initial_angles: Record = field(default_factory=dict)


class Trainer:
    def __init__(self, config: Mapping[str, Any], learner: Learner) -> None:
        self._config, self._learner = config, learner
        self.progress = Progress(seconds=learner.seconds_on_features)
        self.total_steps = config["epochs"] * len(learner.batch_sizes)
        self._best_weights: dict[str, Tensor] | None = None

    def run_epoch(self, log: Callable[[Record], None], on_step: Callable[[int], None]) -> Record:
        """Raises FloatingPointError if training has diverged."""
        config, learner, progress = self._config, self._learner, self.progress
        started, every = time.perf_counter(), config["alignment"]["every"]
        if progress.step == 0 and every:
            log(self._angle_record())
            progress.initial_angles = progress.angles
        tally = Tally(learner.parts.device)
        for batch in learner.batches(progress.epoch):
            lr = config["lr"] * learner.parts.schedule(progress.step / self.total_steps)
            learner.step(batch, lr, tally)
            progress.step += 1
            if every and (progress.step % every == 0 or progress.step == self.total_steps):
                log(self._angle_record())
            on_step(progress.step)
        learner.parts.rule.synchronize()

        record: Record = {"step": progress.step, "epoch": progress.epoch + 1, "lr": lr}
        record |= tally.read("train")
        if learner.splits.val:
            record |= learner.evaluate(learner.splits.val, "val")
        record |= learner.evaluate(learner.splits.test, "test")
        progress.epoch += 1
        record["seconds"] = progress.seconds = progress.seconds + time.perf_counter() - started
        log(record)
        if not all(math.isfinite(record[key]) for key in record if key.endswith("/loss")):
            raise FloatingPointError(f"The loss is not finite in epoch {progress.epoch}. Lower lr.")
        if not progress.best or not learner.splits.val or _score(record) > _score(progress.best):
            progress.best = record
            if learner.splits.val:
                weights = learner.parts.model.state_dict()
                self._best_weights = {name: tensor.clone() for name, tensor in weights.items()}
        return record

    def state_dict(self) -> dict[str, Any]:
        state = self._learner.state_dict() | {"progress": asdict(self.progress)}
        return state | {"best_model": self._best_weights or state["model"]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._learner.load_state_dict(state)
        self.progress = Progress(**state["progress"])
        self._best_weights = state["best_model"] if self._learner.splits.val else None

    def _angle_record(self) -> Record:
        step = self.progress.step
        angles = self.progress.angles = self._learner.angles()
        record: Record = {"step": step, "epoch": step / len(self._learner.batch_sizes)}
        for layer, found in angles.items():
            record |= {f"angle/{kind}/{layer}": value for kind, value in found.items()}
        output_layers = self._learner.parts.rule.plan.output_layers
        kinds = next(iter(angles.values()), {})
        return record | {f"mean_angle/{k}": mean_angle(angles, output_layers, k) for k in kinds}


def _score(record: Record) -> tuple[float, float]:
    return record["val/accuracy"] or 0.0, -record["val/loss"]
