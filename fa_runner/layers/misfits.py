"""Why a call of a model has failed, where its inputs tell. Nothing here runs before a failure."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fa_runner.errors import first_line
from fa_runner.layers import calls

# How PyTorch's layers say that an input and a weight differ in type. A loss has other words.
_ABOUT_TYPES = ("same dtype", "input type", "input dtype", "mixed dtype")


def about_example(model: nn.Module, example: Any, error: Exception) -> str:
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in calls.tensors_in(example))
    if not shapes:
        return (
            f"The model fails on an example that is {kind_of(example)} and holds no tensor: "
            f"{first_line(error)}\n{as_tensor(example, 'example')}"
        )
    message = f"The model fails on an example of shape {shapes}: {first_line(error)}"
    advice = advice_on(model, example, "example", error)
    return f"{message}\n{advice}" if advice else message


def advice_on(model: nn.Module, inputs: Any, name: str, error: Exception) -> str | None:
    """For inputs that hold a tensor. `name` is what the caller knows them as."""
    if isinstance(error, TypeError | AttributeError):
        if advice := _about_arguments(model, inputs, name):
            return advice
        for place, value in _arguments(inputs, name):
            if hasattr(value, "__array__") and not isinstance(value, Tensor | np.generic):
                return f"{place} is {kind_of(value)}. {as_tensor(value, place)}"
    if isinstance(error, RuntimeError) and (advice := _about_tensors(model, inputs, error)):
        return advice
    if type(inputs) is list and len(inputs) > 1:
        return f"A list is taken for several arguments. {_only_inputs(name)}"
    return None


def kind_of(value: object) -> str:
    if value is None:
        return "None"
    if isinstance(value, np.ndarray):
        return "a NumPy array"
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def as_tensor(value: object, name: str) -> str:
    """How to make the model's input of something that holds no tensor."""
    if isinstance(value, DataLoader):
        return "Give the inputs of one batch, as in next(iter(loader))[0]."
    if isinstance(value, Dataset):
        return "Give the inputs of one batch, as in next(iter(DataLoader(dataset, 8)))[0]."
    if isinstance(value, tuple) and all(isinstance(size, int) for size in value):
        return f"Give one batch and not its shape, as in torch.randn({name})."
    parts = [part for _, part in _arguments(value, name)]
    if any(part is not value and hasattr(part, "__array__") for part in parts):
        return "Give the inputs alone, each as torch.tensor(array).float(), or .long() for tokens."
    if not isinstance(value, list) and not hasattr(value, "__array__"):
        return "Give one batch of inputs: a tensor, or a tuple or dict of the model's arguments."
    source = f"{name}.to_numpy()" if hasattr(value, "to_numpy") else name
    return f"Give a tensor, as in torch.tensor({source}).float(), or .long() for tokens."


def _arguments(inputs: Any, name: str) -> Iterator[tuple[str, Any]]:
    args, kwargs = calls.as_arguments(inputs)
    for key, value in [*enumerate(args), *kwargs.items()]:
        yield name if value is inputs else f"{name}[{key!r}]", value


def _only_inputs(name: str) -> str:
    return f"If this is a batch with its targets, give only the inputs, as in {name}[0]."


def _about_arguments(model: nn.Module, inputs: Any, name: str) -> str | None:
    args, kwargs = calls.as_arguments(inputs)
    try:
        signature = inspect.signature(type(model).forward)
    except (AttributeError, TypeError, ValueError):  # a scripted model has none
        return None
    try:
        signature.bind(model, *args, **kwargs)
    except TypeError:
        takes = f"{type(model).__name__}.forward takes ({', '.join([*signature.parameters][1:])})"
        if kwargs:
            return f"{takes}. Give a dict with those keys alone."
        if len(args) >= len(signature.parameters):
            return f"{takes}, and each item is one argument. {_only_inputs(name)}"
        return f"{takes}. Give its arguments as a tuple or a dict."
    return None


def _about_tensors(model: nn.Module, inputs: Any, error: Exception) -> str | None:
    said = str(error).lower()
    tensors = list(calls.tensors_in(inputs))
    weights = [weight for weight in model.parameters() if weight.is_floating_point()]
    if not weights or not tensors:
        return None
    devices = {weight.device for weight in weights}
    strays = [tensor.device for tensor in tensors if tensor.device not in devices]
    if strays and ("device" in said or "type" in said):
        device = weights[0].device
        return (
            f"An input is on {strays[0]}, and the weights are on {device}. "
            f"Move it with .to('{device}')."
        )
    reals = [tensor for tensor in tensors if tensor.is_floating_point()]
    if "'indices'" in said and "type" in said:
        are_real = len(reals) == len(tensors)
        return (
            "An embedding takes whole numbers. Give it tokens of torch.long." if are_real else None
        )
    if not any(words in said for words in _ABOUT_TYPES):
        return None
    if not reals and any(isinstance(module, nn.Embedding) for module in model.modules()):
        return None
    dtypes = {weight.dtype for weight in weights}
    if others := [tensor.dtype for tensor in reals or tensors if tensor.dtype not in dtypes]:
        dtype = weights[0].dtype
        return (
            f"An input is {others[0]}, and the weights are {dtype}. Convert it with .to({dtype})."
        )
    return None
