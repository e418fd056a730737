"""A user's own loss and metric, each named by a `_target_`."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.config import instantiate
from fa_runner.errors import SetupError, require_choice
from fa_runner.scoring import Metric
from fa_runner.training.losses import Loss


@dataclass(frozen=True)
class OwnMetric:
    """It sees a whole split at once, since few metrics are a mean over batches."""

    function: Callable[..., Any]
    metric: Metric
    selects: bool

    def __call__(self, output: Tensor, targets: Tensor, predictions: Tensor) -> float:
        asked = inspect.signature(self.function).parameters
        if "y_true" in asked:  # scikit-learn's order is the reverse of PyTorch's
            given = predictions if "y_pred" in asked else _probabilities(output, targets)
            value = self.function(targets.numpy(), given.numpy())
        else:
            value = self.function(output, targets)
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


def own_metric(spec: Mapping[str, Any]) -> OwnMetric:
    function = _callable("metric", {k: v for k, v in spec.items() if k != "select"})
    if select := spec.get("select"):
        require_choice("metric.select", select, ("max", "min"))
    name = re.sub(r"\W+", "_", str(spec.get("name") or spec["_target_"].rpartition(".")[2]))
    return OwnMetric(function, Metric(name, select != "min", digits=".4g"), bool(select))


def _callable(key: str, spec: Mapping[str, Any]) -> Callable[..., Any]:
    """A class is built with the options; a function gets them at each call."""
    if "_target_" not in spec:
        raise SetupError(f"{key} needs {key}._target_, a class or a function.")
    target, options = instantiate.locate(key, spec), instantiate.options_of(spec)
    if isinstance(target, type):
        return instantiate.call(key, target, **options)
    instantiate.require_fit(key, target, None, None, **options)
    return functools.partial(target, **options)


def _probabilities(output: Tensor, targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return output.sigmoid()
    return output.softmax(1)[:, 1] if output.shape[1] == 2 else output.softmax(1)
