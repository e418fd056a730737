"""What a published model brings, and the files that hold it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fa_runner.errors import SetupError
from fa_runner.files import digest_of_files
from fa_runner.hub import folder_of
from fa_runner.models.published.adapter_folder import AdapterFolder

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_SETTINGS = ("config.json", *PROCESSOR_FILES)
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")  # with any index of their shards
# These may name Python files, or kernels that transformers would download.
_NAMING_CODE = ("auto_map", "custom_pipelines", "_implementation")


@dataclass(frozen=True)
class Published:
    """Besides its library's own entries, a blueprint may have:

    "processor", the library and the settings that prepare an image for the weights;
    "vocabulary", how many tokens the model knows; and "positions", how many places it has for them.
    """

    blueprint: dict[str, Any]
    weights: tuple[Path, ...] = ()
    tokenizer: str | None = None  # a folder, or a name on the hub
    classes: tuple[str, ...] = ()  # of the trained output layer, if the weights have one
    adapter: AdapterFolder | None = None  # to be put on the weights

    @classmethod
    def of_checkpoint(cls, checkpoint: Mapping[str, Any]) -> "Published | None":
        """Without the files, which may be gone."""
        blueprint = checkpoint["blueprint"]
        arch = checkpoint["config"]["model"].get("arch")
        return cls(blueprint, tokenizer=arch) if blueprint else None

    def digest(self, **adaptations: Any) -> str:
        """`adaptations` say how the model is fitted to the data."""
        settings = json.dumps(self.blueprint | adaptations, sort_keys=True).encode()
        adapter = self.adapter.files if self.adapter else ()
        return digest_of_files([*self.weights, *adapter], settings)

    def base_digest(self) -> str:
        """Of the weights alone, without any adapter."""
        return digest_of_files(self.weights, b"")


def settings_folder(name: str) -> Path:
    return folder_of("model.arch", name, _SETTINGS)


def weights_of(name: str) -> tuple[Path, ...]:
    for pattern in _WEIGHTS:
        if files := sorted(folder_of("model.arch", name, [*_SETTINGS, pattern]).glob(pattern)):
            return tuple(files)
    raise SetupError(f"model.arch={name} has no model.safetensors. Try model.pretrained=false.")


def config_of(name: str) -> dict[str, Any]:
    path = settings_folder(name) / "config.json"
    if not path.is_file():
        raise SetupError(f"model.arch={name} has no config.json.")
    try:
        return without_code(path.read_bytes())
    except ValueError as error:
        raise SetupError(f"model.arch={name} has a damaged JSON file: {error}.") from None


def without_code(text: str | bytes) -> dict[str, Any]:
    """The JSON's entries, but for those that name code."""

    def kept(entries: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in entries.items() if not any(word in k for word in _NAMING_CODE)}

    return json.loads(text, object_hook=kept)
