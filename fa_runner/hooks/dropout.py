"""Calls of a model without its dropout, whatever form that has, for a rule that asks for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fa_runner import streams
from fa_runner.errors import SetupError, listing
from fa_runner.layers import calls
from fa_runner.torch_compat import buffers


class _Effects(NamedTuple):
    changed: set[nn.Module]  # those whose own buffers a pass has changed
    stream_positions: list[bytes]


class WithoutDropout:
    """It puts the modules into evaluation mode while the model's `forward` runs.

    One that gathers statistics in training, as batch norm and spectral norm do, keeps its mode.
    """

    def __init__(self, model: nn.Module, example: Any) -> None:
        self._model = model
        self._example = example
        self._device = next(model.parameters()).device
        # cuDNN has no backward pass for an RNN in evaluation mode, and the angles make one.
        self._recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
        self._others = [
            module
            for module in model.modules()
            if not (isinstance(module, nn.RNNBase) or hasattr(module, "track_running_stats"))
        ]
        gathering = self._gathering_modules()
        self._others = [module for module in self._others if module not in gathering]

    def install(self) -> list[Any]:
        return [calls.ForwardWrap(self._model, self._at_call, innermost=True)]

    def _at_call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._training_only(set()):
            return forward(*args, **kwargs)

    @contextmanager
    def _training_only(self, training: set[nn.Module]) -> Iterator[None]:
        switched = [module for module in self._others if module.training != (module in training)]
        rates = {recurrent: recurrent.dropout for recurrent in self._recurrent}
        for module in switched:
            vars(module)["training"] = module in training  # a module's own __setattr__ is slow
        for recurrent in rates:
            recurrent.dropout = 0.0
        try:
            yield
        finally:
            for module in switched:
                vars(module)["training"] = module not in training
            for recurrent, rate in rates.items():
                recurrent.dropout = rate

    def _gathering_modules(self) -> set[nn.Module]:
        """Those whose buffers change in training, and not in evaluation."""
        if self._device.type == "meta" or not any(map(buffers, self._others)):
            return set()
        changed = self._effects(set(self._others)).changed
        if not changed:
            return set()
        evaluated = self._effects(set())
        gathering = changed - evaluated.changed
        if self._effects(gathering).stream_positions != evaluated.stream_positions:
            named = self._model.named_modules()
            names = [name or type(module).__name__ for name, module in named if module in gathering]
            raise SetupError(
                f"Dropout cannot be turned off in {listing(names)}, where training also updates "
                "buffers. Use nn.Dropout there, or give the rule dropout=true."
            )
        return gathering

    def _effects(self, training: set[nn.Module]) -> _Effects:
        before = {module: dict(buffers(module)) for module in self._others}
        with torch.no_grad(), calls.untouched(self._model), self._training_only(training):
            calls.caller(self._model)(self._example)
            return _Effects(
                {module for module, own in before.items() if _differ(own, buffers(module))},
                list(map(streams.position, streams.torch_generators(self._device))),
            )


def _differ(before: dict[str, Tensor | None], after: dict[str, Tensor | None]) -> bool:
    return not all(_are_equal(before.get(name), value) for name, value in after.items())


def _are_equal(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.layout != torch.strided or one.equal(other)  # torch cannot compare sparse ones
