"""Calls of a model without its dropout, whatever form that has, for a rule that asks for it."""

from collections.abc import Callable
from typing import Any

from torch import nn

from fa_runner.layers.calls import ForwardWrap


class WithoutDropout:
    """It puts the modules into evaluation mode while the model's `forward` runs."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # cuDNN has no backward pass for an RNN in evaluation mode, and the angles make one.
        self._recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
        # Batch norm keeps its mode too, or it would never gather its statistics.
        self._others = [
            module
            for module in model.modules()
            if not (isinstance(module, nn.RNNBase) or hasattr(module, "track_running_stats"))
        ]

    def install(self) -> list[Any]:
        return [ForwardWrap(self._model, self._at_call, innermost=True)]

    def _at_call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        switched = [module for module in self._others if module.training]
        rates = {recurrent: recurrent.dropout for recurrent in self._recurrent}
        for module in switched:
            vars(module)["training"] = False  # a module's own __setattr__ is slow
        for recurrent in rates:
            recurrent.dropout = 0.0
        try:
            return forward(*args, **kwargs)
        finally:
            for module in switched:
                vars(module)["training"] = True
            for recurrent, rate in rates.items():
                recurrent.dropout = rate
