"""A run's files, the name that says what it ran, and how it is scored. See docs/files.md."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from fa_runner.errors import SetupError
from fa_runner.schema import is_incidental

FORMAT = 3
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
RESULT = "result.json"
CHECKPOINT = "checkpoint.pt"
FROZEN = "frozen.pt"
ADAPTER = "adapter"
PROBES = "probes.json"
GROUPS = ("mode", "dataset", "model", "optimizer", "scheduler", "preconditioner")
PROJECTION = "projection"  # which stands beside a layer's angles
STATUSES = ("finished", "diverged", "failed", "interrupted")
# In the order of a table's rows: backprop, its relatives, the other families, and the controls.
MODES = (
    *("BP", "FA", "DFA", "sDFA", "DRTP", "noisyDFA", "uSF", "frSF", "brSF", "KP", "WM"),
    *("DKP", "F3", "NDFA", "FDFA", "PEPITA", "local", "predsim", "AugLocal"),
    *("PC", "PCALM", "ePC", "EP", "DTP", "FF", "CwComp", "SoftHebb", "NP", "MeZO"),
    *("shallow", "untrained"),
)

# Where these lie does not count, since their contents do: in `weights`, and in the fingerprint.
_LOCAL_FOLDERS = {
    "model.arch": (
        "fa_runner.models.hf",
        "fa_runner.models.timm",
        "fa_runner.models.torchvision_model",
    ),
    "dataset.tokenizer": ("fa_runner.data.csv", "fa_runner.data.text"),
}
# So that the runs which were stored without these keys keep their names.
_ABSENT_IF_NULL = ("alignment.samples", "mode.parts", "micro_batches")
_LORA = ("model.lora", "model.lora_targets")


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def unset_options(config: Mapping[str, Any]) -> list[str]:
    """The options that a run could have had and did without, which `settings_of` leaves out."""
    flat = flatten(config)
    keys: list[str] = []
    if flat.get("model._target_") in _LOCAL_FOLDERS["model.arch"]:
        keys += _LORA if flat.get("model.lora") else ["model.lora"]
    if flat.get("dataset._target_") == "fa_runner.data.csv":
        keys.append("dataset.prompt")
    return [key for key in keys if flat.get(key) is None]


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides a run's outcome but for its seed and data, by dotted key."""
    settings = {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in flatten(config).items()
        if not is_incidental(key)
    }
    is_ours = str(settings.get("model._target_")).startswith("fa_runner.")
    for key in (*_ABSENT_IF_NULL, *(_LORA if is_ours else ())):
        if settings.get(key) is None:
            settings.pop(key, None)
    if settings.get("parallel") in ("data", None):
        settings.pop("parallel", None)
    for key, targets in _LOCAL_FOLDERS.items():
        folder = PureWindowsPath(str(settings.get(key)))  # which reads the paths of any system
        if folder.root and settings.get(f"{key.partition('.')[0]}._target_") in targets:
            settings[key] = folder.name
    is_table = settings.get("dataset._target_") == "fa_runner.data.csv"
    if is_table and settings.get("dataset.prompt") is None:  # as stored before there were prompts
        settings.pop("dataset.prompt", None)
        settings.pop("dataset.label_words", None)
    return settings


def run_name(result: Mapping[str, Any]) -> str:
    """Equal for runs that compute and measure the same: its settings, data, code and revisions."""
    config = result["config"]
    data = result["data"]
    incidental = result.get("incidental", ())
    settings = {key: value for key, value in settings_of(config).items() if key not in incidental}
    identity = [settings, data["fingerprint"], data["split"], result["code"]]
    identity += [result["weights"]] if result.get("weights") else []
    text = json.dumps([*identity, result["revisions"]], sort_keys=True)
    names = (
        re.sub(r"[^\w.]+", "_", config[group]["name"])[:40]
        for group in ("mode", "dataset", "model")
    )
    return f"{'-'.join(names)}-s{config['seed']}-{hashlib.sha256(text.encode()).hexdigest()[:10]}"


def output_factor(lr: float, output_lr: float) -> float:
    """On a new output layer's rate. It has a limit, so that an lr near 0 holds the whole model."""
    return min(output_lr / lr, 1e6)


def strict_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(_finite(value), indent=indent, allow_nan=False) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def require_format(content: Any, path: Path) -> None:
    number = content.get("format") if isinstance(content, dict) else None
    if not isinstance(number, int) or number < 1:
        raise ValueError("it has no format number")
    if number > FORMAT:
        raise SetupError(
            f"{path} has format {number}, and this release reads up to {FORMAT}. Upgrade fa-runner."
        )


def mean_angle(
    angles: Mapping[str, Mapping[str, float | None]], output_layers: list[str], kind: str
) -> float | None:
    """The mean over the hidden layers that have such an angle."""
    values = [found.get(kind) for layer, found in angles.items() if layer not in output_layers]
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


@dataclass(frozen=True)
class Metric:
    name: str  # as in "val/accuracy" of a log, and "val_accuracy" of a result
    higher_is_better: bool
    unit: str = ""
    digits: str = ".3g"  # a format specification

    @property
    def label(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name

    def merit(self, value: float) -> float:
        """Larger for the better of two values."""
        return value if self.higher_is_better else -value


LOSS = Metric("loss", higher_is_better=False)
ACCURACY = Metric("accuracy", higher_is_better=True, unit="%", digits=".2f")
F1 = Metric("f1", higher_is_better=True, unit="%", digits=".2f")
PERPLEXITY = Metric("perplexity", higher_is_better=False, digits=".4g")
PER_TOKEN = "per token"  # the unit of a perplexity under a tokenizer
R2 = Metric("r2", higher_is_better=True, digits=".3f")


COSTS = {
    "flops": Metric("arithmetic", False, "MFLOP per sample"),
    "step_bytes": Metric("memory of a step", False, "MB"),
    "activation_bytes": Metric("activation memory", False, "kB per sample"),
    "rule_bytes": Metric("rule's own memory", False, "kB"),
}
COST_UNITS = {"flops": 1e6, "step_bytes": 1e6, "activation_bytes": 1e3, "rule_bytes": 1e3}


def top_accuracy(k: int) -> Metric:
    return replace(ACCURACY, name=f"top{k}_accuracy")


@dataclass(frozen=True)
class Scoring:
    task: str
    metrics: tuple[Metric, ...]  # the first selects epochs and settings

    @property
    def score(self) -> Metric:
        return self.metrics[0]

    def stored(self) -> dict[str, Any]:
        return {"name": self.task, "metrics": [asdict(metric) for metric in self.metrics]}

    @classmethod
    def of_result(cls, result: Mapping[str, Any]) -> "Scoring":
        if task := result.get("task"):
            return cls(task["name"], tuple(Metric(**metric) for metric in task["metrics"]))
        return cls("classification", (ACCURACY, LOSS))  # it ended before it knew its task
