"""`model=hf`."""

import copy
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fa_runner.errors import SetupError, first_line, listing, suggestion
from fa_runner.hub import quiet_transformers
from fa_runner.models.published import heads
from fa_runner.models.published.files import (
    PROCESSOR_FILES,
    Published,
    config_of,
    settings_folder,
    weights_of,
    without_code,
)
from fa_runner.models.published.prompted import answer_with_words
from fa_runner.models.sequential import Shape, image_shape

_OTHER_TASKS = ("Classification", "QuestionAnswering", "MultipleChoice")


def look_up(arch: str, pretrained: bool) -> Published:
    given = config_of(arch)
    if "pretrained_cfg" in given:
        raise SetupError(f"model.arch={arch} is one of timm's models. Use model=timm.")
    with quiet_transformers() as transformers:
        if given.get("model_type") not in transformers.CONFIG_MAPPING:
            raise SetupError(
                f"transformers has no code for the type '{given.get('model_type')}' of "
                f"model.arch={arch}, and a model's own code is never run."
            )
        if given.get("quantization_config"):
            raise SetupError(f"model.arch={arch} is quantised. Use its weights in floating point.")
        config = _config(transformers, given, {})
        blueprint: dict[str, Any] = {"config": given, "vocabulary": None, "positions": None}
        if _reads_tokens(transformers, config):
            text = config.get_text_config()
            blueprint["vocabulary"] = getattr(text, "vocab_size", None)
            blueprint["positions"] = getattr(text, "max_position_embeddings", None)
        if not pretrained:
            return Published(blueprint, tokenizer=arch)
        if _reads_images(transformers, config) and (found := _processor(transformers, arch)):
            channels = getattr(config, "num_channels", 3)
            blueprint["processor"] = found | {"channels": channels}
    classes: tuple[str, ...] = ()
    if any("Classification" in name for name in config.architectures or ()):
        names = config.id2label or {}
        classes = tuple(str(names.get(number, number)) for number in range(config.num_labels))
    return Published(blueprint, weights_of(arch), arch, classes)


