"""Running code of ours round one module's `forward`.

Hooks would not do. The second of a pair is skipped on Ctrl-C, and both by `module.forward(x)`;
and an input that a hook has detached is what the user's own hooks then see.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from fa_runner.torch_compat import hooks

Guest = Callable[..., Any]  # called as guest(forward, *args, **kwargs), in place of forward


class Scope:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.own = vars(module).get("forward")
        self.guests: list[Guest] = []

    @property
    def __signature__(self) -> inspect.Signature:
        """Hugging Face's Trainer picks a data set's columns by it."""
        return inspect.signature(self._forward())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self._forward()
        for guest in self.guests:
            forward = partial(guest, forward)
        return forward(*args, **kwargs)

    def _forward(self) -> Callable[..., Any]:
        return self.own or partial(type(self.module).forward, self.module)


class Visit:
    """Keeps `guest` round the module's `forward` until `remove()`. Later ones go round it."""

    def __init__(self, module: nn.Module, guest: Guest, innermost: bool = False) -> None:
        scope = vars(module).get("forward")
        if not isinstance(scope, Scope):
            scope = module.forward = Scope(module)
        self._scope, self._guest = scope, guest
        scope.guests.insert(0 if innermost else len(scope.guests), guest)

    def remove(self) -> None:
        scope = self._scope
        scope.guests.remove(self._guest)
        # Whoever has wrapped the scope since keeps it, and it does nothing.
        if not scope.guests and vars(scope.module).get("forward") is scope:
            del scope.module.forward
            if scope.own:
                scope.module.forward = scope.own


def guests_of(module: nn.Module) -> list[Guest]:
    return module.forward.guests if isinstance(module.forward, Scope) else []


def is_watched(module: nn.Module) -> bool:
    return isinstance(module.forward, Scope) or len(hooks(module)) > 0
