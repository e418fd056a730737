"""Checks on values that lie on a GPU, made without waiting for it in every step."""

import torch
from torch import Tensor


class LateChecks:
    """Each check waits once. After that the device reports to the host when it gets there."""

    def __init__(self) -> None:
        self._flags: dict[str, tuple[Tensor, Tensor]] = {}  # on the device, and on the host

    def require(self, holds: bool | Tensor, message: str) -> None:
        if isinstance(holds, Tensor) and not holds.is_cpu:
            if holds.is_meta:
                return
            if message in self._flags and self._flags[message][0].device == holds.device:
                so_far, reported = self._flags[message]
                reported.copy_(so_far.logical_and_(holds), non_blocking=True)
                return
            # A copy that does not block goes into pinned memory, which the later ones need.
            reported = holds.to("cpu", non_blocking=True)
            if holds:
                self._flags[message] = holds.clone(), reported
        if not holds:
            raise RuntimeError(message)

    def raise_failures(self) -> None:
        """Of earlier steps."""
        if self._flags and not torch.compiler.is_compiling():
            for message, (_, reported) in self._flags.items():
                if not reported:
                    del self._flags[message]
                    raise RuntimeError(f"In an earlier step: {message}")
