"""Giving a run's model its low-rank adapters, and deciding what is trained beside them."""

from typing import Any

import torch
from torch import nn

from fa_runner.config import instantiate
from fa_runner.models.published import heads, lora
from fa_runner.schema import Settings
from fa_runner.streams import separate_streams
from fa_runner.training.setup.model import takes_output_lr


def add_adapters(model: nn.Module, settings: Settings) -> dict[str, Any] | None:
    """Returns what a checkpoint keeps of them. None if the model gets none."""
    request = lora.Request.of(settings.plain["model"])
    if not request.lora:
        return None
    output = list(heads.output_layers(model))
    new = list(getattr(model, "new_layers", ()))
    targets = lora.choose_targets(model, request.names, whole=[*output, *new])
    freezes = getattr(instantiate.locate("mode", settings.plain["mode"]), "freezes", False)
    if freezes and not (settings.mode.layers or settings.mode.backprop):
        return None
    if freezes or heads.has_new_output(model) or takes_output_lr(settings, model):
        new += output
    config = lora.new_config(model, request.lora, targets)
    with separate_streams(torch.device("cpu"), settings.seed, "adapters"):
        lora.inject(model, config)
    for name in new:
        model.get_submodule(name).requires_grad_(True)
    return {"config": config}
