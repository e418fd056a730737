from fa_runner.rules.backprop import BP
from fa_runner.rules.base import Rule


class Shallow(Rule):
    """Only the output layer learns. Hidden layers get no gradient, so no weight decay either."""

    name = "shallow"
    freezes = True
    ignores = BP.ignores
