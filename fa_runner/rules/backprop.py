from fa_runner.rules.base import Rule


class BP(Rule):
    """Backpropagation: h receives δ′W from the layer above."""

    transports = True
