"""Models from Hugging Face, timm and torchvision, with their weights or without.

`look_up` reads what such a model brings. Its `blueprint` is plain values, which a checkpoint keeps,
so that the model can be built again without those files. No code from the hub is ever run.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError, first_line, listing, require_choice, suggestion
from fa_runner.files import digest_of_files
from fa_runner.hub import folder_of, library, quiet_transformers
from fa_runner.models.sequential import Shape, image_shape

_SETTINGS = ("config.json", "preprocessor_config.json")
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")  # with any index of their shards
# These may name Python files, or kernels that transformers would download.
_NAMING_CODE = ("auto_map", "custom_pipelines", "_implementation")


@dataclass(frozen=True)
class Published:
    """Besides its library's own entries, a blueprint may have:

    "pixels", the `size`, `mean` and `std` of the images that the weights were trained on;
    "vocabulary", how many tokens the model knows; and "positions", how many it reads at once.
    """

    blueprint: dict[str, Any]
    weights: tuple[Path, ...] = ()
    tokenizer: str | None = None  # a folder, or a name on the hub

    @classmethod
    def of_checkpoint(cls, checkpoint: Mapping[str, Any]) -> "Published | None":
        """Without the files, which may be gone."""
        blueprint, arch = checkpoint["blueprint"], checkpoint["config"]["model"].get("arch")
        return cls(blueprint, tokenizer=arch) if blueprint else None

    @property
    def digest(self) -> str:
        settings = json.dumps(self.blueprint, sort_keys=True).encode()
        return digest_of_files(self.weights, settings)


def look_up(spec: Mapping[str, Any]) -> Published | None:
    """For a job's `model`. None unless that is one of this file's, and brings something."""
    target = str(spec.get("_target_"))
    if target == "fa_runner.models.torchvision_model":
        chosen = spec.get("weights") or ("DEFAULT" if spec.get("pretrained") else None)
        return _in_torchvision(spec["arch"], chosen) if chosen else None
    find = {"fa_runner.models.hf": _in_transformers, "fa_runner.models.timm": _in_timm}.get(target)
    return find(spec["arch"], spec.get("pretrained", True)) if find else None


def _weights_of(name: str) -> tuple[Path, ...]:
    for pattern in _WEIGHTS:
        if files := sorted(folder_of("model.arch", name, [*_SETTINGS, pattern]).glob(pattern)):
            return tuple(files)
    raise SetupError(f"model.arch={name} has no model.safetensors. Try model.pretrained=false.")


def _settings_of(name: str) -> list[dict[str, Any]]:
    """One for each of `_SETTINGS`, which is empty if that file is missing."""
    paths = [folder_of("model.arch", name, _SETTINGS) / file for file in _SETTINGS]
    if not paths[0].is_file():
        raise SetupError(f"model.arch={name} has no config.json.")
    try:
        return [json.loads(p.read_bytes(), object_hook=_safe) if p.exists() else {} for p in paths]
    except ValueError as error:
        raise SetupError(f"model.arch={name} has a damaged JSON file: {error}.") from None


def _safe(entries: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in entries.items() if not any(word in k for word in _NAMING_CODE)}


def _pixels(size: Any, mean: Any, deviation: Any) -> dict[str, Any]:
    sides = [size] * 2 if isinstance(size, int) else list(size)
    return {"size": sides, "mean": list(mean), "std": list(deviation)}


def _in_transformers(arch: str, pretrained: bool) -> Published:
    with quiet_transformers() as transformers:
        given, images = _settings_of(arch)
        if "pretrained_cfg" in given:
            raise SetupError(f"model.arch={arch} is one of timm's models. Use model=timm.")
        if given.get("model_type") not in transformers.CONFIG_MAPPING:
            raise SetupError(
                f"transformers has no code for the type '{given.get('model_type')}' of "
                f"model.arch={arch}, and a model's own code is never run."
            )
        if given.get("quantization_config"):
            raise SetupError(f"model.arch={arch} is quantised. Use its weights in floating point.")
        config = transformers.AutoConfig.for_model(**given)
    blueprint = {"config": given, "vocabulary": getattr(config, "vocab_size", None)}
    blueprint["positions"] = getattr(config, "max_position_embeddings", None)
    if pretrained and "image_mean" in images:
        size = images.get("crop_size") or images["size"]
        if isinstance(size, dict):
            size = size.get("shortest_edge") or (size["height"], size["width"])
        scaling = images["image_mean"], images["image_std"]
        scaling = scaling if images.get("do_normalize", True) else ([0] * 3, [1] * 3)
        blueprint["pixels"] = _pixels(size, *scaling)
    return Published(blueprint, _weights_of(arch) if pretrained else (), arch)


def hf(
    input_shape: Shape,
    outputs: int,
    *,
    published: Published,
    arch: str,
    pretrained: bool = True,
    vocabulary: int | None = None,
    per_position: bool = False,
    **options: Any,
) -> nn.Module:
    """`options` replace entries of the model's config."""
    kind = "SequenceClassification" if vocabulary else "ImageClassification"
    if per_position:
        kind = "CausalLM" if outputs == vocabulary else "TokenClassification"
    if bool(vocabulary) != bool(published.blueprint["vocabulary"]):
        raise SetupError(
            f"{arch} reads images, and this data is tokens."
            if vocabulary
            else f"{arch} reads tokens. Use dataset=text, a table's dataset.text_column, or an "
            "archive of tokens."
        )
    with quiet_transformers() as transformers:
        config = transformers.AutoConfig.for_model(**published.blueprint["config"])
        for key, value in options.items():
            if not hasattr(config, key):
                raise SetupError(f"Unknown option model.{key}. {suggestion(key, vars(config))}")
            setattr(config, key, value)
        _fit_config(config, kind, input_shape, outputs, pretrained)
        auto = getattr(transformers, f"AutoModelFor{kind}")
        try:
            model = _loaded(auto, config, published, arch)
        except ValueError as error:
            if "Unrecognized configuration" not in str(error):
                raise
            raise SetupError(
                f"transformers has no {auto.__name__} for {arch}, and this data needs that."
            ) from None
        if vocabulary and vocabulary > config.vocab_size:
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
    if kind == "CausalLM" and not model.device.type == "meta" and _sees_ahead(model):
        raise SetupError(
            f"{arch} reads a text in both directions, so it would see the token that it is to "
            "predict. Use a causal model, such as distilbert/distilgpt2."
        )
    return model.float()


