"""The format of a run's folder. docs/files.md describes it."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fa_runner.added_keys import ADDED_KEYS, is_ours
from fa_runner.errors import SetupError

FORMAT = 1
CONFIG, METRICS, RESULT, CHECKPOINT = "config.yaml", "metrics.jsonl", "result.json", "checkpoint.pt"
STATUSES = ("finished", "diverged", "failed", "interrupted")

# Keys that say where or how a run is done and shown, and do not change what it computes.
INCIDENTAL = re.compile(
    r"(seed|device|data_dir|output_dir|dry_run|tune|threads|checkpoint_seconds|limits\..*|wandb\..*"
    r"|stack|search\..*|init_from|dataset\.(path|workers|memory_limit_mb)"
    r"|dataset\.(.*\.)?(root|data_dir))$"
)


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides a run's outcome but for its seed and data, by dotted key."""
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in flatten(config).items()
        if not INCIDENTAL.match(key)
        and not (key in ADDED_KEYS and ADDED_KEYS[key] == value and is_ours(key, config))
        # The group's name already says which of our own classes it is, and they may move.
        and not (
            key.count(".") == 1
            and key.endswith("._target_")
            and str(value).startswith("fa_runner.")
        )
    }


def run_name(config: Mapping[str, Any], fingerprint: str) -> str:
    identity = settings(config)
    if any(k.startswith("dataset.") and k.endswith((".path", ".root")) for k in flatten(config)):
        # The path is left out, so it takes the content to tell two of a user's data sets apart.
        identity["fingerprint"] = fingerprint
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]
    names = (
        re.sub(r"[^\w.]+", "_", config[group]["name"])[:40]
        for group in ("mode", "dataset", "model")
    )
    return f"{'-'.join(names)}-s{config['seed']}-{digest}"


def strict_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(_finite(value), indent=indent, allow_nan=False) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def require_format(content: Any, path: Path) -> None:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError("it has no format number")
    if content["format"] > FORMAT:
        raise SetupError(
            f"{path} has format {content['format']}, and this release reads up to {FORMAT}. "
            "Upgrade fa-runner."
        )


def read_result(folder: Path) -> dict[str, Any]:
    """Raises ValueError or OSError for a damaged file, and SetupError for one from the future."""
    result = json.loads((folder / RESULT).read_bytes())
    require_format(result, folder / RESULT)
    if result.get("status") not in STATUSES or not isinstance(result.get("config"), dict):
        raise ValueError("it has no status or no config")
    return result


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The whole lines of the log: a run that was killed may have left half of one."""
    path = folder / METRICS
    records = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return records


def mean_angle(
    angles: Mapping[str, Mapping[str, float | None]], output_layers: list[str], kind: str
) -> float | None:
    """The mean over the hidden layers that have such an angle."""
    values = [found.get(kind) for layer, found in angles.items() if layer not in output_layers]
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
