from typing import Any

from torch import Tensor

import fa_runner
from fa_runner.rules import Batch


class ClippedDFA(fa_runner.DirectRule):
    """No sample's own error exceeds `limit`."""

    def __init__(self, *, limit: float = 0.5, **options: Any) -> None:
        super().__init__(**options)
        self.limit = limit

    def source(self, error: Tensor, batch: Batch) -> Tensor:
        bound = self.limit * batch.weights
        return error.clamp(-bound, bound)
