from typing import Any

from fa_runner.rules.base import DRAWING, LIMITS, PROJECTING, TAPPING, Rule


class BP(Rule):
    """Backpropagation: h receives δ′W from the layer above.

    With `checkpoint` it keeps only each block's input, and runs the block again for its gradient.
    """

    is_layerwise = True
    uses_transposed_weights = True
    ignores = DRAWING | LIMITS | PROJECTING | TAPPING | {"seed"}

    def __init__(self, *, checkpoint: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.checkpoint = checkpoint

    def kfac_obstacle(self) -> str | None:
        if self.checkpoint:
            return "K-FAC keeps the activations that checkpoint frees. Use one of them."
        return None
