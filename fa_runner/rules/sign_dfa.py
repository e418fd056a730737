from typing import Any

from torch import Tensor

from fa_runner.rules.base import Batch, DirectRule


class SDFA(DirectRule):
    """Error-sign DFA (Frenkel et al. 2019): h receives |w| sign(e)B, with w = 1/N."""

    name = "sDFA"

    def source(self, error: Tensor, batch: Batch) -> Tensor:
        weights: Any = batch.weights
        return error.sign() * abs(weights)