def _fit_config(config: Any, kind: str, shape: Shape, outputs: int, pretrained: bool) -> None:
    config.use_cache, config.return_dict, config.dtype = False, True, torch.float32
    if kind != "CausalLM":
        config.num_labels = outputs
    if kind == "ImageClassification":
        channels, rows, columns = image_shape(shape, "This model")
        if not pretrained:
            config.num_channels = channels
            config.image_size = rows if rows == columns else [rows, columns]
    elif getattr(config, "pad_token_id", None) is None and kind != "CausalLM":
        # A decoder answers at its last token that is not this one.
        ends = getattr(config, "eos_token_id", None)
        config.pad_token_id = ends if isinstance(ends, int) and ends < config.vocab_size else 0


def _loaded(auto: Any, config: Any, published: Published, arch: str) -> Any:
    if not published.weights:
        return auto.from_config(config, trust_remote_code=False)
    model, found = auto.from_pretrained(
        published.weights[0].parent,
        config=config,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    resized = (key if isinstance(key, str) else key[0] for key in found["mismatched_keys"])
    inside = f"{model.base_model_prefix}."
    afresh = [key for key in (*found["missing_keys"], *resized) if key.startswith(inside)]
    if lacking := sorted(key for key in afresh if ".pooler." not in key):
        raise SetupError(f"The weights of {arch} have nothing that fits {listing(lacking)}.")
    return model


@torch.no_grad()
def _sees_ahead(model: Any) -> bool:
    tokens = torch.tensor([[2, 3], [2, 4]])
    first, second = model.eval()(tokens).logits[:, 0]
    return bool((first - second).norm() > 1e-5 * first.norm())


def _in_timm(arch: str, pretrained: bool) -> Published:
    timm, name = library("timm", "timm"), arch.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if "/" not in name and not Path(name).is_dir():
        if not timm.is_model(name):
            hint = suggestion(name.partition(".")[0], timm.list_models())
            raise SetupError(f"timm has no model.arch={name}. {hint}")
        if not pretrained:
            return Published({"architecture": name.partition(".")[0]})
        known = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        if not known or ("." in name and name not in known):
            hint = suggestion(name, known) if known else "Set model.pretrained=false."
            raise SetupError(f"timm has no weights for model.arch={name}. {hint}")
        name = timm.get_pretrained_cfg(name).hf_hub_id or name
    given = _settings_of(name)[0]
    if not timm.is_model(given.get("architecture", "")) or "pretrained_cfg" not in given:
        raise SetupError(f"model.arch={arch} is no model that this timm knows. Try model=hf.")
    blueprint = {key: it for key, it in given.items() if key in ("architecture", "model_args")}
    if not pretrained:
        return Published(blueprint)
    own = given["pretrained_cfg"] | {k: v for k, v in given.items() if k == "num_classes"}
    blueprint["pixels"] = _pixels(own["input_size"][1:], own["mean"], own["std"])
    kept = ("input_size", "fixed_input_size", "num_classes", "first_conv", "classifier")
    blueprint["settings"] = {key: own[key] for key in (*kept, "label_offset") if key in own}
    return Published(blueprint, _weights_of(name))


def timm(
    input_shape: Shape,
    outputs: int,
    *,
    published: Published,
    arch: str,
    pretrained: bool = True,
    **options: Any,
) -> nn.Module:
    """`options` go to `timm.create_model`."""
    models, blueprint = library("timm", "timm"), published.blueprint
    channels, *size = image_shape(input_shape, "A timm model")
    name, settings = blueprint["architecture"], blueprint.get("settings")
    if published.weights:
        settings = blueprint["settings"] | {"file": str(published.weights[0])}
    usual = models.get_pretrained_cfg(name)
    if usual and usual.fixed_input_size and tuple(size) != usual.input_size[1:]:
        options.setdefault("img_size", size[0] if size[0] == size[1] else tuple(size))
    return models.create_model(
        name,
        pretrained=bool(published.weights),
        pretrained_cfg=settings,
        **blueprint.get("model_args", {})
        | {"num_classes": outputs, "in_chans": channels}
        | options,
    )


def _in_torchvision(arch: str, chosen: str) -> Published:
    from torchvision import models

    require_choice("model.arch", arch, models.list_models(models))
    known = models.get_model_weights(arch).__members__
    require_choice("model.weights", chosen := chosen.rpartition(".")[2], known)
    weights = known[chosen]
    file = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(weights.url).path).name)
    try:
        if not file.exists():
            weights.get_state_dict(check_hash=True)
    except OSError as error:
        raise SetupError(
            f"Cannot download {weights.url} ({first_line(error)}). Connect, or save it as {file}."
        ) from None
    transform = weights.transforms()
    pixels = _pixels(transform.crop_size[0], transform.mean, transform.std)
    return Published({"name": weights.name, "pixels": pixels}, (file,))


