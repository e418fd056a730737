"""Calls of a model without its dropout, whatever form that has, for a rule that asks for it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from fa_runner.layers.calls import ForwardWrap


def without_dropout(model: nn.Module) -> ForwardWrap:
    return ForwardWrap(model, partial(_in_evaluation_mode, model), innermost=True)


def _in_evaluation_mode(
    model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Batch norm keeps its mode, or it would never gather its statistics."""
    training = [module for module in model.modules() if module.training]
    # cuDNN has no backward pass for an RNN in evaluation mode, and the angles make one.
    rates = {module: module.dropout for module in training if isinstance(module, nn.RNNBase)}
    switched = [it for it in training if it not in rates and not hasattr(it, "track_running_stats")]
    for module in switched:
        module.training = False
    for recurrent in rates:
        recurrent.dropout = 0.0
    try:
        return forward(*args, **kwargs)
    finally:
        for module in switched:
            module.training = True
        for recurrent, rate in rates.items():
            recurrent.dropout = rate
