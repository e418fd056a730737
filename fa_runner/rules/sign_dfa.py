from torch import Tensor

from fa_runner.rules.base import Batch, DirectRule


class SDFA(DirectRule):
    """Error-sign DFA (Frenkel et al. 2019): h receives sign(e)B / N."""

    name = "sDFA"

    def source(self, error: Tensor, batch: Batch) -> Tensor:
        return error.sign() * (batch.loss_scale / batch.size)
