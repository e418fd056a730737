from fa_runner.rules.base import DRAWING, LIMITS, PROJECTING, TAPPING, Rule


class BP(Rule):
    """Backpropagation: h receives δ′W from the layer above."""

    relays = transports = True
    ignores = DRAWING | LIMITS | PROJECTING | TAPPING | {"seed"}
