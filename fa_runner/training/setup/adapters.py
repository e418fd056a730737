"""Giving a run's model its low-rank adapters, and deciding what is trained beside them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.config import instantiate
from fa_runner.data.splits import Data
from fa_runner.errors import SetupError, listing
from fa_runner.models.published import Published, heads, label_rows, lora
from fa_runner.models.published.adapter_folder import AdapterFolder
from fa_runner.schema import Settings, is_untrained
from fa_runner.streams import separate_streams
from fa_runner.training.setup.init_from import StartingPoint
from fa_runner.training.setup.model import lr_scales, takes_output_lr


@dataclass(frozen=True)
class _Earlier:
    """An adapter that the run starts from. Its whole layers are in the model already."""

    config: dict[str, Any]
    factors: dict[str, Tensor]
    whole: list[str]


def trains_no_hidden_layer(config: Mapping[str, Any]) -> bool:
    """Then the model gets no adapter."""
    mode = config["mode"]
    freezes = getattr(instantiate.locate("mode", mode), "freezes", False)
    return is_untrained(config) or (freezes and not (mode.get("layers") or mode.get("backprop")))


def add_adapters(
    model: nn.Module,
    settings: Settings,
    data: Data,
    published: Published | None,
    start: StartingPoint | None,
) -> tuple[dict[str, Any] | None, list[str]]:
    """What a checkpoint keeps of them, or None if the model gets none; and notes for the user.

    An earlier adapter is trained on under `model.lora`, and is otherwise added to the weights.
    """
    request = lora.Request.of(settings.plain["model"])
    earlier = None
    notes: list[str] = []
    if start:
        earlier = _of_run(model, start, data)
    elif published and published.adapter:
        earlier, notes = _of_folder(model, published.adapter, data)
    if not request.lora or trains_no_hidden_layer(settings.plain):
        if request.names:  # a mistake in them is refused under every rule of a sweep
            lora.choose_targets(model, request.names, whole=list(heads.output_layers(model)))
        if earlier:
            with separate_streams(torch.device("cpu"), settings.seed, "adapters"):
                lora.merge(model, earlier.config, earlier.factors)
        return None, notes

    output = list(heads.output_layers(model))
    trained = _trained_whole(model, settings, start, earlier)
    if earlier:
        _require_same(model, request, earlier.config, [*output, *trained])
        config = earlier.config
    else:
        targets = lora.choose_targets(model, request.names, whole=[*output, *trained])
        config = lora.new_config(model, targets, r=request.lora, lora_alpha=2 * request.lora)
    with separate_streams(torch.device("cpu"), settings.seed, "adapters"):
        lora.inject(model, config, earlier.factors if earlier else None)
    for name in trained:
        for parameter in model.get_submodule(name).parameters(recurse=False):
            parameter.requires_grad_(True)
    _freeze_unmoved_factors(model, settings, output)

    saved = _saved_whole(model, trained, data)
    obstacle = _obstacle_to_saving(model, saved, data, published, start)
    if obstacle:
        notes.append(f"The run's folder gets no adapter for peft, because {obstacle}.")
    return {"config": config, "trained": trained, "saved": None if obstacle else saved}, notes


def _freeze_unmoved_factors(model: nn.Module, settings: Settings, output: list[str]) -> None:
    """Those whose `lr_scale` is 0. MeZO would still perturb them, which adds only noise."""
    named = dict(model.named_parameters(remove_duplicate=False))
    of_output = [name for name in named if name.rpartition(".")[0] in output]
    for name, scale in lr_scales(settings, named, of_output).items():
        if scale == 0 and lora.is_factor(name):
            named[name].requires_grad_(False)


def _trained_whole(
    model: nn.Module, settings: Settings, start: StartingPoint | None, earlier: _Earlier | None
) -> list[str]:
    """The layers that are new, or that an earlier adapter has trained whole."""
    output = list(heads.output_layers(model))
    new = [] if start else getattr(model, "new_layers", [])
    names = [name for name in new if name not in output]
    freezes = getattr(instantiate.locate("mode", settings.plain["mode"]), "freezes", False)
    if freezes or heads.has_new_output(model) or takes_output_lr(settings, is_new=False):
        names += output
    return list(dict.fromkeys([*names, *(earlier.whole if earlier else ())]))


def _saved_whole(model: nn.Module, trained: list[str], data: Data) -> list[str]:
    """peft's `modules_to_save`."""
    output = heads.output_layers(model)
    if "prompt" in data.encoding:  # the label words' rows are saved as an adapter
        return lora.as_peft_finds(model, [name for name in trained if name not in output])
    # A classifier's output layer may be frozen, and still have only some of its published rows.
    return lora.as_peft_finds(model, trained if data.predicts_tokens else [*trained, *output])


def _is_language_model(data: Data) -> bool:
    return data.predicts_tokens or "prompt" in data.encoding


