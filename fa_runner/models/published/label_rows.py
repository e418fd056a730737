"""Trained rows of label words, as one more adapter on the library's whole output layer.

Its A holds the rows' changes, and its B is 1 where a row belongs to a token. That is exact, and
far smaller than a copy of a layer with a row for each token.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fa_runner.models.published import heads

Tensors = dict[str, Tensor]


def as_adapter(
    model: Any, weights: Mapping[str, Tensor], tokens: Sequence[int], config: Mapping[str, Any]
) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and entries of peft's config to add. Nothing if the rows are as published."""
    (name,) = heads.output_layers(model)
    published = model.published_rows
    change = {key: weights[f"{name}.{key}"].cpu() - rows for key, rows in published.items()}
    if not any(part.any() for part in change.values()):
        return {}, {}
    rank = len(tokens)
    up = torch.zeros(model.published_outputs, rank)
    up[list(tokens), range(rank)] = 1
    tensors = {f"{name}.lora_A.weight": change["weight"], f"{name}.lora_B.weight": up}
    alpha = math.sqrt(rank) if config.get("use_rslora") else rank  # for a scale of 1
    entries: dict[str, Any] = {
        "target_modules": [*config["target_modules"], name],
        "rank_pattern": {name: rank, **(config.get("rank_pattern") or {})},
        "alpha_pattern": {name: alpha, **(config.get("alpha_pattern") or {})},
    }
    if "bias" in change:  # peft gives a bias to every adapter, or to none
        entries["lora_bias"] = True
        tensors[f"{name}.lora_B.bias"] = up @ change["bias"]
        for target in config["target_modules"]:
            outputs = model.get_submodule(target).out_features
            tensors[f"{target}.lora_B.bias"] = torch.zeros(outputs)
    return tensors, entries


def split_off(tensors: Mapping[str, Tensor], name: str) -> tuple[Tensors, Tensors]:
    """The hidden layers' tensors, and those of the output layer with this name."""
    own = {key: it for key, it in tensors.items() if key.startswith(f"{name}.lora_")}
    rest = (key for key in tensors if key not in own and not key.endswith(".lora_B.bias"))
    return {key: tensors[key] for key in rest}, own


@torch.no_grad()
def add_to(model: Any, name: str, tensors: Mapping[str, Tensor], tokens: Sequence[int]) -> None:
    """To a model that answers a prompt with these tokens."""
    layer = model.get_submodule(name)
    layer.weight += (
        tensors[f"{name}.lora_B.weight"][list(tokens)] @ tensors[f"{name}.lora_A.weight"]
    )
    if layer.bias is not None:
        layer.bias += tensors[f"{name}.lora_B.bias"][list(tokens)]
