"""Running code of ours round one module's `forward`.

A pair of hooks would not do: the second is skipped on Ctrl-C, and both by `module.forward(x)`.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

Guest = Callable[[Callable[[], Any]], Any]  # is given the call, and makes it


class Scope:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.own = vars(module).get("forward")
        self.guests: list[Guest] = []

    @property
    def __signature__(self) -> inspect.Signature:
        """Hugging Face's Trainer picks a data set's columns by it."""
        return inspect.signature(self._forward())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = partial(self._forward(), *args, **kwargs)
        for guest in self.guests:
            call = partial(guest, call)
        return call()

    def _forward(self) -> Callable[..., Any]:
        return self.own or partial(type(self.module).forward, self.module)


class Visit:
    """Keeps `guest` round the module's `forward` until `remove()`."""

    def __init__(self, module: nn.Module, guest: Guest) -> None:
        scope = vars(module).get("forward")
        if not isinstance(scope, Scope):
            scope = module.forward = Scope(module)
        self._scope, self._guest = scope, guest
        scope.guests.append(guest)

    def remove(self) -> None:
        scope = self._scope
        scope.guests.remove(self._guest)
        # Whoever has wrapped the scope since keeps it, and it does nothing.
        if not scope.guests and vars(scope.module).get("forward") is scope:
            del scope.module.forward
            if scope.own:
                scope.module.forward = scope.own
