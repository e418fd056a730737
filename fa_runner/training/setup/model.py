"""Building the model that the settings name, in a suitable memory layout, and its optimizer."""

import contextlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.config import instantiate
from fa_runner.config.rates import spoils_pretrained
from fa_runner.errors import SetupError, suggestion
from fa_runner.hooks.attached import AttachedRule
from fa_runner.layers.adapted import Adapted
from fa_runner.models import calling
from fa_runner.models.published import Published, lora
from fa_runner.models.published.heads import has_new_output
from fa_runner.schema import Settings
from fa_runner.store.format import flatten, output_factor
from fa_runner.streams import seed_global_streams


def build_model(
    settings: Settings,
    recipe: Mapping[str, Any],
    published: Published | None = None,
    on_gpu: bool = False,
) -> nn.Module:
    """`recipe` is what a checkpoint holds of the data. Only `published` brings any weights."""
    seed_global_streams(settings.seed, "weights", host_only=not on_gpu)
    model = _built(settings, recipe, published)
    if adapters := recipe.get("adapters"):
        lora.inject(model, adapters["config"])
    may_call_view = not _is_ours(settings) or _is_from_transformers(settings)
    # cuDNN gains from channels-last on tensor cores, which float32 does not use.
    pays = not on_gpu or settings.precision != "fp32"
    choose_layout(model, may_call_view=may_call_view, pays=pays)
    return model


def give_logits(model: nn.Module, settings: Settings, outputs: int) -> None:
    """From now on it returns them alone, as rules and tasks need."""
    if not _is_ours(settings) or _is_from_transformers(settings):
        calling.give_logits(model, outputs)


def weightless_model(settings: Settings, recipe: Mapping[str, Any]) -> nn.Module | None:
    """The model on the meta device, for measuring its size. None if it cannot be built there."""
    model = None
    count = 0
    limit = settings.limits.parameters
    # A builder that loads weights would warn of each one that it has no memory to go into.
    with contextlib.suppress(Exception), torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        built = _built(settings, recipe, None)
        give_logits(built, settings, recipe["outputs"])
        model = built
        count = sum(parameter.numel() for parameter in built.parameters())
    if count > limit:
        raise SetupError(
            f"The model has {count:,} parameters. Make it smaller, or raise limits.parameters "
            f"from {limit:,.0f}."
        )
    return model


def _built(settings: Settings, recipe: Mapping[str, Any], published: Published | None) -> nn.Module:
    spec = settings.plain["model"]
    build = instantiate.locate("model", spec)
    sequence = {key: recipe[key] for key in ("vocabulary", "per_position") if recipe.get(key)}
    shapes = {key: recipe[key] for key in ("input_shape", "outputs")}
    told = instantiate.accepted(build, **shapes, **sequence)
    if _is_ours(settings) and not sequence.keys() <= told.keys():
        raise SetupError(
            "Tokens, and a target for each position, need model=transformer, model=lstm, model=gru "
            "or model=hf. If an archive's numbers are features and amounts, set "
            "dataset.task=regression."
        )
    if recipe.get("blueprint"):
        told["published"] = published or Published.of_checkpoint(recipe)
        told["classes"] = recipe["classes"]
        if prompt := recipe["encoding"].get("prompt"):
            told["prompt"] = prompt
    options = instantiate.options_of(spec, *(lora.KEYS if lora.is_offered(spec) else ()))
    model = instantiate.call("model", build, **(told | options))
    if not isinstance(model, nn.Module):
        raise SetupError(f"model._target_ gave a {type(model).__name__}, not an nn.Module.")
    # Texts that are given to a loaded model may differ in length, whatever it was trained on.
    if recipe.get("padded") or ("tokenizer" in recipe.get("encoding", ()) and _is_ours(settings)):
        calling.take_padding(model)
    if _is_from_transformers(settings):
        calling.take_any_image_size(model)
        if "tokenizer" in recipe["encoding"]:
            calling.take_segments(model, recipe["encoding"]["tokenizer_options"]["segments"])
    return model


def _is_from_transformers(settings: Settings) -> bool:
    return settings.plain["model"].get("_target_") == "fa_runner.models.hf"


def _is_ours(settings: Settings) -> bool:
    return str(settings.plain["model"].get("_target_")).startswith("fa_runner.")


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


