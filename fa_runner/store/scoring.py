"""How a task's runs are scored. A result stores it, so the report needs no model or data."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Metric:
    name: str  # as in "val/accuracy" of a log, and "val_accuracy" of a result
    higher_is_better: bool
    unit: str = ""
    digits: str = ".3g"  # a format specification

    @property
    def label(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name

    def merit(self, value: float) -> float:
        """Larger for the better of two values."""
        return value if self.higher_is_better else -value


LOSS = Metric("loss", higher_is_better=False)
ACCURACY = Metric("accuracy", higher_is_better=True, unit="%", digits=".2f")
F1 = Metric("f1", higher_is_better=True, unit="%", digits=".2f")
PERPLEXITY = Metric("perplexity", higher_is_better=False, digits=".4g")
R2 = Metric("r2", higher_is_better=True, digits=".3f")


def top_accuracy(k: int) -> Metric:
    return replace(ACCURACY, name=f"top{k}_accuracy")


@dataclass(frozen=True)
class Scoring:
    task: str
    metrics: tuple[Metric, ...]  # the first selects epochs and settings

    @property
    def score(self) -> Metric:
        return self.metrics[0]

    def stored(self) -> dict[str, Any]:
        return {"name": self.task, "metrics": [asdict(metric) for metric in self.metrics]}

    @classmethod
    def of_result(cls, result: Mapping[str, Any]) -> "Scoring":
        if task := result.get("task"):
            return cls(task["name"], tuple(Metric(**metric) for metric in task["metrics"]))
        return cls("classification", (ACCURACY, LOSS))  # it ended before it knew its task
