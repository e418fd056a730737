from fa_runner.rules.base import DRAWING, LIMITS, PROJECTING, TAPPING, Rule


class BP(Rule):
    """Backpropagation: h receives δ′W from the layer above."""

    is_layerwise = True
    uses_transposed_weights = True
    ignores = DRAWING | LIMITS | PROJECTING | TAPPING | {"seed"}
