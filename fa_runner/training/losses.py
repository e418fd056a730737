"""The built-in losses, and a user's own loss and metric."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fa_runner.config import instantiate
from fa_runner.errors import SetupError, require_choice
from fa_runner.store.format import Metric

Loss = Callable[[Tensor, Tensor], Tensor]


def full_precision(output: Tensor) -> Tensor:
    return output.float() if output.dtype == torch.bfloat16 else output


def _rows(targets: Tensor, output: Tensor, smoothing: float) -> Tensor:
    """Smoothing shares a part of each label out: among the classes, or between no and yes."""
    if targets.is_floating_point():
        rows = targets.view_as(output)
        choices = 2
    else:
        choices = output.shape[1]
        rows = (targets[:, None] == torch.arange(choices, device=output.device)).to(output.dtype)
    return rows * (1 - smoothing) + smoothing / choices if smoothing else rows


def cross_entropy(output: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(output, targets, label_smoothing=smoothing)


def binary_cross_entropy(output: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    return F.binary_cross_entropy_with_logits(output, _rows(targets, output, smoothing))


def squared_error(output: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    return F.mse_loss(output, _rows(targets, output, smoothing))


LOSSES: dict[str, Callable[..., Tensor]] = {
    "ce": cross_entropy,
    "bce": binary_cross_entropy,
    "mse": squared_error,
}


_INPUTS = ("predictions", "probabilities", "outputs")
_TRUTHS = {"y_true", "labels_true"}


@dataclass(frozen=True)
class OwnMetric:
    """A user's metric. It sees a whole split at once, since few metrics are a mean over batches."""

    function: Callable[..., Any]
    metric: Metric
    selects: bool
    input: str  # one of _INPUTS

    def __call__(self, output: Tensor, targets: Tensor, predictions: Tensor) -> float:
        names = _arguments(self.function)
        kind = self.input
        given = output
        if kind != "outputs":
            given = predictions if kind == "predictions" else _probabilities(output, targets)
        if _TRUTHS.isdisjoint(names):
            value = self.function(given, targets)
        else:  # scikit-learn's order is the reverse of PyTorch's, and two classes have one score
            if kind == "outputs" and not targets.is_floating_point() and output.shape[1] == 2:
                given = output[:, 1] - output[:, 0]
            pair = (targets.numpy(), given.numpy())
            value = self.function(*(pair if names[0] in _TRUTHS else pair[::-1]))
        if torch.as_tensor(value).numel() != 1:
            raise SetupError(f"The metric {self.metric.name} must give one number.")
        return float(value)


def own_loss(spec: Mapping[str, Any], device: torch.device) -> Loss:
    function = _callable("loss", spec)
    if isinstance(function, nn.Module):
        if list(function.parameters()):
            raise SetupError("The loss has parameters, which nothing would train. Use buffers.")
        function.to(device)

    def loss(output: Tensor, targets: Tensor) -> Tensor:
        value = function(output, targets)
        if not isinstance(value, Tensor) or value.ndim:
            raise SetupError(f"{spec['_target_']} must give the batch's mean loss, as one number.")
        return value

    return loss


def own_metric(spec: Mapping[str, Any], *, of_amounts: bool = False) -> OwnMetric:
    function = _callable("metric", {k: v for k, v in spec.items() if k not in ("select", "input")})
    kind = spec.get("input") or _input_for(function, of_amounts)
    require_choice("metric.input", kind, _INPUTS)
    if of_amounts and kind == "probabilities":
        raise SetupError("A regression has no probabilities. Use metric.input=predictions.")
    if select := spec.get("select"):
        require_choice("metric.select", select, ("max", "min"))
    name = re.sub(r"\W+", "_", str(spec.get("name") or spec["_target_"].rpartition(".")[2]))
    return OwnMetric(function, Metric(name, select != "min", digits=".4g"), bool(select), kind)


def _callable(key: str, spec: Mapping[str, Any]) -> Callable[..., Any]:
    """A class is built with the options; a function gets them at each call."""
    if "_target_" not in spec:
        raise SetupError(f"{key} needs {key}._target_, a class or a function.")
    target = instantiate.locate(key, spec)
    options = instantiate.options_of(spec)
    if isinstance(target, type):
        return instantiate.call(key, target, **options)
    instantiate.require_fit(key, target, None, None, **options)
    return functools.partial(target, **options)


def _arguments(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)[:2]


def _input_for(function: Callable[..., Any], of_amounts: bool) -> str:
    names = _arguments(function)
    if _TRUTHS.isdisjoint(names) or "pred_decision" in names:
        return "outputs"
    if of_amounts:
        return "predictions"
    # Some releases of scikit-learn call the probabilities of the log loss y_pred.
    is_log_loss = "log_loss" in getattr(getattr(function, "func", function), "__name__", "")
    predicts = "y_pred" in names or "labels_pred" in names
    return "predictions" if predicts and not is_log_loss else "probabilities"


def _probabilities(output: Tensor, targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return output.sigmoid()
    return output.softmax(1)[:, 1] if output.shape[1] == 2 else output.softmax(1)