def _config(transformers: Any, given: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    config = transformers.AutoConfig.for_model(**copy.deepcopy(given))
    for key, value in options.items():
        if not hasattr(config, key):
            raise SetupError(f"Unknown option model.{key}. {suggestion(key, vars(config))}")
        setattr(config, key, value)
    return config


def _reads_images(transformers: Any, config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING


def _reads_tokens(transformers: Any, config: Any) -> bool:
    return any(type(config) in mapping for mapping in _for_tokens(transformers))


def _for_tokens(transformers: Any) -> list[Any]:
    return [
        transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    ]


def _processor(transformers: Any, arch: str) -> dict[str, Any] | None:
    folder = settings_folder(arch)
    if not any((folder / name).is_file() for name in PROCESSOR_FILES):
        return None
    try:
        loaded = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        cause = first_line(error)
        cause = "its own code is never run" if "custom code" in cause else cause
        raise SetupError(f"Cannot load the image processor of {arch}: {cause}") from error
    settings = without_code(loaded.to_json_string())
    settings["image_processor_type"] = type(loaded).__name__
    return {"library": "transformers", "settings": settings}


def token_needs(published: Published, spec: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `data.tokens.Reader`, from the library's own model on the meta device."""
    ours = ("_target_", "name", "arch", "pretrained", "lora", "lora_targets")
    options = {key: value for key, value in spec.items() if key not in ours}
    return _token_needs(json.dumps([published.blueprint["config"], options]))


@functools.lru_cache(maxsize=8)
def _token_needs(arguments: str) -> dict[str, Any]:
    with quiet_transformers() as transformers, torch.device("meta"):
        config = _config(transformers, *json.loads(arguments))
        mapping = next(it for it in _for_tokens(transformers) if type(config) in it)
        model = mapping[type(config)](config)
    most = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    for name, module in model.named_modules():
        # RoBERTa and its kin count their positions from behind the number of the padding token.
        reserved = getattr(module, "padding_idx", None)
        if name.endswith(".position_embeddings") and reserved is not None:
            most = len(module.weight) - reserved - 1
    summaries = {getattr(module, "summary_type", None) for module in model.modules()}
    return {
        "most_tokens": most if most > 0 else None,
        "answers_last": not summaries.isdisjoint(["last", "cls_index"]),
        "end_token": config.eos_token_id if config.is_encoder_decoder else None,
        "language_model": _language_model(transformers, config),
    }


def _language_model(transformers: Any, config: Any) -> str | None:
    """BERT and its kin have both heads, and their config says for which they were trained."""
    if config.is_encoder_decoder:
        return None
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder:
        return "masked"
    return "causal" if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None


def hf(
    input_shape: Shape,
    outputs: int,
    *,
    published: Published,
    arch: str,
    pretrained: bool = True,
    vocabulary: int | None = None,
    per_position: bool = False,
    classes: Sequence[str] | None = None,
    prompt: Mapping[str, Any] | None = None,
    **options: Any,
) -> nn.Module:
    """`options` replace entries of the model's config."""
    kind = "SequenceClassification" if vocabulary else "ImageClassification"
    if per_position:
        kind = "CausalLM" if outputs == vocabulary else "TokenClassification"
    if prompt:
        kind = "CausalLM" if prompt["mask_token"] is None else "MaskedLM"
    with quiet_transformers() as transformers:
        config = _config(transformers, published.blueprint["config"], options)
        _require_suitable_inputs(transformers, config, arch, are_tokens=bool(vocabulary))
        _fit_config(config, kind, input_shape, pretrained)
        auto = getattr(transformers, f"AutoModelFor{kind}")
        try:
            if prompt:
                model = _for_prompt(auto, config, published, arch, prompt)
            elif kind == "CausalLM":
                model = _loaded(auto, config, published, arch)[0]
                heads.mark_output(model, is_new=False)
            else:
                model = _classifier(auto, config, published, arch, outputs, classes)
        except ValueError as error:
            if "Unrecognized configuration" not in str(error):
                raise
            raise SetupError(
                f"transformers has no {auto.__name__} for {arch}, and this data needs that."
            ) from None
        if vocabulary and vocabulary > config.get_text_config().vocab_size:
            # Trained logits may all lie far below zero, where a random row would beat them.
            model.resize_token_embeddings(vocabulary, mean_resizing=bool(published.weights))
    if kind == "CausalLM" and model.device.type != "meta" and _sees_ahead(model):
        raise SetupError(
            f"{arch} reads a text in both directions, so it would see the token that it is to "
            "predict. Use a causal model, such as distilbert/distilgpt2."
        )
    model = model.float()
    if prompt:
        answer_with_words(model, prompt, arch)
    return model


def _require_suitable_inputs(transformers: Any, config: Any, arch: str, are_tokens: bool) -> None:
    reads_tokens = _reads_tokens(transformers, config)
    reads_images = _reads_images(transformers, config)
    if are_tokens and reads_images and not reads_tokens:
        raise SetupError(f"{arch} reads images, and this data is tokens.")
    if not are_tokens and reads_tokens and not reads_images:
        raise SetupError(
            f"{arch} reads tokens. Use dataset=text, a table's dataset.text_column, or an "
            "archive of tokens."
        )


def _fit_config(config: Any, kind: str, shape: Shape, pretrained: bool) -> None:
    config.use_cache = False
    config.return_dict = True
    config.dtype = torch.float32
    if kind == "ImageClassification":
        channels, rows, columns = image_shape(shape, "This model")
        if not pretrained:
            config.num_channels = channels
            config.image_size = rows if rows == columns else [rows, columns]
    elif kind != "CausalLM":
        text = config.get_text_config()
        text.pad_token_id = _padding_token(text)


def _padding_token(config: Any) -> int:
    """A decoder answers at its last token that is not this one, so it should be no word."""
    ends = getattr(config, "eos_token_id", None)
    named = [getattr(config, "pad_token_id", None), *(ends if isinstance(ends, list) else [ends])]
    known = range(getattr(config, "vocab_size", 0))
    return next((token for token in named if token is not None and token in known), 0)


def _classifier(
    auto: Any,
    config: Any,
    published: Published,
    arch: str,
    outputs: int,
    classes: Sequence[str] | None,
) -> Any:
    as_trained = copy.deepcopy(config)
    config.num_labels = outputs
    if classes:
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: number for number, name in enumerate(classes)}
    model, afresh = _loaded(auto, config, published, arch)
    if published.weights and _has_trained_output(model, afresh):
        heads.reset_output(model)
    if rows := heads.rows_by_name(published.classes, classes):
        trained, afresh = _loaded(auto, as_trained, published, arch)
        if published.weights and _has_trained_output(trained, afresh):
            heads.copy_output(model, trained.state_dict(), rows)
    return model


def _has_trained_output(model: Any, afresh: set[str]) -> bool:
    return all(f"{name}.weight" not in afresh for name in heads.output_layers(model))


def _for_prompt(
    auto: Any, config: Any, published: Published, arch: str, prompt: Mapping[str, Any]
) -> Any:
    trained_as = config.architectures or ()
    model, afresh = _loaded(auto, config, published, arch)
    # Such a model's embeddings may pass for a tied head, but have since been trained without it.
    has_other_task = any(name.endswith(_OTHER_TASKS) for name in trained_as)
    if afresh or (published.weights and has_other_task):
        raise SetupError(
            f"dataset.prompt needs the trained head of a language model, and the weights of {arch} "
            "have none. Use the model that they were made from, or no prompt."
        )
    known = config.get_text_config().vocab_size
    words = zip(prompt["words"], prompt["tokens"], strict=True)
    if new := [word for word, token in words if token >= known]:
        raise SetupError(f"The output layer of {arch} has no row for the word {listing(new)}.")
    return model


def _loaded(auto: Any, config: Any, published: Published, arch: str) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that its files lack, if it has files."""
    if not published.weights:
        return auto.from_config(config, trust_remote_code=False), set()
    model, found = auto.from_pretrained(
        published.weights[0].parent,
        config=config,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    resized = (key if isinstance(key, str) else key[0] for key in found["mismatched_keys"])
    afresh = {*found["missing_keys"], *resized}
    inside = f"{model.base_model_prefix}."
    if lacking := sorted(k for k in afresh if k.startswith(inside) and ".pooler." not in k):
        raise SetupError(f"The weights of {arch} have nothing that fits {listing(lacking)}.")
    model.new_layers = sorted({key.rpartition(".")[0] for key in afresh})
    return model, afresh


@torch.no_grad()
def _sees_ahead(model: Any) -> bool:
    tokens = torch.tensor([[2, 3], [2, 4]])
    first, second = model.eval()(tokens).logits[:, 0]
    return bool((first - second).norm() > 1e-5 * first.norm())
