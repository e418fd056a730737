from typing import Any

from torch import Tensor

from fa_runner.rules.base import Batch, DirectRule


class DRTP(DirectRule):
    """Direct random target projection (Frenkel et al. 2019): h receives w tB, with w = 1/N.

    `center_targets` subtracts the mean of t's entries, which is 1/C for one-hot targets.
    `update_in_forward` computes each block's gradient as soon as its tap is reached and frees its
    activations, so gradients must be zeroed before the forward pass.
    """

    needs_targets = True
    needs_error = False
    output_sign = -1

    def __init__(
        self, *, center_targets: bool = False, update_in_forward: bool = False, **options: Any
    ) -> None:
        super().__init__(**options)
        self.center_targets = center_targets
        self.update_in_forward = update_in_forward

    def source(self, error: Tensor, batch: Batch) -> Tensor:
        targets = batch.targets
        assert targets is not None
        if self.center_targets:
            # An ignored label has a row of zeros, which must stay so.
            targets = targets - (targets.mean(-1, True) if batch.has_labels else targets.mean())
        return targets * batch.weights
