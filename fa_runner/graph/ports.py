"""Placing a hook at a port: a module's input or output, or the result of a function."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fa_runner.graph.dataflow import Call, Port
from fa_runner.layers import calls
from fa_runner.layers.calls import ForwardWrap, map_first_output, spellings_of, wrappers_of
from fa_runner.torch_compat import in_backward

Change = Callable[[Tensor], Tensor]


def hook_port(
    model: nn.Module, port: Port, change: Change, first: bool = False, always: bool = False
) -> Any:
    """What `change` returns goes on in the tensor's place. Hooks run in the order of these calls.

    With `first`, a hook at an input runs before those that are there. One after a function runs
    only while autograd is on, unless it is to run `always`. The result has `remove()`.
    """
    module = model.get_submodule(port.module)
    if port.call:
        return CallHook(module, port.call, change, always)
    if port.at_input:
        hook = partial(_at_input, change)
        return module.register_forward_pre_hook(hook, prepend=first, with_kwargs=True)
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


class CallHook:
    """A hook after one call of a function, found by counting its calls since a module returned."""

    def __init__(self, module: nn.Module, call: Call, change: Change, always: bool) -> None:
        self.always = always
        self.call = call
        self.change = change
        self.spellings = spellings_of(call.function or "")
        self.visits = self.to_come = 0
        self._counter = _counter_of(module)
        self._counter.hooks.append(self)
        self._handles = [
            anchor.register_forward_hook(self._after_module) for anchor in call.preceding
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._counter.hooks.remove(self)
        if not self._counter.hooks:
            self._counter.visit.remove()

    def _after_module(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not self._counter.open:
            if not in_backward():
                # The call cannot be found from here, so let the hook's owner refuse this pass.
                map_first_output(output, self.change)
            return None
        self.visits += 1
        due = self.visits == self.call.visit
        if due and self.call.function is None:
            return self.change(output)
        self.to_come = self.call.ordinal if due else 0
        return None


class _CallCounter(TorchFunctionMode):
    """Sees the torch calls inside one module's `forward`, for all the `CallHook`s there."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.hooks: list[CallHook] = []
        self.open = False
        self.visit = ForwardWrap(module, self._watch)

    def _watch(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for hook in self.hooks:
            hook.visits = hook.to_come = 0
        self.open = True
        counts = torch.is_grad_enabled() or any([hook.always for hook in self.hooks])  # noqa: C419
        try:
            with self if counts else nullcontext():
                output = forward(*args, **kwargs)
        finally:
            self.open = False
        for hook in self.hooks:
            if torch.is_grad_enabled() and hook.visits and hook.visits != hook.call.visits:
                raise RuntimeError(
                    f"'{hook.call.after}' ran {hook.visits} times in this pass and "
                    f"{hook.call.visits} for the example, so tap '{hook.call.name}' is out of "
                    "place. Name taps that every pass reaches once, with taps=[...]."
                )
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        armed = [hook for hook in self.hooks if hook.to_come]
        result = func(*args, **(kwargs or {}))
        if armed and isinstance(result, Tensor):
            for hook in armed:
                if any(func.__name__ == name for name in hook.spellings):
                    hook.to_come -= 1
                    result = result if hook.to_come else hook.change(result)
        return result


def _counter_of(module: nn.Module) -> _CallCounter:
    for wrapper in wrappers_of(module):
        if isinstance(owner := getattr(wrapper, "__self__", None), _CallCounter):
            return owner
    return _CallCounter(module)
