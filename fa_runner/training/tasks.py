"""What is to be learned: the output's shape, the loss, and the metrics with their sums."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from fa_runner.data.source import IGNORED
from fa_runner.data.splits import Data
from fa_runner.data.transforms import Scaling, target_scaling
from fa_runner.errors import SetupError
from fa_runner.ranks import from_every_rank
from fa_runner.schema import Settings
from fa_runner.store.format import (
    ACCURACY,
    F1,
    LOSS,
    PER_TOKEN,
    PERPLEXITY,
    R2,
    Metric,
    Scoring,
    top_accuracy,
)
from fa_runner.training.losses import LOSSES, Loss, OwnMetric, full_precision, own_loss, own_metric

Scores = dict[str, float | None]
LARGE_VOCABULARY = 1000


@dataclass
class Task:
    """One kind of target. `loss`, `rows` and `sums` run in each step, so they never wait."""

    name: ClassVar[str]
    losses: ClassVar[tuple[str, ...]]  # the first is the default
    scores: ClassVar[tuple[Metric, ...]]

    shapes: tuple[tuple[int, ...], ...]  # that a model may give for one sample
    loss_name: str  # with a loss of the user's own, the task's default
    smoothing: float = 0.0
    top_k: int | None = None
    own_loss: Loss | None = None
    own_metric: OwnMetric | None = None
    target_scaling: Scaling | None = None  # from the file's units to a target as it is learned
    padded: bool = False  # the inputs are tokens, and some are IGNORED
    per_token: bool = False  # of a tokenizer
    doubts: list[str] = field(default_factory=list)  # about the held-out scores, whatever they are

    @property
    def scoring(self) -> Scoring:
        metrics = self.scores + ((top_accuracy(self.top_k),) if self.top_k else ())
        if self.per_token:
            metrics = tuple(replace(m, unit=PER_TOKEN) if m == PERPLEXITY else m for m in metrics)
        if own := self.own_metric:
            metrics = (own.metric, *metrics) if own.selects else (*metrics, own.metric)
        return Scoring(self.name, metrics)

    def require_output(self, shape: tuple[int, ...] | None) -> None:
        if shape is None or shape[1:] not in self.shapes:
            given = "no single tensor" if shape is None else f"the shape {shape}"
            needed = (f"(batch, {', '.join(map(str, one))})" for one in dict.fromkeys(self.shapes))
            raise SetupError(
                f"The model gives {given}, but the data needs {' or '.join(needed)}. "
                "Let it return logits of that shape."
            )

    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        """What is trained on: the mean over the rows that count."""
        return self._mean_loss(output, targets, self.smoothing)

    def held_out_loss(self, output: Tensor, targets: Tensor) -> Tensor:
        """Without smoothing, so that runs with and without it compare."""
        return self._mean_loss(output, targets, 0.0)

    def rows(self, targets: Tensor) -> int | Tensor:
        return len(targets)

    def mask(self, inputs: Tensor, targets: Tensor) -> Tensor | None:
        """False at padding."""
        return inputs != IGNORED if self.padded else None

    def sums(self, output: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """What the metrics need, in a form that adds up over batches and ranks."""
        return {}

    def metrics(self, sums: Mapping[str, Any]) -> Scores:
        """From the totals of `sums`, with those of "rows" and "loss"."""
        return {"loss": sums["loss"] / sums["rows"], "accuracy": None}

    def for_own_metric(self, output: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the targets of the rows that count."""
        return output, targets

    def predictions(self, output: Tensor) -> Tensor:
        """In the targets' form."""
        return output.argmax(-1)

    def in_given_units(self, amounts: Tensor) -> Tensor:
        amounts = self.target_scaling.undone(amounts.flatten(1)) if self.target_scaling else amounts
        return amounts.reshape(-1, *self.shapes[0])

    def merit(self, record: Mapping[str, Any]) -> tuple[float, float]:
        """Larger for the better of two epochs. The loss decides a tie."""
        score = self.scoring.score
        value = record[f"val/{score.name}"]
        return -math.inf if math.isnan(value) else score.merit(value), -record["val/loss"]

    def warnings(self, record: Mapping[str, Any]) -> list[str]:
        if (record.get("test/r2") or 0) >= 0:
            return self.doubts
        return [
            *self.doubts,
            f"The test R² is {record['test/r2']:.3g}, so the model does worse than predicting the "
            "mean. Try more epochs, or another lr.",
        ]

    def _mean_loss(self, output: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        output = full_precision(output)
        if self.own_loss:
            shaped = targets.view_as(output) if targets.is_floating_point() else targets
            return self.own_loss(output, shaped)
        return LOSSES[self.loss_name](output, targets, smoothing)


class Classification(Task):
    name = "classification"
    losses = ("ce", "bce", "mse")
    scores = (ACCURACY, LOSS)

    def sums(self, output: Tensor, targets: Tensor) -> dict[str, Tensor]:
        sums = {"correct": (output.argmax(-1) == targets).sum()}
        if self.top_k:
            sums["among_top"] = (output.topk(self.top_k).indices == targets[..., None]).sum()
        return sums

    def metrics(self, sums: Mapping[str, Any]) -> Scores:
        found = super().metrics(sums) | {"accuracy": 100 * sums["correct"] / sums["rows"]}
        if self.top_k:
            found[top_accuracy(self.top_k).name] = 100 * sums["among_top"] / sums["rows"]
        return found


class Positions(Classification):
    """A class at each position. A row is a position whose target is not ignored."""

    name = "positions"
    losses = ("ce",)  # type: ignore[assignment]
    scores = (PERPLEXITY, ACCURACY, LOSS)  # type: ignore[assignment]

    def rows(self, targets: Tensor) -> Tensor:
        return (targets != IGNORED).sum()

    def mask(self, inputs: Tensor, targets: Tensor) -> Tensor | None:
        """An ignored position before the last target is its context, and no padding."""
        if self.padded:
            return super().mask(inputs, targets)
        return (targets != IGNORED).flip(1).cumsum(1).flip(1) > 0

    def sums(self, output: Tensor, targets: Tensor) -> dict[str, Tensor]:
        sums = super().sums(output, targets)
        if self.smoothing or self.own_loss:  # or else it is the loss
            logits = full_precision(output).flatten(0, 1)
            sums["surprise"] = F.cross_entropy(logits, targets.flatten(), reduction="sum")
        return sums

    def metrics(self, sums: Mapping[str, Any]) -> Scores:
        surprise = sums.get("surprise", sums["loss"]) / sums["rows"]
        return super().metrics(sums) | {"perplexity": math.exp(min(surprise, 700))}

    def for_own_metric(self, output: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return output[targets != IGNORED], targets[targets != IGNORED]

    def _mean_loss(self, output: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        if output.shape[-1] >= LARGE_VOCABULARY and not (torch.is_grad_enabled() or self.own_loss):
            # In parts, since the log-probabilities of all rows would be as large as the logits.
            parts = zip(output.flatten(0, 1).chunk(16), targets.flatten().chunk(16), strict=True)
            options: Any = {"reduction": "sum", "label_smoothing": smoothing}
            sums = [F.cross_entropy(full_precision(z), y, **options) for z, y in parts]
            return torch.stack(sums).sum() / self.rows(targets).clamp(min=1)
        # The mean of no rows is NaN, so a batch with none gets labels, and a weight of 0.
        counts = (targets != IGNORED).any()
        labels = torch.where(counts, targets, 0).flatten()
        return super()._mean_loss(output.flatten(0, 1), labels, smoothing) * counts


class Multilabel(Task):
    name = "multilabel"
    losses = ("bce", "mse")
    scores = (F1, ACCURACY, LOSS)

    def predictions(self, output: Tensor) -> Tensor:
        return output > (0.5 if self.loss_name == "mse" else 0.0)

    def sums(self, output: Tensor, targets: Tensor) -> dict[str, Tensor]:
        predicted = self.predictions(output)
        present = targets > 0
        wrong = predicted != present
        hits = (predicted & present).sum()
        correct = (~wrong.any(1)).sum()
        return {"hits": hits, "wrong": wrong.sum(), "correct": correct}

    def metrics(self, sums: Mapping[str, Any]) -> Scores:
        f1 = 200 * sums["hits"] / max(1, 2 * sums["hits"] + sums["wrong"])
        return super().metrics(sums) | {"accuracy": 100 * sums["correct"] / sums["rows"], "f1": f1}


class Regression(Task):
    name = "regression"
    losses = ("mse", "bce")
    scores = (LOSS, R2)

    def predictions(self, output: Tensor) -> Tensor:
        return output.sigmoid() if self.loss_name == "bce" else output

    def sums(self, output: Tensor, targets: Tensor) -> dict[str, Tensor]:
        # In single precision, a large mean would swallow the variance.
        actual = targets.flatten(1).double()
        errors = self.predictions(output).reshape(actual.shape) - actual
        return {"moments": torch.stack([actual, actual.square(), errors.square()]).sum(1)}

    def metrics(self, sums: Mapping[str, Any]) -> Scores:
        total, squares, errors = sums["moments"]
        spread = squares - total.square() / sums["rows"]
        varies = spread > 1e-13 * squares
        r2 = float((1 - errors / spread)[varies].mean()) if varies.any() else None
        return super().metrics(sums) | {"r2": r2}

    def for_own_metric(self, output: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self.in_given_units(output), self.in_given_units(targets)


TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Positions, Multilabel, Regression)
}


def choose_task(settings: Settings, data: Data, device: torch.device) -> Task:
    kind = TASKS[data.task]
    loss = settings.loss
    name = loss if isinstance(loss, str) and loss != "auto" else kind.losses[0]
    if name == "ce" and kind is Regression:
        raise SetupError("loss=ce needs classes, and this data has real targets. Use loss=mse.")
    if name == "bce" and not data.targets_are_probabilities:
        raise SetupError("loss=bce needs classes, or targets from 0 to 1. Use loss=mse.")
    if name not in kind.losses:
        raise SetupError(f"loss={name} does not suit the task '{kind.name}'. Use {kind.losses[0]}.")
    if settings.label_smoothing and (kind is Regression or not isinstance(loss, str)):
        raise SetupError("label_smoothing needs labels, and one of the losses ce, bce and mse.")
    if settings.top_k and not (issubclass(kind, Classification) and settings.top_k < data.outputs):
        raise SetupError(f"top_k={settings.top_k} needs one class a row, out of more than that.")
    shapes: tuple[tuple[int, ...], ...] = ((data.outputs,),)
    if kind is Positions:
        shapes = ((*data.target_shape, data.outputs),)
    elif kind is Regression:
        shapes = (data.target_shape,) if data.per_position else (data.target_shape, *shapes)
    metric = settings.metric
    task = kind(
        shapes,
        name,
        settings.label_smoothing,
        settings.top_k,
        None if isinstance(loss, str) else own_loss(loss, device),
        None if metric is None else own_metric(metric, of_amounts=kind is Regression),
        target_scaling(data.encoding),
        data.padded,
        per_token="tokenizer" in data.encoding,
    )
    names = [metric.name for metric in task.scoring.metrics]
    if task.own_metric and names.count(taken := task.own_metric.metric.name) > 1:
        raise SetupError(f"There is a metric '{taken}' already. Give yours another metric.name.")
    return task


Sums = dict[str, Tensor | int]


def batch_sums(task: Task, output: Tensor, loss: Tensor, targets: Tensor) -> Sums:
    """What one batch adds to a `Tally`. Its "loss" is the batch's mean."""
    return {"loss": loss, "rows": task.rows(targets), **task.sums(output.detach(), targets)}


class Tally:
    def __init__(self, task: Task) -> None:
        self._task = task
        self.totals: Sums = {}

    def add(self, sums: Sums) -> None:
        if not sums:
            return
        totals = self.totals
        rows = sums["rows"]
        loss = torch.as_tensor(sums["loss"])
        before = totals["loss"] if totals else torch.zeros_like(loss)
        for name, value in sums.items():
            if name != "loss":
                totals[name] = totals[name] + value if name in totals else value
        if isinstance(rows, Tensor):
            totals["loss"] = before + loss * rows
        else:
            totals["loss"] = torch.add(before, loss, alpha=rows)

    def of_each_run(self, runs: int) -> list["Tally"]:
        """From a stack's, whose tensors have a first axis for the runs."""
        each = [Tally(self._task) for _ in range(runs)]
        for name, value in self.totals.items():
            parts: Any = value.unbind() if isinstance(value, Tensor) else [value] * runs
            for tally, part in zip(each, parts, strict=True):
                tally.totals[name] = part
        return each

    def on_host(self) -> Sums:
        return {k: v.cpu() if isinstance(v, Tensor) else v for k, v in self.totals.items()}

    def read(self, prefix: str) -> dict[str, float | None]:
        """The metrics over all ranks."""
        parts = [part for part in from_every_rank(self.on_host()) if part]
        numbers: Any = {name: sum(_exact(part.get(name, 0)) for part in parts) for name in parts[0]}
        logged = {k: v / numbers[f"steps/{k}"] for k, v in numbers.items() if k.startswith("rule/")}
        return {f"{prefix}/{k}": v for k, v in self._task.metrics(numbers).items()} | logged


def _exact(total: Tensor | int) -> Tensor | float:
    return total.double() if isinstance(total, Tensor) and total.ndim else float(total)
