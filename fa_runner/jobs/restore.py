"""Getting the trained model back from a run's folder."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor, nn

from fa_runner.config.schema import checked
from fa_runner.data.raw import Encoder
from fa_runner.data.table_encoding import target_scaling
from fa_runner.data.transforms import Scaling
from fa_runner.streams import global_streams_restored
from fa_runner.training.checkpoints import read_checkpoint
from fa_runner.training.networks import build_model, sizes_in
from fa_runner.training.tasks import TASKS


class Predictor(nn.Module):
    """A trained model behind its run's own scaling or encoding."""

    def __init__(self, model: nn.Module, checkpoint: Mapping[str, Any]) -> None:
        super().__init__()
        config, encoding = checkpoint["config"], checkpoint.get("encoding") or {}
        self.model, self.classes = model, checkpoint["classes"]
        self.encode = Encoder(
            config["dataset"],
            tuple(checkpoint["input_shape"]),
            Scaling.from_checkpoint(checkpoint),
            encoding,
            checkpoint.get("vocabulary"),
        )
        kind = TASKS[checkpoint.get("task") or ("classification" if self.classes else "regression")]
        shape = checkpoint.get("target_shape") or (checkpoint["outputs"],)
        loss = config["loss"] if config["loss"] in kind.losses else kind.losses[0]
        self._task = kind((tuple(shape),), loss, target_scaling=target_scaling(encoding))

    def forward(self, raw: Any) -> Tensor:
        """The model's own output."""
        return self.model(self.encode(raw).to(next(self.model.parameters()).device))

    @torch.no_grad()
    def predict(self, raw: Any) -> np.ndarray:
        """Names of classes, a flag for each label, or amounts in the targets' units and shape."""
        device, task = next(self.model.parameters()).device, self._task
        batches = self.encode(raw).split(256)
        found = torch.cat([task.predictions(self.model(b.to(device))).cpu() for b in batches])
        if found.is_floating_point():
            return task.in_given_units(found).numpy()
        return found.numpy() if found.dtype == torch.bool else np.array(self.classes)[found.numpy()]


@overload
def load_model(run_folder: str | PathLike[str], *, raw: Literal[False] = False) -> nn.Module: ...
@overload
def load_model(run_folder: str | PathLike[str], *, raw: Literal[True]) -> Predictor: ...
def load_model(run_folder: str | PathLike[str], *, raw: bool = False) -> nn.Module:
    """The model of the epoch that the result reports: on the CPU, in eval mode, with no rule.

    With `raw`, it takes data as the files had it, and has `predict`, `encode` and `classes`.
    This imports and calls the run's `model._target_`, so load only folders that you trust.
    """
    checkpoint = read_checkpoint(Path(run_folder))
    settings = checked(checkpoint["config"])
    with global_streams_restored(checkpoint["input_factor"].device):
        model = build_model(settings, **sizes_in(checkpoint))
    model.load_state_dict(checkpoint["best_model"])
    return (Predictor(model, checkpoint) if raw else model).eval()
