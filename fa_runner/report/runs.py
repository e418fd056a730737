"""Finding run folders."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fa_runner import results
from fa_runner.errors import SetupError, first_line

_NEEDED = ("mode", "dataset", "model", "seed", "data", "angles", "output_layers", "test_loss")


@dataclass
class Run:
    folder: Path
    result: dict[str, Any]

    @property
    def status(self) -> str:
        return self.result["status"]

    @property
    def seed(self) -> int:
        return self.result["seed"]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Equal for runs that differ in nothing but the seed. Lists are turned into text."""
        settings = results.settings(self.result["config"]) | {
            "data": self.result["data"]["fingerprint"]
        }
        settings.pop("alignment.every", None)  # measuring changes nothing
        return {
            key: json.dumps(value, separators=(",", ":"), ensure_ascii=False)
            if isinstance(value, list | dict)
            else value
            for key, value in settings.items()
        }

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return results.read_metrics(self.folder)

    def score(self, split: str) -> float | None:
        """Accuracy, or the loss of a regression."""
        accuracy = self.result.get(f"{split}_accuracy")
        return self.result.get(f"{split}_loss") if accuracy is None else accuracy


def find_runs(roots: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """The runs under these folders, and a warning for each that cannot be read."""
    runs, warnings = [], []
    seen: set[Path] = set()
    for root in roots:
        for place, subfolders, names in os.walk(root, followlinks=True):
            if (real := Path(place).resolve()) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            subfolders[:] = sorted(n for n in subfolders if n != "wandb" and not n.startswith("."))
            if results.RESULT not in names:
                continue
            try:
                result = results.read_result(Path(place))
                if missing := [key for key in _NEEDED if key not in result]:
                    raise ValueError(f"it has no {missing[0]}")
                if "name" not in result["config"].get("mode", {}):
                    raise ValueError("its config is not whole")
                runs.append(Run(Path(place), result))
            except SetupError:
                raise
            except (OSError, ValueError) as error:
                warnings.append(f"{Path(place, results.RESULT)} is left out: {first_line(error)}.")
    return runs, warnings
