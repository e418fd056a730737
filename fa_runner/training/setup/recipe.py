"""What a checkpoint needs besides weights, to give a model that predicts."""

import dataclasses
from typing import Any

from torch import nn

from fa_runner.data.splits import Data
from fa_runner.models.published import Published
from fa_runner.schema import Settings
from fa_runner.training.setup.init_from import StartingPoint


def recipe_of(
    settings: Settings, data: Data, start: StartingPoint | None, published: Published | None
) -> dict[str, Any]:
    described = ("input_shape", "outputs", "classes", "vocabulary", "target_shape", "task")
    holdout = dataclasses.asdict(data.holdout) | {"seed": data.split_seed(settings.seed)}
    del holdout["subset"]
    return {
        "config": settings.plain,
        **{key: getattr(data, key) for key in (*described, "encoding", "stored_as", "fingerprint")},
        "per_position": data.per_position,
        "padded": data.padded,
        "blueprint": published and published.blueprint,
        "holdout": holdout,
        "split": data.split_digest,
        "trained_on": data.trace(settings.seed) if settings.epochs else None,
        "lineage": list(data.lineage),
        "origin": start.origin if start else None,
        **data.scaling.for_checkpoint(),
    }


def frozen_weights(model: nn.Module) -> list[str]:
    named = model.named_parameters(remove_duplicate=False)
    return [name for name, weight in named if not weight.requires_grad]
