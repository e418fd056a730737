"""Hooks on the weights' own tensors, which a deep copy of the model loses."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


class WeightHooks:
    """A subclass says in `_hook` what each trained weight gets."""

    def __init__(self) -> None:
        self._weights: list[Tensor] = []
        self._handles: list[Any] = []
        self._hooked_as = -1

    def _hook(self, weight: Tensor) -> Any:
        raise NotImplementedError

    def _install_on(self, weights: Iterable[Tensor]) -> list[Any]:
        self._weights = list(weights)
        self._hooked_as = id(self)
        self._handles = [self._hook(weight) for weight in self._weights if weight.requires_grad]
        return [self]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def follow_copy(self) -> None:
        """Installs the hooks again in a deep copy of the model."""
        if self._handles and self._hooked_as != id(self):
            self._install_on(self._weights)