def _require_same(
    model: nn.Module, request: lora.Request, config: Mapping[str, Any], whole: list[str]
) -> None:
    targets = config["target_modules"]
    asked = lora.choose_targets(model, request.names, whole) if request.names else targets
    if request.lora != config["r"] or set(asked) != set(targets):
        raise SetupError(
            f"The adapter that this run starts from has rank {config['r']}, in {listing(targets)}. "
            f"Train it on with model.lora={config['r']} and no other model.lora_targets, or add it "
            "to the weights with model.lora=null."
        )


def _obstacle_to_saving(
    model: nn.Module,
    saved: list[str],
    data: Data,
    published: Published | None,
    start: StartingPoint | None,
) -> str | None:
    """peft can give the run's model only as the published one, with adapters and whole layers."""
    if not (published and published.weights):
        return "the model has no published weights that it could be added to"
    if start and (start.checkpoint.get("adapters") or {}).get("saved") is None:
        return "the weights of init_from are not the published ones"
    known = published.blueprint.get("vocabulary")
    if known and (data.vocabulary or 0) > known:
        return "the model has rows for more tokens than the published one"
    if _is_language_model(data) and not set(saved).isdisjoint(heads.output_layers(model)):
        return "the language model's own output layer is trained"
    for name in saved:
        if any(map(lora.is_factor, model.get_submodule(name).state_dict(prefix=f"{name}."))):
            return f"peft would take '{name}', which has an adapter, for a layer to keep whole"
    return None


def _of_run(model: nn.Module, start: StartingPoint, data: Data) -> _Earlier | None:
    adapters = start.checkpoint.get("adapters")
    if not adapters:
        return None
    factors = lora.factors_in(start.checkpoint["best_model"])
    # Whether the label words' rows learn is for this run's `output_lr` to say.
    rows = heads.output_layers(model) if "prompt" in data.encoding else ()
    whole = [name for name in adapters["trained"] if name not in rows]
    return _Earlier(adapters["config"], factors, whole)


def _of_folder(model: nn.Module, folder: AdapterFolder, data: Data) -> tuple[_Earlier, list[str]]:
    """Loads the layers that it has whole. Also gives notes for the user."""
    tensors = folder.tensors()
    notes = []
    if name := folder.record.get("label_rows"):
        tensors, rows = label_rows.split_off(tensors, name)
        if prompt := data.encoding.get("prompt"):
            label_rows.add_to(model, name, rows, prompt["tokens"])
        else:
            notes.append("The adapter's rows for its label words need a prompt, and are left out.")
    factors = lora.factors_in(tensors)
    targets = list(dict.fromkeys(key.rsplit(".", 2)[0] for key in factors))
    layers = dict(lora.adaptable(model)).keys() - heads.output_layers(model).keys()
    if not targets or not layers.issuperset(targets):
        others = [name for name in targets if name not in layers] or list(tensors)
        raise SetupError(
            f"The adapter in {folder.path} is for {listing(others)}, and this model has no such "
            "hidden layer that can take one."
        )
    whole = {key: tensor for key, tensor in tensors.items() if key not in factors}
    notes += _leave_out_other_head(model, whole)
    names = list(dict.fromkeys(key.rpartition(".")[0] for key in whole))
    if not _is_language_model(data):
        notes += _take_output(model, whole, folder, data)
    _load_whole(model, whole, folder)
    return _Earlier(lora.new_config(model, targets, **folder.sizes), factors, names), notes


def _leave_out_other_head(model: nn.Module, whole: dict[str, Tensor]) -> list[str]:
    """transformers has a head for each task, around the same base model."""
    if not (prefix := getattr(model, "base_model_prefix", None)):
        return []
    own = model.state_dict()
    of_head = (key for key in whole if not key.startswith(f"{prefix}.") or ".pooler." in key)
    others = [key for key in of_head if key not in own]
    for key in others:
        del whole[key]
    return (
        [f"The adapter's {listing(others)} are for another task, and left out."] if others else []
    )


def _take_output(
    model: nn.Module, whole: dict[str, Tensor], folder: AdapterFolder, data: Data
) -> list[str]:
    """Its output layer keeps its classes by their names, as a published one does."""
    output = heads.output_layers(model)
    keys = [key for key in whole if key.rpartition(".")[0] in output]
    if not keys:
        return []
    rows = folder.output_rows(data.classes, data.outputs, data.fingerprint)
    if rows is None:
        for key in keys:
            del whole[key]
        heads.reset_output(model)
        known = listing(folder.classes or ["other targets"])
        return [f"The adapter's output layer is for {known}, so the output layer starts afresh."]
    for key in keys:
        whole[key] = whole[key][rows]
    heads.mark_output(model, is_new=False)
    return []


def _load_whole(model: nn.Module, whole: Mapping[str, Tensor], folder: AdapterFolder) -> None:
    own = model.state_dict(keep_vars=True)
    uses = Counter(own.values())
    for key, tensor in whole.items():
        if key not in own or own[key].shape != tensor.shape:
            raise SetupError(f"The adapter in {folder.path} has a {key} that fits no weight here.")
        if uses[own[key]] > 1:
            raise SetupError(
                f"The adapter in {folder.path} has its own {key}, which this model shares between "
                "layers. Merge it with peft's merge_and_unload(), and give the saved model."
            )
    model.load_state_dict(whole, strict=False)
