from torch import Tensor

from fa_runner.rules.base import Batch, DirectRule


class DFA(DirectRule):
    """Direct feedback alignment (Nøkland 2016): h receives eB."""

    reads_loss = False

    def source(self, error: Tensor, batch: Batch) -> Tensor:
        return error
