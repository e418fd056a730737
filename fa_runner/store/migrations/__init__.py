"""Bringing what earlier releases stored into today's form, as it is read. No file is changed.

Each old format has a module, which takes its records to the next format and no further. What needs
a run's code or data is in `deferred.py`.
"""

from pathlib import Path
from typing import Any

from fa_runner.store.format import FORMAT
from fa_runner.store.migrations import format1, format2
from fa_runner.store.migrations.later_options import with_later_options

Record = dict[str, Any]
_STEPS = {1: format1, 2: format2}


def migrated_result(result: Record, folder: Path) -> Record:
    for number in range(result["format"], FORMAT):
        result = _STEPS[number].next_result(result, folder) | {"format": number + 1}
    return result | {"config": with_later_options(result["config"])}


def migrated_checkpoint(checkpoint: Record, result: Record) -> Record:
    """`result` is the folder's, in today's format, or empty."""
    for number in range(checkpoint["format"], FORMAT):
        checkpoint = _STEPS[number].next_checkpoint(checkpoint, result) | {"format": number + 1}
    return checkpoint


def migrated_probes(taps: Record) -> Record:
    """Version 0.2.0 wrote no `rows`. Its CKA was biased, and its test rows not always the run's."""
    return taps if all("rows" in found for found in taps.values()) else {}
