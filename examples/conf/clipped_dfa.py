from typing import Any

from torch import Tensor

import fa_runner
from fa_runner.rules import Batch


class ClippedDFA(fa_runner.DirectRule):
    """h receives clip(N·e, ±limit) B / N: no sample's error exceeds `limit`."""

    def __init__(self, *, limit: float = 0.5, **options: Any) -> None:
        super().__init__(**options)
        self.limit = limit

    def source(self, error: Tensor, batch: Batch) -> Tensor:
        bound = self.limit * batch.loss_scale / batch.size
        return error.clamp(-bound, bound)
