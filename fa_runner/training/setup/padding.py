"""Sparing a run the work on padding, where its model is seen to give the same answer without."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.data.batches import Split, trimmed
from fa_runner.data.source import IGNORED
from fa_runner.hooks.attached import AttachedRule
from fa_runner.layers.calls import ForwardWrap, untouched
from fa_runner.schema import Settings
from fa_runner.torch_compat import BatchNorm, TorchDispatchMode, argument_names

_LOOKED_AT = 64  # samples, of which the two shortest are tried
_ROUNDING = 1e-3
# With smaller layers or less padding, moving the rows would cost more time or memory than it saves.
_LEAST_WEIGHTS = 2**16
_LEAST_PADDING = 0.25
# For `_WithoutNoise`: what these operators give in place of a draw, and what others are told.
_FIXED_DRAWS = {"bernoulli": 1, "rand": 0.5, "uniform": 0.5, "randn": 0.5, "normal": 0.5}
_NOISE_OFF = {"train": False, "training": False, "dropout_p": 0.0}


def can_trim(settings: Settings, rule: AttachedRule, train: Split) -> bool:
    """Only if the model is seen to give the same answer, so that no gradient changes.

    One that flattens its positions, or convolves along them, does not. Another may read its
    padding only in training, so both modes are tried.
    """
    model = rule.model
    has_batch_statistics = any(isinstance(module, BatchNorm) for module in model.modules())
    tokens, targets = train.head(_LOOKED_AT)
    keeps_each_position = rule.traits.needs_indices and targets.shape == tokens.shape
    if settings.compile or has_batch_statistics or keeps_each_position or tokens.ndim != 2:
        return False
    shortest = (tokens != IGNORED).sum(1).argsort(stable=True)[:2]
    whole = tokens[shortest]
    cut = trimmed(whole, targets[shortest])[0]
    if cut.shape == whole.shape:
        return False

    def answer(inputs: Tensor) -> Tensor:
        with untouched(model):
            output = model(inputs)
        is_per_position = targets.shape == tokens.shape and output.ndim == 3
        return output[inputs != IGNORED] if is_per_position else output

    try:
        with _on_trial(rule):
            model.eval()
            if not _agree(answer(cut), answer(whole)):
                return False
            model.train()
            with _WithoutNoise():
                return _agree(answer(cut), answer(whole))
    except Exception:  # it needs the length that it was built for
        return False
    finally:
        model.train()


def skip_padding_in_layers(rule: AttachedRule, train: Split) -> None:
    """For a model that `can_trim`. Its large dense layers then compute only the real positions."""
    model = rule.model
    runs_layers_itself = rule.plan.assignment.default.needs_blocks or rule.traits.copies_blocks
    layers = [module for module in model.modules() if _is_large_and_dense(module)]
    if not layers or runs_layers_itself:
        return
    tokens, _ = train.head(_LOOKED_AT)
    order = (tokens != IGNORED).sum(1).argsort(stable=True)
    mixed = tokens[order[[0, -1, 0]]]
    short, _ = trimmed(tokens[order[[0, 0]]], tokens[:2])
    # Any error is from a model that cannot take such batches, or such a layer's output.
    with suppress(Exception), _on_trial(rule), ExitStack() as unless_equal:
        # Two shapes, so that no other axis is taken for the batch or the positions.
        expected, output = _rows_read(model, layers, mixed)
        others, _ = _rows_read(model, layers, short)
        layers = [layer for layer in expected if layer in others]
        skipping = _RealRows(model, layers)
        unless_equal.callback(skipping.remove)
        found, found_output = _rows_read(model, layers, mixed)
        pairs = [(found_output, output), *((found[it], expected[it]) for it in layers)]
        if skipping.has_skipped and all(_agree(*pair) for pair in pairs):
            unless_equal.pop_all()


@contextmanager
def _on_trial(rule: AttachedRule) -> Iterator[None]:
    """Weights that start at zero get values meanwhile, since they hide a path until they learn.

    Each call of the model inside has to be `untouched` by itself, so that all start alike.
    """
    zeros = [weight.data for weight in rule.model.parameters() if not weight.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for zero in zeros:
            zero.copy_(0.1 * torch.randn(zero.shape, generator=generator))
        with torch.no_grad(), rule.paused():
            yield
    finally:
        for zero in zeros:
            zero.zero_()


class _WithoutNoise(TorchDispatchMode):
    """Dropout keeps everything inside. One seed would give batches of two shapes other masks."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        names = argument_names(func)
        args = [_NOISE_OFF.get(name, value) for name, value in zip(names, args, strict=False)]
        kwargs = {name: _NOISE_OFF.get(name, value) for name, value in kwargs.items()}
        output = func(*args, **kwargs)
        draw = func.overloadpacket.__name__.removesuffix("_like").removesuffix("_")
        return output.fill_(_FIXED_DRAWS[draw]) if draw in _FIXED_DRAWS else output


def _agree(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= _ROUNDING * expected.norm())


def _is_large_and_dense(module: nn.Module) -> bool:
    is_dense = type(module) is nn.Linear or type(module).__name__ == "Conv1D"  # which GPT-2 has
    return is_dense and next(module.parameters()).numel() >= _LEAST_WEIGHTS


def _rows_read(
    model: nn.Module, layers: list[nn.Module], tokens: Tensor
) -> tuple[dict[nn.Module, Tensor], Tensor]:
    """The real rows of the output, and of the inputs of the layers that read each position."""
    real = tokens != IGNORED
    read: dict[nn.Module, Tensor | None] = {}

    def keep(layer: nn.Module, args: Any) -> None:
        fits = len(args) == 1 and args[0].shape[:-1] == real.shape
        read[layer] = args[0][real] if fits and read.get(layer, args) is not None else None

    with untouched(model), ExitStack() as hooks:  # each call gets the same dropout
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(keep))
        output = model(tokens)
    rows = {layer: inputs for layer, inputs in read.items() if inputs is not None}
    return rows, output[real] if output.shape[:-1] == real.shape else output


class _RealRows:
    """Gives these layers only the rows of real tokens.

    Padding gets a copy of a real row, because a model could divide by the length of a row of zeros.
    """

    def __init__(self, model: nn.Module, layers: list[nn.Module]) -> None:
        self.has_skipped = False
        self._shape = torch.Size()
        self._rows: Tensor | None = None  # of the latest call, which a checkpoint may run again
        self._handles: list[Any] = [model.register_forward_pre_hook(self._at_call, prepend=True)]
        self._handles += [ForwardWrap(layer, self._at_layer, innermost=True) for layer in layers]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _at_call(self, model: nn.Module, args: Any) -> None:
        real = args[0] != IGNORED
        rows = real.flatten().nonzero()[:, 0]
        self._shape = real.shape
        self._rows = rows if 0 < len(rows) <= (1 - _LEAST_PADDING) * real.numel() else None

    def _at_layer(self, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if self._rows is None or inputs.shape[:-1] != self._shape:
            return forward(inputs)
        self.has_skipped = True
        computed = forward(inputs.flatten(0, 1).index_select(0, self._rows))
        output = computed.detach()[:1].repeat(self._shape.numel(), 1)
        return output.index_put_((self._rows,), computed).unflatten(0, self._shape)
