"""A trained output layer keeps its classes by their names, or is replaced."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

_IMAGENET = (1000, "n01440764", "n15075141")  # how many synsets, the first and the last


def rows_by_name(trained: Sequence[str], classes: Sequence[str] | None) -> list[int] | None:
    """Each class's row in the trained layer. None unless every class has exactly one."""
    if not classes:
        return None
    # ImageNet's folders are named by synset, and every library has its classes in that order.
    if (len(classes), classes[0], classes[-1]) == _IMAGENET and len(trained) == len(classes):
        return list(range(len(classes)))
    names = [_plain(name) for name in trained]
    counts = Counter(names)
    wanted = [_plain(name) for name in classes]
    if len(set(wanted)) < len(wanted) or any(counts[name] != 1 for name in wanted):
        return None
    if len(wanted) < len(names) and all(name.isdigit() for name in wanted):
        return None  # numbers say nothing, so only the same ones count as the same classes
    return [names.index(name) for name in wanted]


def _plain(name: str) -> str:
    """transformers calls a class that has only a number LABEL_0, LABEL_1 and so on."""
    return name.casefold().removeprefix("label_").replace("_", " ")


def output_layers(model: Any) -> dict[str, Any]:
    """By name. A distilled model has two, and CrossViT one for each branch."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d)
    }
    if hasattr(model, "get_classifier"):  # timm's
        named = model.get_classifier()
        head = set(nn.ModuleList(named if isinstance(named, tuple) else [named]).modules())
    elif hasattr(model, "base_model"):  # transformers'
        head = set(model.modules()) - set(model.base_model.modules())
    else:
        head = set()
    names = [name for name, layer in layers.items() if layer in head] or list(layers)[-1:]
    outputs, inputs = layers[names[-1]].weight.shape[:2]
    if outputs == inputs:  # then the hidden layer below has as many rows too
        names = names[-1:]
    return {name: layers[name] for name in names if len(layers[name].weight) == outputs}


def reset_output(model: nn.Module) -> None:
    for layer in output_layers(model).values():
        layer.reset_parameters()
    mark_output(model, is_new=True)


@torch.no_grad()
def copy_output(model: nn.Module, trained: dict[str, Any], rows: Iterable[int]) -> None:
    """`trained` is a state dict."""
    for name, layer in output_layers(model).items():
        for key, parameter in layer.named_parameters(name):
            parameter.copy_(trained[key][list(rows)])
    mark_output(model, is_new=False)


def mark_output(model: Any, *, is_new: bool) -> None:
    """For `output_lr`."""
    model.has_new_output = is_new


def has_new_output(model: nn.Module) -> bool:
    return getattr(model, "has_new_output", True)
