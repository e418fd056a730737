"""The record of one row's search: its budget, what it tried, and what won."""

import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fa_runner.files import write_text
from fa_runner.store.format import FORMAT, require_format, strict_json

FOLDER = "searches"


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool

    def position(self, value: float) -> float:
        """0 at the low end and 1 at the high one."""
        scale = math.log if self.log else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}{' (log scale)' * self.log}"


@dataclass(frozen=True)
class Trial:
    run: str  # the name of its folder
    values: dict[str, float]


@dataclass
class Search:
    path: Path
    budget: int
    ranges: dict[str, Range]  # by the key that was typed, which may be one of `vars`
    keys: list[str]  # the settings that change with them
    trials: list[Trial] = field(default_factory=list)
    winner: int | None = None  # the best trial so far

    def folder_of(self, trial: Trial) -> Path:
        return self.path.parent.parent / "runs" / trial.run

    def write(self) -> None:
        with suppress(OSError, ValueError):
            if self.read(self.path) == self:
                return
        content: dict[str, Any] = {"format": FORMAT, **asdict(self)}
        del content["path"]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_text(self.path, strict_json(content, indent=2))

    @classmethod
    def read(cls, path: Path) -> "Search":
        content = json.loads(path.read_bytes())
        require_format(content, path)
        try:
            ranges = {key: Range(**bounds) for key, bounds in content["ranges"].items()}
            trials = [Trial(**trial) for trial in content["trials"]]
            return cls(path, content["budget"], ranges, content["keys"], trials, content["winner"])
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError("it is not the record of a search") from error
