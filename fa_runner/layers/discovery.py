"""Finding the layers of a model."""

from collections.abc import Collection

from torch import nn

from fa_runner.layers.attention import ExposedAttention
from fa_runner.layers.base import Layer
from fa_runner.layers.cells import ExposedCell
from fa_runner.layers.conv import Conv, ConvTranspose
from fa_runner.layers.custom import REGISTERED, CustomLayer
from fa_runner.layers.exposed import ExposedForward, is_parameter
from fa_runner.layers.linear import Linear, TransposedLinear
from fa_runner.layers.recurrent import ExposedRecurrence


def find_layers(
    model: nn.Module, left: Collection[str] = ()
) -> tuple[list[Layer], list[ExposedForward]]:
    """The layers that are modules, and the replacements for `forward` that some of them need.

    A GRU or an RNN whose weights are all `left` to autograd keeps its fused kernel.
    """
    layers: list[Layer] = []
    exposures: list[ExposedForward] = []
    for name, module in model.named_modules():
        if layer := _layer(name, module):
            layers.append(layer)
        elif exposure := _exposure(name, module):
            if exposure.layers and all(not ly.native and ly.name in left for ly in exposure.layers):
                continue
            exposures.append(exposure)
            layers += exposure.layers
    return layers, exposures


def _behaves_as(module: nn.Module, *types: type[nn.Module]) -> bool:
    """A subclass that changes the arithmetic is not the layer that it inherits from."""
    return "forward" not in vars(module) and any(
        isinstance(module, known)
        and all(
            getattr(type(module), method, None) is getattr(known, method, None)
            for method in ("forward", "_conv_forward")
        )
        for known in types
    )


def _exposure(name: str, module: nn.Module) -> ExposedForward | None:
    exposures: dict[type[nn.Module], type[ExposedForward]] = {
        nn.MultiheadAttention: ExposedAttention,
        **dict.fromkeys((nn.LSTM, nn.GRU, nn.RNN), ExposedRecurrence),
        **dict.fromkeys((nn.LSTMCell, nn.GRUCell, nn.RNNCell), ExposedCell),
    }
    for known, kind in exposures.items():
        if isinstance(module, known) and "forward" not in vars(module):
            exposure = kind(name, module)
            exposure.overridden = not _behaves_as(module, known)
            for layer in exposure.layers:
                layer.native &= not exposure.overridden
            return exposure
    return None


def _layer(name: str, module: nn.Module) -> Layer | None:
    """A weight that is computed (weight norm, pruning) is left for the dry run to find."""
    for known, description in REGISTERED.items():
        if _behaves_as(module, known):
            layer = CustomLayer(name, module, description)
            return layer if is_parameter(module, description.weight) else None
    if not is_parameter(module, "weight"):
        return None
    if _behaves_as(module, nn.Linear):
        return Linear(name, module)
    if _behaves_as(module, nn.Conv1d, nn.Conv2d, nn.Conv3d):
        return Conv(name, module)
    if _behaves_as(module, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d):
        return ConvTranspose(name, module)
    if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return TransposedLinear(name, module)
    return None
