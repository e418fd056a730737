"""How much memory a model's activations and a rule's state take, in bytes."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fa_runner.hooks.attached import AttachedRule
from fa_runner.layers.calls import untouched
from fa_runner.rules import F3, WM


@dataclass(frozen=True)
class Activations:
    """For one sample."""

    largest: int
    total: int


def activations(model: nn.Module, example: Tensor) -> Activations:
    """From the input and the modules' outputs, in one pass that leaves no trace."""
    sizes, kept = [example.nbytes], [example.nbytes]

    def record(module: nn.Module, args: Any, output: Any) -> None:
        parts = output if isinstance(output, tuple | list) else [output]
        sizes.append(sum(part.nbytes for part in parts if isinstance(part, Tensor)))
        is_leaf = next(module.children(), None) is None
        if is_leaf and not any(output is given for given in args):
            kept.append(sizes[-1])

    if not any(map(nn.parameter.is_lazy, model.parameters())):
        # A model that fails here is explained by the dry run that follows.
        with contextlib.ExitStack() as stack, contextlib.suppress(Exception), torch.no_grad():
            stack.enter_context(untouched(model))
            for module in model.modules():
                stack.enter_context(module.register_forward_hook(record))
            model(example)
    return Activations(math.ceil(max(sizes) / len(example)), sum(kept) // len(example))


class NothingAllocated(TorchFunctionMode):
    """Feedback is drawn on the CPU even for a model on the meta device, unless this is entered."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty:
            kwargs = {**(kwargs or {}), "device": "meta"}
        return func(*args, **(kwargs or {}))


def feedback_bytes(rule: AttachedRule) -> int:
    """A checkpoint copies all of it, and what is learned has a gradient and two moments."""
    return 2 * bytes_of(rule.state_dict().values()) + 3 * bytes_of(rule.parameters())


def delayed_error_bytes(rule: AttachedRule, samples: int) -> int:
    """F3 keeps an error for every sample, and copies them all as the store grows."""
    if not any(isinstance(part, F3) for part in rule.circuit.paths):
        return 0
    return 2 * 4 * samples * math.prod((rule.output_shape or ())[1:])


def mirror_bytes(rule: AttachedRule) -> int:
    """The weight mirror's noise and its echo, for one layer at a time."""
    numbers = (
        math.prod(layer.noise_shape(mirror.samples) or ()) + mirror.samples * len(layer.weight)
        for mirror in rule.circuit.paths
        if isinstance(mirror, WM)
        for layer in rule.plan.relaying_layers(mirror)
    )
    return 4 * max(numbers, default=0)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
