"""Getting the trained model back from a run's folder."""

from collections.abc import Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor, nn

from fa_runner.config import instantiate
from fa_runner.config.resolve import run_folder_in
from fa_runner.config.settings import checked
from fa_runner.data.encoder import Encoder
from fa_runner.data.source import IGNORED
from fa_runner.data.transforms import Scaling, target_scaling
from fa_runner.errors import SetupError
from fa_runner.hooks.own_prediction import OwnPrediction
from fa_runner.jobs.given_again import Code, given_again
from fa_runner.models.calling import logits_in
from fa_runner.models.published.prompted import require_masks
from fa_runner.store.checkpoints import read_checkpoint
from fa_runner.store.migrations.deferred import has_own_prediction
from fa_runner.streams import global_streams_restored
from fa_runner.training.setup.init_from import load_scored_state
from fa_runner.training.setup.model import build_model, give_logits
from fa_runner.training.setup.rule import attach_rule
from fa_runner.training.tasks import TASKS, Task

_NUMBERS_AT_ONCE = 2**20


class Predictor(nn.Module):
    """A trained model behind its run's own scaling or encoding."""

    def __init__(self, model: nn.Module, checkpoint: Mapping[str, Any]) -> None:
        super().__init__()
        encoding = checkpoint["encoding"]
        self.model = model
        self.classes = checkpoint["classes"]
        self.encode = Encoder(
            checkpoint["config"]["dataset"],
            tuple(encoding.get("stored_shape") or checkpoint["input_shape"]),
            Scaling.from_checkpoint(checkpoint),
            encoding,
            checkpoint["vocabulary"],
        )
        self._outputs = checkpoint["outputs"]
        self._task = _task_of(checkpoint)

    def forward(self, raw: Any) -> Tensor:
        """The model's logits."""
        return self._logits(self.encode(raw))

    @torch.no_grad()
    def predict(self, raw: Any) -> np.ndarray:
        """Names of classes, a flag for each label, or amounts in the targets' units and shape."""
        inputs = self.encode(raw)
        task = self._task
        size = max(1, min(256, _NUMBERS_AT_ONCE // max(inputs[0].numel(), self._outputs)))
        found = torch.cat([task.predictions(self._logits(b)).cpu() for b in inputs.split(size)])
        if found.is_floating_point():
            return task.in_given_units(found).numpy()
        if found.dtype == torch.bool:
            return found.numpy()
        names = np.array(self.classes)[found.numpy()]
        return np.where(inputs == IGNORED, "", names) if found.shape == inputs.shape else names

    def _logits(self, inputs: Tensor) -> Tensor:
        output = self.model(inputs.to(next(self.model.parameters()).device))
        return logits_in(output, self._outputs)


@overload
def load_model(
    run_folder: str | PathLike[str],
    *,
    raw: Literal[False] = False,
    model: Code | None = None,
    mode: Code | None = None,
) -> nn.Module: ...
@overload
def load_model(
    run_folder: str | PathLike[str],
    *,
    raw: Literal[True],
    model: Code | None = None,
    mode: Code | None = None,
) -> Predictor: ...
def load_model(
    run_folder: str | PathLike[str],
    *,
    raw: bool = False,
    model: Code | None = None,
    mode: Code | None = None,
) -> nn.Module:
    """The model of the epoch that the result reports: on the CPU, in eval mode, with no hooks.

    An `output_dir` with one run can stand for that run's folder.
    Under a rule with a prediction of its own, calling the model gives that prediction.

    With `raw`, it takes data as the files had it, and has `predict`, `encode` and `classes`.
    `model` and `mode` are those that `compare` was given, if they cannot be found by name.
    This imports and calls the run's `_target_`s, so load only folders that you trust.
    """
    folder = run_folder_in(Path(run_folder))
    checkpoint = read_checkpoint(folder)
    with given_again(folder, checkpoint, model, mode):
        trained = trained_model(checkpoint)
        if has_own_prediction(checkpoint, partial(instantiate.locate, "mode")):
            give_own_prediction(trained, checkpoint)
    if prompt := checkpoint["encoding"].get("prompt"):
        require_masks(trained, prompt)
    return (Predictor(trained, checkpoint) if raw else trained).eval()


def trained_model(checkpoint: Mapping[str, Any]) -> nn.Module:
    with global_streams_restored(torch.device("cpu")):
        model = build_model(checked(checkpoint["config"]), checkpoint)
    model.load_state_dict(checkpoint["best_model"])
    return model


def give_own_prediction(model: nn.Module, checkpoint: Mapping[str, Any]) -> None:
    kind = torch.long if checkpoint["vocabulary"] else None
    example = torch.zeros(3, *checkpoint["input_shape"], dtype=kind)
    settings = checked(checkpoint["config"])
    give_logits(model, settings, checkpoint["outputs"])
    with global_streams_restored(example.device):
        rule = attach_rule(settings, model, example, _task_of(checkpoint))
    prediction = OwnPrediction(rule)
    try:
        load_scored_state(rule, checkpoint)
    except SetupError as error:  # the weights are still of use
        prediction.obstacle = str(error)


def _task_of(checkpoint: Mapping[str, Any]) -> Task:
    config = checkpoint["config"]
    kind = TASKS[checkpoint["task"]]
    shape = checkpoint["target_shape"] or (checkpoint["outputs"],)
    loss = config["loss"] if config["loss"] in kind.losses else kind.losses[0]
    scaling = target_scaling(checkpoint["encoding"])
    return kind((tuple(shape),), loss, target_scaling=scaling)
