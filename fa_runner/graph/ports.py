"""Standing at a port of a model while it runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from fa_runner.graph.call_hooks import CallHook
from fa_runner.graph.dataflow import Port
from fa_runner.layers import calls

Change = Callable[[Tensor], Tensor]


def hook_port(model: nn.Module, port: Port, change: Change) -> Any:
    """What `change` returns goes on in the tensor's place. Hooks run in the order of these calls.

    The result has `remove()`.
    """
    module = model.get_submodule(port.module)
    if port.call:
        return CallHook(module, port.call, change)
    if port.at_input:
        return module.register_forward_pre_hook(partial(_at_input, change), with_kwargs=True)
    return hook_output(module, change)


def hook_output(module: nn.Module, change: Change) -> Any:
    """The same at the output of a module that need not be part of the model, such as a stand-in."""
    return module.register_forward_hook(partial(_at_output, change))


def _at_input(change: Change, module: nn.Module, args: Any, kwargs: Any) -> calls.Arguments | None:
    inputs = calls.first_input(args, kwargs)
    changed = change(inputs)
    return None if changed is inputs else calls.with_first_input(args, kwargs, changed)


def _at_output(change: Change, module: nn.Module, args: Any, output: Any) -> Any:
    return calls.map_first_output(output, change)
