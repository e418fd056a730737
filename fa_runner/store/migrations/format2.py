"""From format 2, which version 0.2.0 wrote at commit b74b44a, to format 3."""

from pathlib import Path
from typing import Any

Record = dict[str, Any]


def next_result(result: Record, folder: Path) -> Record:
    new = dict(result)
    version = new.pop("same_as_version", None) or result.get("versions", {}).get("fa-runner")
    # A run that 0.2.0 has corrected comes before the first revision.
    revisions = {"mode": 1, "model": 1, "dataset": 1, "loop": 0 if version == "0.1.0" else 1}
    return new | {"revisions": revisions}


def next_checkpoint(checkpoint: Record, result: Record) -> Record:
    return checkpoint
