"""What is to be learned: the output's shape, the loss, the rows that count and the metrics."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fa_runner.config.settings import Settings
from fa_runner.data.splits import Data
from fa_runner.errors import SetupError
from fa_runner.scoring import ACCURACY, LOSS, Scoring
from fa_runner.training.losses import LOSSES


class Task:
    """`loss`, `rows` and `sums` run in every step, so they must not wait for the device."""

    scoring: Scoring

    def __init__(self, outputs: int, loss_name: str) -> None:
        self.outputs, self.loss_name = outputs, loss_name

    def require_output(self, shape: tuple[int, ...] | None) -> None:
        if shape is None or shape[1:] != (self.outputs,):
            given = "no single tensor" if shape is None else f"the shape {shape}"
            raise SetupError(
                f"The model gives {given}, but the data needs (batch, {self.outputs})."
            )

    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        """The mean over the rows that count."""
        return LOSSES[self.loss_name](output, targets)

    def rows(self, targets: Tensor) -> int | Tensor:
        return len(targets)

    def sums(self, output: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """What the metrics need, in a form that adds up over batches and ranks."""
        return {}

    def metrics(self, sums: Mapping[str, Any]) -> dict[str, float | None]:
        """From the totals of `sums`, with those of "rows" and "loss"."""
        # Every log and result has had an accuracy since the first release, if only null.
        return {"loss": sums["loss"] / sums["rows"], "accuracy": None}

    def merit(self, record: Mapping[str, Any]) -> tuple[float, float]:
        """Larger for the better of two epochs. The loss decides a tie."""
        score = self.scoring.score
        return score.merit(record[f"val/{score.name}"]), LOSS.merit(record["val/loss"])


class Regression(Task):
    scoring = Scoring("regression", (LOSS,))


class Classification(Task):
    scoring = Scoring("classification", (ACCURACY, LOSS))

    def sums(self, output: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"correct": (output.argmax(1) == targets).sum()}

    def metrics(self, sums: Mapping[str, Any]) -> dict[str, float | None]:
        return super().metrics(sums) | {"accuracy": 100 * sums["correct"] / sums["rows"]}


def choose_task(settings: Settings, data: Data) -> Task:
    loss = settings.loss
    if loss == "ce" and not data.classes:
        raise SetupError("loss=ce needs classes, and this data has real targets. Use loss=mse.")
    if loss == "bce" and not data.targets_are_probabilities:
        raise SetupError("loss=bce needs classes, or targets from 0 to 1. Use loss=mse.")
    if data.classes:
        return Classification(data.outputs, "ce" if loss == "auto" else loss)
    return Regression(data.outputs, "mse" if loss == "auto" else loss)