def torchvision_model(
    input_shape: Shape,
    outputs: int,
    *,
    arch: str,
    pretrained: bool = False,
    weights: str | None = None,
    published: Published | None = None,
    **options: Any,
) -> nn.Module:
    """`weights` names another set than the one that `pretrained` takes."""
    from torchvision import models

    require_choice("model.arch", arch, models.list_models(models))
    channels, side, _ = image_shape(input_shape, "A torchvision model")
    if arch.startswith("vit_"):
        options.setdefault("image_size", side)
    if arch in ("googlenet", "inception_v3"):
        usual = {"aux_logits": False, "init_weights": True, "transform_input": bool(published)}
        options = usual | options
    model = models.get_model(arch, num_classes=outputs, **options)
    if published and published.weights:
        trained = models.get_model(arch, weights=published.blueprint["name"]).state_dict()
        own = model.state_dict()
        misfits = [key for key, value in own.items() if value.shape != trained[key].shape]
        if len(misfits) > 2 * (outputs != 1000):  # the output layer's weight and bias
            raise SetupError(f"The weights of {arch} do not fit {misfits[0]} at this image size.")
        model.load_state_dict({key: own[key] if key in misfits else trained[key] for key in own})
    if channels == 1:
        model.register_forward_pre_hook(_grey_as_colour)
    return model


def _grey_as_colour(module: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0].expand(-1, 3, -1, -1)
