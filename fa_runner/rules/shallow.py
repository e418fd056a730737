from fa_runner.rules.backprop import BP
from fa_runner.rules.base import Rule


class Shallow(Rule):
    """Only the output layer learns. Hidden layers get no gradient, so no weight decay either."""

    name = "shallow"
    freezes = True
    ignores = BP.ignores


class Untrained(Shallow):
    """fa-run takes no step under it. `attach` lacks it, since a loop of the user's would."""

    name = "untrained"
