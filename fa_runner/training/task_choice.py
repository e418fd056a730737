"""The task that the data and the settings ask for, unless they contradict each other."""

import torch

from fa_runner.config.settings import Settings
from fa_runner.data.splits import Data
from fa_runner.data.transforms import target_scaling
from fa_runner.errors import SetupError
from fa_runner.training.own_code import own_loss, own_metric
from fa_runner.training.tasks import TASKS, Classification, Positions, Regression, Task


def choose_task(settings: Settings, data: Data, device: torch.device) -> Task:
    kind, loss = TASKS[data.task], settings.loss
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
    )
    names = [metric.name for metric in task.scoring.metrics]
    if task.own_metric and names.count(taken := task.own_metric.metric.name) > 1:
        raise SetupError(f"There is a metric '{taken}' already. Give yours another metric.name.")
    return task
