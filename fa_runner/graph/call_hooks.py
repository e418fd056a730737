"""Standing after one call of a function while a model runs."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fa_runner.graph.dataflow import Call
from fa_runner.layers.calls import map_first_output, spellings_of
from fa_runner.layers.scope import Visit, guests_of
from fa_runner.torch_compat import in_backward


class CallHook:
    """The return of the call's anchor arms it, and it counts the function's calls from there."""

    def __init__(self, module: nn.Module, call: Call, change: Callable[[Tensor], Tensor]) -> None:
        self.call, self.change = call, change
        self.spellings = spellings_of(call.function or "")
        self.visits = self.to_come = 0
        self._lookout = _lookout_of(module)
        self._lookout.hooks.append(self)
        self._handles = [anchor.register_forward_hook(self._at_anchor) for anchor in call.anchors]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._lookout.hooks.remove(self)
        if not self._lookout.hooks:
            self._lookout.visit.remove()

    def _at_anchor(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not self._lookout.open:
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


class _Lookout(TorchFunctionMode):
    """Serves all hooks in one module."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.hooks: list[CallHook] = []
        self.open = False
        self.visit = Visit(module, self._watch)

    def _watch(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for hook in self.hooks:
            hook.visits = hook.to_come = 0
        self.open = True
        try:
            with self if torch.is_grad_enabled() else nullcontext():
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


def _lookout_of(module: nn.Module) -> _Lookout:
    for guest in guests_of(module):
        if isinstance(owner := getattr(guest, "__self__", None), _Lookout):
            return owner
    return _Lookout(module)