def build_optimizer(
    settings: Settings, rule: AttachedRule, device: torch.device
) -> torch.optim.Optimizer:
    """A group's "lr_scale", where it has one, is its factor on each step's rate."""
    trained: list[Tensor] = [p for p in rule.model.parameters() if p.requires_grad]
    if not trained:
        raise SetupError("Every parameter is frozen, so there is nothing to train.")
    trained += rule.parameters()
    spec = settings.plain["optimizer"]
    build = instantiate.locate("optimizer", spec)
    groups: list[dict[str, Any]] = [{"params": trained}]
    if getattr(build, "orthogonalizes", False):
        hidden = _hidden_weights(rule)
        groups = [
            {"params": [p for p in trained if (p in hidden) == it], "orthogonalize": it}
            for it in (True, False)
        ]
    if factors := _factors(settings, rule) | rule.state.lr_scales:
        groups = [
            group | {"params": members, "lr_scale": factor}
            for group in groups
            for factor in sorted({1.0, *factors.values()})
            if (members := [p for p in group["params"] if factors.get(p, 1.0) == factor])
        ]
    return optimizer_for(settings, groups, device)


def optimizer_for(
    settings: Settings, groups: list[dict[str, Any]], device: torch.device
) -> torch.optim.Optimizer:
    spec = settings.plain["optimizer"]
    build = instantiate.locate("optimizer", spec)
    fused = instantiate.accepted(build, fused=True) if device.type in ("cpu", "cuda") else {}
    options = fused | instantiate.options_of(spec)
    try:
        return instantiate.call("optimizer", build, groups, lr=settings.lr, **options)
    except ValueError as error:
        raise SetupError(f"optimizer={settings.optimizer.name}: {error}") from error


def lay_out_state_as_weights(optimizer: torch.optim.Optimizer) -> None:
    """The fused kernels pair numbers by their place in memory, and only CUDA's check the strides.

    A state from a stack, or from a checkpoint of another device, may lie otherwise than its weight.
    """
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            alike = isinstance(value, Tensor) and value.shape == parameter.shape
            if alike and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _hidden_weights(rule: AttachedRule) -> set[Tensor]:
    """The hidden layers' weights, and the rule's own parameters that are stepped like them."""
    layers = (layer for layer in rule.plan.layers if layer.name not in rule.plan.output_layers)
    hidden: set[Tensor] = set()
    for layer in layers:
        weights = layer.weight_parameters()
        hidden.update(weights if isinstance(layer, Adapted) else weights[:1])
    return hidden | {own for own, weight in _stepped_alike(rule).items() if weight in hidden}


def _stepped_alike(rule: AttachedRule) -> dict[Tensor, Tensor]:
    """A Kolen-Pollack matrix has to move exactly as its weight does, and a head's copy should."""
    return rule.state.twins() | rule.state.originals()


def takes_output_lr(settings: Settings, *, is_new: bool) -> bool:
    """Whether the output layer learns at `output_lr`.

    A new one does, and so do the label words' rows. A pretrained one does where the rule's own rate
    is too low to teach it, unless LoRA has frozen it.
    """
    config = settings.plain
    has_prompt = _is_from_transformers(settings) and config["dataset"].get("prompt")
    has_low_rate = spoils_pretrained(config["mode"]) and not lora.Request.of(config["model"]).lora
    return bool(settings.output_lr and (is_new or has_prompt or has_low_rate))


def _factors(settings: Settings, rule: AttachedRule) -> dict[Tensor, float]:
    named = dict(rule.model.named_parameters(remove_duplicate=False))
    output = [name for name in named if name.rpartition(".")[0] in rule.plan.output_layers]
    factors: dict[Tensor, float] = {}
    if settings.output_lr and takes_output_lr(settings, is_new=has_new_output(rule.model)):
        factor = output_factor(settings.lr, settings.output_lr)
        factors = {named[name]: factor for name in output}
    factors |= {named[name]: scale for name, scale in lr_scales(settings, named, output).items()}
    return factors | {own: factors[w] for own, w in _stepped_alike(rule).items() if w in factors}


def lr_scales(
    settings: Settings, names: Collection[str], output: Sequence[str]
) -> dict[str, float]:
    """By parameter. Of the patterns that match, the longest wins, as in `mode.layers`."""
    scales = flatten(settings.lr_scale or {})
    found: dict[str, float] = {}
    for pattern in sorted(scales, key=len):
        matching = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if pattern == "output" and not matching:
            matching = list(output)
        if not matching:
            known = dict.fromkeys(name.rpartition(".")[0] or name for name in names)
            raise SetupError(
                f"lr_scale: '{pattern}' names no parameter. {suggestion(pattern, known)}"
            )
        found |= dict.fromkeys(matching, float(scales[pattern]))
    return found
