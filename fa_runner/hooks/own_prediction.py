"""Making a loaded model give the prediction of a rule that has its own."""

from collections.abc import Callable
from typing import Any

from torch import nn

from fa_runner.errors import SetupError
from fa_runner.hooks.attached import AttachedRule
from fa_runner.hooks.state import Phase
from fa_runner.layers.calls import ForwardWrap, wrappers_of


class OwnPrediction:
    """From now on `model(x)` is `rule.predict(x)`. The rule stays paused, and trains nothing."""

    def __init__(self, rule: AttachedRule) -> None:
        self._rule = rule
        self._is_predicting = False
        self.obstacle: str | None = None  # why it cannot predict, if it cannot
        rule._state.phase = Phase.PAUSED
        self._visit = ForwardWrap(rule.model, self._predict)

    def remove(self) -> None:
        self._visit.remove()
        self._rule.remove()

    def _predict(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_predicting:  # the rule's own calls of the model
            return forward(*args, **kwargs)
        if self.obstacle:
            raise SetupError(self.obstacle)
        self._is_predicting = True
        try:
            return self._rule.predict(kwargs or (args[0] if len(args) == 1 else args))
        finally:
            self._is_predicting = False


def drop_own_prediction(model: nn.Module) -> None:
    """A loaded model can take a rule like any other."""
    for wrapper in list(wrappers_of(model)):
        if isinstance(owner := getattr(wrapper, "__self__", None), OwnPrediction):
            owner.remove()
