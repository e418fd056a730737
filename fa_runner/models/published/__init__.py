"""Models from Hugging Face, timm and torchvision, with their weights or without.

`look_up` reads what such a model brings. Its `blueprint` is plain values, which a checkpoint keeps,
so that the model can be built again without those files. No code from the hub is ever run.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fa_runner.errors import SetupError
from fa_runner.models.published import from_timm, from_torchvision, from_transformers, lora
from fa_runner.models.published.adapter_folder import AdapterFolder
from fa_runner.models.published.files import Published

__all__ = ["Published", "look_up"]


def look_up(spec: Mapping[str, Any]) -> Published | None:
    """For a job's `model`. None unless that is a library's, and brings something."""
    lora.Request.of(spec)
    adapter = AdapterFolder.at(str(spec.get("arch"))) if lora.is_offered(spec) else None
    return _with_adapter(spec, adapter) if adapter else _from_library(spec)


def _with_adapter(spec: Mapping[str, Any], adapter: AdapterFolder) -> Published:
    subject = f"The adapter in {adapter.path} is for {adapter.base}"
    if AdapterFolder.at(adapter.base):  # transformers would load that one unasked
        raise SetupError(f"{subject}, which holds an adapter too. Give the model its own folder.")
    try:
        base = _from_library({**spec, "arch": adapter.base})
    except SetupError as error:
        raise SetupError(f"{subject}, by its base_model_name_or_path. {error}") from error
    if not (base and base.weights):
        raise SetupError(f"{subject}, and needs its weights. Set model.pretrained=true.")
    if adapter.record and adapter.record["base_digest"] != base.base_digest():
        raise SetupError(f"{subject}, whose weights are not those that it was trained with.")
    if (adapter.path / "tokenizer_config.json").is_file():
        base = replace(base, tokenizer=str(adapter.path))
    if spec["_target_"] == "fa_runner.models.torchvision_model":  # the others' blueprints say it
        base = replace(base, blueprint=base.blueprint | {"architecture": adapter.base})
    return replace(base, adapter=adapter)


def _from_library(spec: Mapping[str, Any]) -> Published | None:
    match spec.get("_target_"):
        case "fa_runner.models.hf":
            return from_transformers.look_up(spec["arch"], spec.get("pretrained", True))
        case "fa_runner.models.timm":
            return from_timm.look_up(spec["arch"], spec.get("pretrained", True))
        case "fa_runner.models.torchvision_model" if spec.get("weights") or spec.get("pretrained"):
            return from_torchvision.look_up(spec["arch"], spec.get("weights") or "DEFAULT")
    return None
