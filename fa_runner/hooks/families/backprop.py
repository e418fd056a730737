"""The hooks of backprop: none, unless it is to recompute each block in its backward pass.

`torch.utils.checkpoint` runs a block again with the same dropout masks. The rest of what the block
may read or change is put back here: its buffers and attributes, and arguments such as a cache.
"""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fa_runner.errors import SetupError
from fa_runner.hooks.context import Context, Family
from fa_runner.hooks.families.recomputed_pieces import RecomputedPieces
from fa_runner.layers.calls import ForwardWrap, tensors_in
from fa_runner.planning.recomputation import Blocks, find_blocks
from fa_runner.rules import BP
from fa_runner.torch_compat import buffers, in_export, in_transform, version


class BackpropFamily(Family):
    def __init__(self, rule: BP, context: Context) -> None:
        super().__init__(rule, context)
        assignment = context.plan.assignment
        if rule.checkpoint and not (rule is assignment.default and assignment.is_backprop):
            raise SetupError("checkpoint needs BP in the whole model, and no other rule beside it.")
        self._blocks = find_blocks(context.model, context.plan) if rule.checkpoint else Blocks()

    def install(self) -> list[Any]:
        if self._blocks.cuts:
            return RecomputedPieces(self.context, self._blocks.cuts).install()
        handles = [
            ForwardWrap(module, partial(_run_block, name, [module]))
            for name, module in self._blocks.modules.items()
        ]
        for sequence, spans in self._blocks.spans.items():
            run = partial(_run_sequence, sequence, spans)
            handles.append(ForwardWrap(sequence, run, innermost=True))
        return handles


def _run_sequence(sequence: nn.Sequential, spans: dict[str, range], _: Any, /, input: Any) -> Any:
    """In the place of `nn.Sequential.forward`, whose argument has this name."""
    children = list(sequence)
    done = 0
    for name, span in spans.items():
        block = children[span.start : span.stop]
        input = _in_turn(children[done : span.start], input)
        input = _run_block(name, block, partial(_in_turn, block), input)
        done = span.stop
    return _in_turn(children[done:], input)


def _in_turn(modules: Sequence[nn.Module], value: Any) -> Any:
    for module in modules:
        value = module(value)
    return value


def _run_block(
    name: str, parts: list[nn.Module], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled() or in_transform() or in_export():
        return forward(*args, **kwargs)
    return _checkpointed(name, parts, forward, (args, kwargs))


@torch.compiler.disable
def _checkpointed(
    name: str, parts: list[nn.Module], forward: Callable[..., Any], arguments: Any
) -> Any:
    modules = [module for part in parts for module in part.modules()]
    before = _State(modules).copied()
    kept = _copied(arguments, {})
    versions = [version(tensor) for tensor in tensors_in(kept)]
    first = [arguments]

    def run(_: Tensor | None) -> Any:
        if first:
            args, kwargs = first.pop()
            return forward(*args, **kwargs)
        if versions != [version(tensor) for tensor in tensors_in(kept)]:
            raise SetupError(
                f"checkpoint cannot run block '{name}' again, since its input was changed in "
                "place. Write x = x + y for x += y, and use inplace=False."
            )
        args, kwargs = _copied(kept, {})
        with before.copied().in_force(modules):
            return forward(*args, **kwargs)

    # This argument tells torch which device's random stream to keep.
    weight = next((weight for part in parts for weight in part.parameters()), None)
    on_device = None if weight is None else weight.new_empty(0)
    return checkpoint(run, on_device, use_reentrant=False)


class _State:
    """The attributes and buffers of some modules, and the random streams that are not torch's."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._attributes = [dict(vars(module)) for module in modules]
        self._buffers = [dict(buffers(module)) for module in modules]
        self._python_stream = random.getstate()
        self._numpy_stream = np.random.get_state()

    def copied(self) -> "_State":
        """With tensors and generators of its own, since a pass changes those in place."""
        new = copy.copy(self)
        new._buffers = [
            {name: None if it is None else it.clone() for name, it in table.items()}
            for table in self._buffers
        ]
        new._attributes = [
            {name: _own_copy(it) for name, it in table.items()} for table in self._attributes
        ]
        return new

    @contextmanager
    def in_force(self, modules: list[nn.Module]) -> Iterator[None]:
        present = _State(modules)
        self._load(modules)
        try:
            yield
        finally:
            present._load(modules)

    def _load(self, modules: list[nn.Module]) -> None:
        for module, attributes, own in zip(modules, self._attributes, self._buffers, strict=True):
            vars(module).clear()
            vars(module).update(attributes)
            buffers(module).update(own)
        random.setstate(self._python_stream)
        np.random.set_state(self._numpy_stream)


def _own_copy(attribute: Any) -> Any:
    if type(attribute) is torch.Generator:
        return attribute.clone_state()
    if type(attribute) is Tensor and not attribute.requires_grad:
        return attribute.clone()
    return attribute


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """A deep copy that shares its tensors, modules and functions."""
    if id(value) in copies:
        return copies[id(value)]
    if type(value) in (tuple, list):
        return type(value)(_copied(item, copies) for item in value)
    if type(value) is dict:
        return {key: _copied(item, copies) for key, item in value.items()}
    if isinstance(value, Tensor) or callable(value) or not hasattr(value, "__dict__"):
        return value
    new = copies[id(value)] = copy.copy(value)
    if new is not value:  # as an enum's member is
        vars(new).update(_copied(vars(value), copies))
    return new
