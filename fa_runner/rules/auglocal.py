from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from fa_runner.options import Whole
from fa_runner.rules.tap_rule import TapRule, Visit


class AugLocal(TapRule):
    """Local losses whose heads are the rest of the model, thinned (after Ma et al. 2024).

    A head has its own copies of the last block, and of each later one that changes the shape.
    Evenly spaced others are added until it has `head_depth` blocks before the last. h receives the
    gradient of the task's loss on that head.

    `head_init` draws the copies afresh, or starts them from the model's weights; "auto" does that
    for a model whose norms show that it has been trained. With `shared_readout` a head ends in
    τ · W u + b, where W is the model's own output matrix, detached (Yin et al.). "auto" does that
    for a language model.
    """

    copies_blocks = True
    needs_error = False
    default_inner = "BP"

    def __init__(
        self,
        *,
        head_depth: Whole = 1,
        shared_readout: bool | Literal["auto"] = "auto",
        head_init: Literal["auto", "fresh", "model"] = "auto",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.head_depth = head_depth
        self.shared_readout = shared_readout
        self.head_init = head_init

    def copied(self, changes_shape: Sequence[bool]) -> list[int]:
        """Which of the blocks between its tap and the last block a head has."""
        needed = [index for index, changes in enumerate(changes_shape) if changes]
        others = [index for index, changes in enumerate(changes_shape) if not changes]
        count = min(self.head_depth - len(needed), len(others))
        spaced = [others[(2 * place + 1) * len(others) // (2 * count)] for place in range(count)]
        return sorted(needed + spaced)

    def objective(self, visit: Visit) -> Tensor:
        return visit.task_loss(visit.prediction)
