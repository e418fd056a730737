"""Sign-concordant feedback (Liao et al. 2016, Xiao et al. 2019): B = M ⊙ sign(W)."""

from torch import Tensor

from fa_runner.rules.base import LayerwiseRule
from fa_runner.rules.feedback import Feedback


class FRSF(LayerwiseRule):
    """M holds the magnitudes of one fixed random draw."""

    name = "frSF"

    def prepare(self, matrix: Tensor, weight: Tensor, feedback: Feedback) -> None:
        feedback.state["magnitude"] = matrix.abs()
        self.refresh(matrix, weight, feedback)

    def refresh(self, matrix: Tensor, weight: Tensor, feedback: Feedback) -> None:
        matrix.copy_(weight).sign_().mul_(feedback.state["magnitude"])


class USF(FRSF):
    """M is one constant for the layer: the root mean square of a random draw."""

    name = "uSF"

    def prepare(self, matrix: Tensor, weight: Tensor, feedback: Feedback) -> None:
        feedback.state["magnitude"] = (
            matrix.square().sum() / matrix.count_nonzero().clamp(min=1)
        ).sqrt()
        self.refresh(matrix, weight, feedback)


class BRSF(LayerwiseRule):
    """M is drawn again for every batch."""

    name = "brSF"

    def refresh(self, matrix: Tensor, weight: Tensor, feedback: Feedback) -> None:
        drawn = self.distribution.draw(tuple(matrix.shape), feedback.generator())
        matrix.copy_(drawn.abs_()).mul_(weight.sign())
