"""Models from Hugging Face, timm and torchvision, with their weights or without.

`look_up` reads what such a model brings. Its `blueprint` is plain values, which a checkpoint keeps,
so that the model can be built again without those files. No code from the hub is ever run.
"""

from collections.abc import Mapping
from typing import Any

from fa_runner.models.published import from_timm, from_torchvision, from_transformers, lora
from fa_runner.models.published.files import Published

__all__ = ["Published", "look_up"]


def look_up(spec: Mapping[str, Any]) -> Published | None:
    """For a job's `model`. None unless that is a library's, and brings something."""
    lora.Request.of(spec)
    match spec.get("_target_"):
        case "fa_runner.models.hf":
            return from_transformers.look_up(spec["arch"], spec.get("pretrained", True))
        case "fa_runner.models.timm":
            return from_timm.look_up(spec["arch"], spec.get("pretrained", True))
        case "fa_runner.models.torchvision_model" if spec.get("weights") or spec.get("pretrained"):
            return from_torchvision.look_up(spec["arch"], spec.get("weights") or "DEFAULT")
    return None
