"""A folder in which peft keeps an adapter: reading one, and the files that make one.

One of ours also says what it was trained on, so that a run which starts from it holds none of that
out. That goes with the folder wherever it is copied.
"""

import hashlib
import io
import json
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fa_runner.errors import SetupError, first_line, listing
from fa_runner.hub import library
from fa_runner.models.published import heads, lora

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
TRAINED_ON = "trained_on.pt"
_PREFIX = "base_model.model."
_RECORD = "fa_runner"  # our entry in the metadata of the weights' file
# The entries of peft's config that give each layer its rank and its scale.
_SIZES = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# These change no prediction, or say only what the names of the weights say too.
_WITHOUT_EFFECT = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision", "lora_dropout", "fan_in_fan_out", "eva_config"),
    *("target_modules", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "megatron_core", "qalora_group_size"),
)
# Other ways to start, such as PiSSA, change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class AdapterFolder:
    path: Path
    base: str  # the model that it adapts: a folder, or a name
    sizes: dict[str, Any]  # arguments of peft's `LoraConfig`
    classes: tuple[str, ...] | None  # of its output layer, if it has one
    record: dict[str, Any]  # empty unless a run of ours wrote it

    @classmethod
    def at(cls, arch: str) -> "AdapterFolder | None":
        """None unless `arch` is a folder with an adapter."""
        path = Path(arch)
        if not (path / CONFIG).is_file():
            return None
        library("peft", "peft")
        shapes, record = _header(path)
        config = _plain_config(path, record)
        sizes = {key: config[key] for key in _SIZES if key in config}
        classes = record["classes"] if record else _numbered_classes(shapes)
        classes = None if classes is None else tuple(classes)
        return cls(path, config["base_model_name_or_path"], sizes, classes, record)

    @property
    def files(self) -> tuple[Path, ...]:
        """Those that decide what the model computes."""
        return self.path / CONFIG, self.path / WEIGHTS

    def tensors(self) -> dict[str, Tensor]:
        stored = library("safetensors.torch", "peft").load_file(self.path / WEIGHTS)
        return {key.removeprefix(_PREFIX): tensor for key, tensor in stored.items()}

    def output_rows(
        self, classes: Sequence[str] | None, outputs: int, fingerprint: str
    ) -> list[int] | None:
        """For each of the data's outputs, its row in the adapter's output layer."""
        if self.classes is not None and self.record.get("fingerprint") == fingerprint:
            return list(range(outputs))
        return heads.rows_by_name(self.classes or (), classes)

    def traces(self) -> list[dict[str, Any]] | None:
        """Of the samples that one of ours was trained on. None if their file is gone."""
        try:
            return torch.load(self.path / TRAINED_ON, "cpu", weights_only=True)
        except FileNotFoundError:
            return None
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise _damaged(self.path / TRAINED_ON, error) from None


def names_digest(classes: Sequence[str] | None) -> str:
    """For a running text these are the tokens, by whose numbers its trace knows the passages."""
    return hashlib.sha256(json.dumps(list(classes or ())).encode()).hexdigest()[:16]


def base_of(arch: str) -> str:
    """The model that holds the config and the tokenizer."""
    adapter = AdapterFolder.at(arch)
    return adapter.base if adapter else arch


def _plain_config(path: Path, record: Mapping[str, Any]) -> dict[str, Any]:
    try:
        config = dict(json.loads((path / CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise _damaged(path / CONFIG, error) from None
    if name := record.get("label_rows"):  # these entries are for what `label_rows.py` reads
        config.pop("lora_bias", None)
        for key in ("rank_pattern", "alpha_pattern"):
            config.get(key, {}).pop(name, None)
    usual = {"peft_type": "LORA", "bias": "none"}
    unusual = [key for key, value in usual.items() if config.get(key, value) != value]
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unusual.append("init_lora_weights")
    known = (*usual, "init_lora_weights", *_SIZES, *_WITHOUT_EFFECT)
    unusual += [key for key, value in config.items() if value and key not in known]
    if unusual:
        entries = listing(f"{key}={config[key]}" for key in unusual)
        raise SetupError(
            f"The adapter in {path} is not plain LoRA: it has {entries}. Merge it with peft's "
            "merge_and_unload(), and give the saved model as model.arch."
        )
    if not config.get("base_model_name_or_path"):
        raise SetupError(
            f"{path / CONFIG} does not say which model it adapts. Write that model's name or "
            "folder into its base_model_name_or_path."
        )
    if config.get("revision") not in (None, "main"):
        raise SetupError(
            f"The adapter in {path} is for revision {config['revision']} of its model. Download "
            f"that, write its folder into base_model_name_or_path in {CONFIG}, and remove revision."
        )
    return config


def _header(path: Path) -> tuple[dict[str, list[int]], dict[str, Any]]:
    """The shape of each tensor, and our record."""
    safetensors = library("safetensors", "peft")
    if not (path / WEIGHTS).is_file():
        raise SetupError(f"model.arch={path} has an {CONFIG}, but no {WEIGHTS}.")
    try:
        with safetensors.safe_open(path / WEIGHTS, "pt") as file:
            keys = file.keys()
            shapes = {key: file.get_slice(key).get_shape() for key in keys}
            return shapes, json.loads((file.metadata() or {}).get(_RECORD, "{}"))
    except (safetensors.SafetensorError, ValueError) as error:
        raise _damaged(path / WEIGHTS, error) from None


def _numbered_classes(shapes: Mapping[str, Sequence[int]]) -> list[str] | None:
    """peft keeps no names. Of the matrices that it keeps whole, the output's has fewest rows."""
    whole = (shape for key, shape in shapes.items() if not lora.is_factor(key))
    rows = [shape[0] for shape in whole if len(shape) > 1]
    return [str(number) for number in range(min(rows))] if rows else None


def _damaged(path: Path, error: Exception) -> SetupError:
    return SetupError(f"{path} is damaged: {first_line(error)}")


def contents(
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    record: Mapping[str, Any],
    traces: Sequence[Mapping[str, Any]],
) -> dict[str, bytes]:
    """By the file's name. `config` has the arguments of peft's `LoraConfig`."""
    stored = {
        f"{_PREFIX}{key}": tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }
    metadata = {"format": "pt", _RECORD: json.dumps(record)}
    trained_on = io.BytesIO()
    torch.save(list(traces), trained_on)
    return {
        TRAINED_ON: trained_on.getvalue(),
        WEIGHTS: library("safetensors.torch", "peft").save(stored, metadata),
        CONFIG: json.dumps({"peft_type": "LORA", **config}, indent=2).encode(),
    }
