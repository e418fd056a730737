"""Finding the layers of a model."""

from collections.abc import Collection

from torch import nn

from fa_runner.layers import kinds
from fa_runner.layers.adapted import ADAPTED, Adapted, has_plain_adapter
from fa_runner.layers.base import Layer
from fa_runner.layers.fused.attention import UnfusedAttention
from fa_runner.layers.fused.recurrent import UnfusedCell, UnfusedRecurrence
from fa_runner.layers.fused.unfuse import UnfusedForward, is_parameter


def find_layers(
    model: nn.Module, left: Collection[str] = ()
) -> tuple[list[Layer], list[UnfusedForward]]:
    """The layers that are modules, and the replacements for `forward` that some of them need.

    A GRU or an RNN whose weights are all `left` to autograd keeps its fused kernel.
    """
    layers: list[Layer] = []
    unfused_modules: list[UnfusedForward] = []
    inside_adapted: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module in inside_adapted:
            continue
        if layer := _layer(name, module):
            layers.append(layer)
            if isinstance(layer, Adapted):
                inside_adapted.update(module.modules())
        elif unfused := _unfused(name, module):
            if unfused.layers and all(not ly.native and ly.name in left for ly in unfused.layers):
                continue
            unfused_modules.append(unfused)
            layers += unfused.layers
    return layers, unfused_modules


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


def _unfused(name: str, module: nn.Module) -> UnfusedForward | None:
    unfused_modules: dict[type[nn.Module], type[UnfusedForward]] = {
        nn.MultiheadAttention: UnfusedAttention,
        **dict.fromkeys((nn.LSTM, nn.GRU, nn.RNN), UnfusedRecurrence),
        **dict.fromkeys((nn.LSTMCell, nn.GRUCell, nn.RNNCell), UnfusedCell),
    }
    for known, kind in unfused_modules.items():
        if isinstance(module, known) and "forward" not in vars(module):
            unfused = kind(name, module)
            unfused.overridden = not _behaves_as(module, known)
            for layer in unfused.layers:
                layer.native &= not unfused.overridden
            return unfused
    return None


def _layer(name: str, module: nn.Module) -> Layer | None:
    """A weight that is computed (weight norm, pruning) is left for the dry run to find."""
    for known, description in kinds.REGISTERED.items():
        if _behaves_as(module, known):
            layer = kinds.CustomLayer(name, module, description)
            return layer if is_parameter(module, description.weight) else None
    if has_plain_adapter(module):
        adapted = ADAPTED.get(type(_layer(name, module.get_submodule("base_layer"))))
        return adapted(name, module) if adapted else None
    if not is_parameter(module, "weight"):
        return None
    if _behaves_as(module, nn.Linear):
        return kinds.Linear(name, module)
    if _behaves_as(module, nn.Conv1d, nn.Conv2d, nn.Conv3d):
        return kinds.Conv(name, module)
    if _behaves_as(module, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d):
        return kinds.ConvTranspose(name, module)
    if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return kinds.TransposedLinear(name, module)
    return None
