"""Finding the files of a project that has moved since a run was stored.

A stored config has absolute paths, among them `output_dir`. Where the run's folder lies today
tells how the project has moved.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from os.path import exists
from pathlib import Path
from typing import Any

_WITH_PATHS = ("config", "working_dir", "config_dir")


@dataclass(frozen=True)
class Move:
    """Of an `output_dir`."""

    old: Path
    new: Path

    @classmethod
    def of(cls, config: Mapping[str, Any], folder: Path) -> "Move | None":
        """`folder` is the run's own."""
        old = Path(os.path.normpath(str(config.get("output_dir"))))
        runs = Path(os.path.normpath(folder.absolute())).parent
        has_moved = old.is_absolute() and runs.name == "runs" and runs.parent != old
        return cls(old, runs.parent) if has_moved else None

    def counterpart(self, path: Path) -> Path | None:
        """Where it would be if it had moved along. None if it lies outside of what was moved."""
        old = self.old
        new = self.new
        while not path.is_relative_to(old):
            if not old.name or old.name != new.name:
                return None
            old = old.parent
            new = new.parent
        return new / path.relative_to(old)

    def followed(self, value: Any) -> Any:
        """With each path in it at its new place. A path that still exists has not moved."""
        if isinstance(value, dict):
            return {key: self.followed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.followed(item) for item in value]
        new = self.counterpart(Path(value)) if isinstance(value, str) else None
        if new is None or _exists(value):
            return value
        # A path may name a file that was never written, or was not copied.
        has_left = not _exists(os.path.commonpath([value, self.old]))
        ending = value[-1] if value.endswith(os.sep) else ""
        return f"{new}{ending}" if has_left or _exists(new) else value


def _exists(path: str | Path) -> bool:
    """Unlike `Path.exists`, this takes any text, and a folder that may not be read."""
    return exists(path)  # noqa: PTH110


def relocated(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A result or a checkpoint from this run's folder, with the paths that its files have today."""
    move = Move.of(record["config"], folder)
    if move is None:
        return record
    return record | {key: move.followed(record[key]) for key in _WITH_PATHS if key in record}
