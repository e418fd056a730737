"""Building the model that the settings name."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.config import instantiate
from fa_runner.config.settings import Settings
from fa_runner.errors import SetupError
from fa_runner.streams import seed_global_streams


def sizes_in(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """What a model is told of the data, from what a checkpoint holds."""
    keys = ("input_shape", "outputs", "vocabulary", "per_position")
    return {key: recipe[key] for key in keys if recipe.get(key)}


def build_model(
    settings: Settings, input_shape: tuple[int, ...], outputs: int, **sequence: Any
) -> nn.Module:
    seed_global_streams(settings.seed, "weights")
    model = _built(settings, input_shape, outputs, **sequence)
    if not isinstance(model, nn.Module):
        raise SetupError(f"model._target_ gave a {type(model).__name__}, not an nn.Module.")
    choose_layout(model, may_call_view=not _is_ours(settings), pays=channels_last_pays(settings))
    return model


def weightless_model(settings: Settings, **sizes: Any) -> nn.Module | None:
    """With no memory behind it, to be measured. A model that cannot be built so is not limited."""
    model, count, limit = None, 0, settings.limits.parameters
    with contextlib.suppress(Exception), torch.device("meta"):
        built = _built(settings, **sizes)
        model, count = built, sum(parameter.numel() for parameter in built.parameters())
    if count > limit:
        raise SetupError(
            f"The model has {count:,} parameters. Make it smaller, or raise limits.parameters "
            f"from {limit:,.0f}."
        )
    return model


def _built(settings: Settings, input_shape: tuple[int, ...], outputs: int, **sequence: Any) -> Any:
    spec = settings.plain["model"]
    build = instantiate.locate("model", spec)
    sizes = instantiate.accepted(build, input_shape=input_shape, outputs=outputs, **sequence)
    if _is_ours(settings) and not sequence.keys() <= sizes.keys():
        raise SetupError(
            "Tokens, and a target for each position, need model=transformer, model=lstm or "
            "model=gru. If an archive's numbers are features and amounts, set "
            "dataset.task=regression."
        )
    return instantiate.call("model", build, **(sizes | instantiate.options_of(spec)))


def _is_ours(settings: Settings) -> bool:
    return str(settings.plain["model"].get("_target_")).startswith("fa_runner.")


def channels_last_pays(settings: Settings) -> bool:
    """cuDNN gains from it on tensor cores, which float32 does not use."""
    on_gpu = settings.device != "cpu" and torch.cuda.is_available()
    return not on_gpu or settings.precision != "fp32"


def choose_layout(model: nn.Module, *, may_call_view: bool, pays: bool = True) -> None:
    """Channels-last, where it pays and is safe."""
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    if may_call_view or (convolutions and not pays) or any(map(_corrupts_memory, convolutions)):
        model.register_forward_pre_hook(_in_default_layout)
        return
    for convolution in convolutions:
        convolution.to(memory_format=torch.channels_last)


def _corrupts_memory(convolution: nn.Conv2d) -> bool:
    """In channels-last, the CPU backward pass of such a layer can crash (torch 2.14)."""
    narrow = convolution.in_channels // convolution.groups < 16
    return narrow and convolution.kernel_size == (1, 1) and max(convolution.stride) > 1


def _in_default_layout(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not args or not isinstance(args[0], Tensor) or args[0].ndim != 4:
        return None
    # `contiguous()` would leave a grey image with strides that pass for channels-last.
    return args[0].clone(memory_format=torch.contiguous_format), *args[1:]
