"""Finding the layers of a model."""

from torch import nn

from fa_runner.layers.attention import ExposedAttention
from fa_runner.layers.base import Layer
from fa_runner.layers.conv import Conv, ConvTranspose
from fa_runner.layers.custom import REGISTERED, CustomLayer
from fa_runner.layers.exposed import ExposedForward
from fa_runner.layers.linear import Linear, TransposedLinear
from fa_runner.layers.recurrent import ExposedLSTM, ExposedLSTMCell


def find_layers(model: nn.Module) -> tuple[list[Layer], list[ExposedForward]]:
    """Every layer, and the replacements for `forward` that some need before hooks can see them."""
    layers: list[Layer] = []
    exposures: list[ExposedForward] = []
    for name, module in model.named_modules():
        if exposure := _exposure(name, module):
            exposures.append(exposure)
            layers += exposure.layers
        elif layer := _layer(name, module):
            layers.append(layer)
    # A weight that is computed (weight norm, pruning) is left for the dry run to report.
    return [layer for layer in layers if isinstance(layer.weight, nn.Parameter)], exposures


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
        nn.LSTM: ExposedLSTM,
        nn.LSTMCell: ExposedLSTMCell,
    }
    for known, exposure in exposures.items():
        if _behaves_as(module, known):
            return exposure(name, module)
    return None


def _layer(name: str, module: nn.Module) -> Layer | None:
    for known, description in REGISTERED.items():
        if _behaves_as(module, known):
            return CustomLayer(name, module, description)
    if _behaves_as(module, nn.Linear):
        return Linear(name, module)
    if _behaves_as(module, nn.Conv1d, nn.Conv2d, nn.Conv3d):
        return Conv(name, module)
    if _behaves_as(module, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d):
        return ConvTranspose(name, module)
    if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return TransposedLinear(name, module)
    return None
