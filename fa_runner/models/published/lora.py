"""Low-rank adapters from peft: which layers get one, and putting them into a model."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn

from fa_runner.errors import SetupError, listing
from fa_runner.hub import library
from fa_runner.options import Text, declared

KEYS = ("lora", "lora_targets")
_LIBRARIES = ("fa_runner.models.hf", "fa_runner.models.timm", "fa_runner.models.torchvision_model")
# What the libraries call the layers that give attention its queries and values, alone or fused.
_QUERIES_AND_VALUES = frozenset(
    {"q", "query", "q_proj", "q_lin", "query_proj", "q_b_proj", "to_q"}
    | {"v", "value", "v_proj", "v_lin", "value_proj", "kv", "kv_b_proj", "to_v", "to_kv"}
    | {"qkv", "qkv_proj", "query_key_value", "c_attn", "Wqkv", "to_qkv"}
)
_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d
# peft's modules hold each adapter under a name, which its files leave out.
_FACTOR = re.compile(r"\.(lora_[AB])(\.default)?\.weight$")


@dataclass(frozen=True)
class Request:
    """A job's `model.lora` and `model.lora_targets`."""

    lora: Annotated[int, Field(ge=1, le=4096)] | None = None
    lora_targets: Annotated[Sequence[Text], Field(min_length=1)] | Text | None = None

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> "Request":
        if not is_offered(spec):
            return cls()
        given = {key: spec.get(key) for key in KEYS}
        for key, value in given.items():
            declared(cls)[key].check(f"model.{key}", value)
        request = cls(**given)
        if request.lora:
            library("peft", "peft")
        elif request.lora_targets:
            raise SetupError("model.lora_targets needs a rank, as in model.lora=8.")
        return request

    @property
    def names(self) -> list[str]:
        targets = self.lora_targets or []
        return [targets] if isinstance(targets, str) else list(targets)


def is_offered(spec: Mapping[str, Any]) -> bool:
    """A user's own model may have options of the same names."""
    return spec.get("_target_") in _LIBRARIES


def choose_targets(model: nn.Module, names: Sequence[str], whole: Sequence[str]) -> list[str]:
    """The layers whose names end in one of `names`, or else the usual ones.

    The layers in `whole` are trained or kept as they are, so they get no adapter.
    """
    layers = {name: layer for name, layer in adaptable(model) if name not in whole}
    endings = dict.fromkeys(_ending(name) for name in layers)
    there_are = f"Its layers' names end in {listing(endings, most=30)}."
    for wanted in names:
        if not any(_ends_in(name, wanted) for name in layers):
            raise SetupError(
                f"model.lora_targets: '{wanted}' names no hidden layer that can take an adapter. "
                f"{there_are}"
            )
    if names:
        return [name for name in layers if any(_ends_in(name, wanted) for wanted in names)]
    if attention := [name for name in layers if _ending(name) in _QUERIES_AND_VALUES]:
        return attention
    convolutions = [name for name, layer in layers.items() if isinstance(layer, _CONVOLUTIONS)]
    if len(convolutions) > 1:  # one alone cuts an image into patches
        return convolutions
    raise SetupError(
        "The model has neither convolutions, nor queries and values that are layers of their own. "
        f"Say which layers get an adapter with model.lora_targets=[...]. {there_are}"
    )


def adaptable(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The layers that compute W x + b when called. peft cannot merge a grouped convolution."""
    # These apply their layers' weights themselves, so an adapter would never run.
    bypassed = {
        layer
        for module in model.modules()
        if isinstance(module, nn.MultiheadAttention) or _is_torchvisions_swin_attention(module)
        for layer in module.children()
    }
    plain = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    for name, module in model.named_modules():
        is_plain = any(type(module).forward is kind.forward for kind in plain)
        is_whole = getattr(module, "groups", 1) == 1 and module not in bypassed
        if (is_plain or _is_transposed(module)) and is_whole:
            yield name, module


def _is_torchvisions_swin_attention(module: nn.Module) -> bool:
    return type(module).__name__.startswith("ShiftedWindowAttention")


def _is_transposed(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"  # GPT-2's


def _ending(name: str) -> str:
    """The shortest end of a name that is more than numbers."""
    parts = name.split(".")
    words = [index for index, part in enumerate(parts) if not part.isdigit()]
    return ".".join(parts[words[-1] if words else 0 :])


def _ends_in(name: str, ending: str) -> bool:
    return name == ending or name.endswith(f".{ending}")


def new_config(model: nn.Module, targets: Sequence[str], **sizes: Any) -> dict[str, Any]:
    """The arguments of peft's `LoraConfig`."""
    # peft takes each target for the end of a name, so that `conv1` is also `layer1.0.conv1`.
    others = (name for name, _ in model.named_modules() if name not in targets)
    namesakes = [name for name in others if any(_ends_in(name, target) for target in targets)]
    return {
        **sizes,
        "lora_dropout": 0.0,
        "target_modules": list(targets),
        "exclude_modules": namesakes or None,
        "fan_in_fan_out": any(_is_transposed(model.get_submodule(name)) for name in targets),
    }


def as_peft_finds(model: nn.Module, names: Sequence[str]) -> list[str]:
    """The modules that `modules_to_save` stands for: `classifier` is also `pre_classifier`."""
    return [name for name, _ in model.named_modules() if name.endswith(tuple(names))]


def inject(
    model: nn.Module, config: Mapping[str, Any], factors: Mapping[str, Tensor] | None = None
) -> None:
    """Puts the adapters in, new or with these `factors`, and freezes all else.

    The model keeps its class.
    """
    peft = library("peft", "peft")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for each layer
        peft.inject_adapter_in_model(peft.LoraConfig(**config), model)
    if factors is None:
        return
    own = factors_in(model.state_dict())
    for key, factor in own.items():
        if key not in factors or factors[key].shape != factor.shape:
            raise SetupError(f"The adapter has no {key} of the shape {tuple(factor.shape)}.")
        factor.copy_(factors[key])


def merge(model: Any, config: Mapping[str, Any], factors: Mapping[str, Tensor]) -> None:
    """Adds a trained adapter to the weights. The model keeps its own layers."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    inject(model, config, factors)
    for name in config["target_modules"]:
        layer = model.get_submodule(name)
        layer.merge()
        model.set_submodule(name, layer.base_layer)
    del model.peft_config
    for parameter in trained:
        parameter.requires_grad_(True)


def is_factor(key: str) -> bool:
    """Whether this key of a state dict is that of an A or a B."""
    return bool(_FACTOR.search(key))


def factors_in(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each A and B, under the name that it has in peft's files."""
    return {_FACTOR.sub(r".\1.weight", key): it for key, it in state.items() if is_factor(key)}


def without_adapters(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state dict of the model into which they were put."""
    return {key.replace(".base_layer.", "."): it for key, it in state.items() if not is_factor(key)}
