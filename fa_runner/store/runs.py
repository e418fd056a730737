"""Finding and reading run folders, and the records of searches."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from fa_runner.errors import SetupError, first_line
from fa_runner.files import write_text
from fa_runner.store import format as run_format
from fa_runner.store.format import CONFIG, LOSS, METRICS, MODES, R2, RESULT, STATUSES, Scoring
from fa_runner.store.migrations import migrated_probes, migrated_result
from fa_runner.store.moves import relocated
from fa_runner.store.revisions import revisions_of

SEARCHES = "searches"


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
    # The first range of `lr=search`. Its entry in `ranges` spans the rates that were tried.
    began_with: dict[str, Range] = field(default_factory=dict)

    def began_like(self, other: "Search") -> bool:
        """Whether the same ranges were asked for."""
        if self.began_with != other.began_with:
            return False
        return self.ranges | self.began_with == other.ranges | other.began_with

    def folder_of(self, trial: Trial) -> Path:
        return self.path.parent.parent / "runs" / trial.run

    def write(self) -> None:
        with suppress(OSError, ValueError):
            if self.read(self.path) == self:
                return
        content: dict[str, Any] = {"format": run_format.FORMAT, **asdict(self)}
        del content["path"]
        if not self.began_with:
            del content["began_with"]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_text(self.path, run_format.strict_json(content, indent=2))

    @classmethod
    def read(cls, path: Path) -> "Search":
        content = json.loads(path.read_bytes())
        run_format.require_format(content, path)
        try:
            return cls(
                path=path,
                budget=content["budget"],
                ranges=_ranges(content["ranges"]),
                keys=content["keys"],
                trials=[Trial(**trial) for trial in content["trials"]],
                winner=content["winner"],
                began_with=_ranges(content.get("began_with", {})),
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError("it is not the record of a search") from error


def _ranges(stored: dict[str, Any]) -> dict[str, Range]:
    return {key: Range(**bounds) for key, bounds in stored.items()}


_NEEDED = (
    "mode",
    "dataset",
    "model",
    "seed",
    "data",
    "code",
    "angles",
    "output_layers",
    "test_loss",
    "revisions",
)
_BUILT_IN_MODES = {mode: mode.lower() for mode in MODES}
_DEFAULT_LOSSES = {"regression": "mse", "multilabel": "bce"}


def read_result(folder: Path, exact: bool = False) -> dict[str, Any]:
    """Raises ValueError or OSError for a damaged file, and SetupError for one from the future.

    An `exact` config has what JSON cannot hold: infinities, and numbers as keys.
    """
    result = json.loads((folder / RESULT).read_bytes())
    run_format.require_format(result, folder / RESULT)
    if result.get("status") not in STATUSES or not isinstance(result.get("config"), dict):
        raise ValueError("it has no status or no config")
    if exact:
        with suppress(OSError, TypeError, yaml.YAMLError):
            written = yaml.safe_load((folder / CONFIG).read_bytes())
            if json.loads(run_format.strict_json(written)) == result["config"]:
                result["config"] = written
    return relocated(migrated_result(result, folder), folder)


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


def earlier_result(folder: Path) -> dict[str, Any] | None:
    try:
        return read_result(folder)
    except SetupError:
        raise
    except (OSError, ValueError):
        return None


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

    @property
    def seeds(self) -> tuple[int, int]:
        """The run's seed and its feedback's. Runs that differ only in these are averaged."""
        feedback = self.result["config"]["mode"].get("seed")
        unused = feedback is None or "mode.seed" in self.no_effect
        return self.seed, self.seed if unused else feedback

    @property
    def no_effect(self) -> list[str]:
        return self.result.get("no_effect", [])

    @property
    def outdated(self) -> list[str]:
        """Which of its "mode", "model", "dataset" and "loop" have been corrected since it ran."""
        today = revisions_of(self.result["config"])
        return [part for part, number in self.result["revisions"].items() if number < today[part]]

    @cached_property
    def scoring(self) -> Scoring:
        return Scoring.of_result(self.result)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Equal for runs that differ in nothing but their seeds. Lists are turned into text."""
        data = self.result["data"]
        settings = run_format.settings_of(self.result["config"])
        settings |= {f"{g}._revision_": number for g, number in self.result["revisions"].items()}
        settings |= {"data": data["fingerprint"], "dataset._split_": data["split"]}
        settings |= {f"{g}._code_": digest for g, digest in self.result["code"].items()}
        if weights := self.result.get("weights"):
            settings["model._weights_"] = weights
        # A rule that was put in the place of one of ours must not appear under that one's name.
        target = settings.get("mode._target_")
        ours = _BUILT_IN_MODES.get(settings["mode.name"])
        if target and ours and target.rpartition(".")[2].lower() != ours:
            settings["mode.name"] = target
        # Measuring changes nothing.
        for key in ("alignment.every", "alignment.samples", "mode.seed", *self.no_effect):
            settings.pop(key, None)
        return {
            key: json.dumps(value, separators=(",", ":"), ensure_ascii=False)
            if isinstance(value, list | dict)
            else value
            for key, value in settings.items()
        }

    @property
    def loss_units(self) -> frozenset[tuple[str, Any]]:
        """Equal for runs on one data set whose losses can be compared."""
        settings = self.settings
        units = {k: v for k, v in settings.items() if k.partition(".")[0] == "loss"}
        if units.get("loss") == "auto":
            units["loss"] = _DEFAULT_LOSSES.get(self.scoring.task, "ce")
        if self.scoring.task == "regression" and self.result["data"]["source"] != "generated":
            scaling = ("dataset.standardize", "model.output_activation", "init_digest")
            units |= {key: settings.get(key) for key in (*scaling, "loop._revision_")}
        return frozenset(units.items())

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.folder)

    @cached_property
    def probes(self) -> dict[str, dict[str, float | None]]:
        """By tap. Empty unless fa-probe has written them."""
        try:
            taps = json.loads((self.folder / run_format.PROBES).read_bytes())
        except (OSError, ValueError):
            return {}
        return migrated_probes(taps)

    @property
    def text_unit(self) -> str | None:
        """What a running text's perplexity is for."""
        if self.result["config"]["dataset"].get("_target_") != "fa_runner.data.text":
            return None
        has_tokenizer = (
            self.result["config"]["dataset"].get("tokenizer") or "weights" in self.result
        )
        return "token" if has_tokenizer else "character"

    def score(self, split: str) -> float | None:
        return self.result.get(f"{split}_{self.scoring.score.name}")


def need_r2(runs: Sequence[Run]) -> bool:
    """Whether these are scored by losses in different units, and all have an R² to go by."""
    scored = all(run.scoring.score == LOSS and R2 in run.scoring.metrics for run in runs)
    return scored and len({run.loss_units for run in runs}) > 1


@dataclass
class Found:
    runs: list[Run] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # one for each file that cannot be read
    asked_for: list[Path] = field(default_factory=list)  # the present command's runs, if any

    @property
    def searched_keys(self) -> list[str]:
        return [key for search in self.searches for key in search.keys]


def find_runs(roots: Sequence[Path]) -> Found:
    found = Found()
    for place, names in _walk(roots):
        if RESULT in names:
            with _left_out_if_damaged(place / RESULT, found):
                found.runs.append(read_run(place))
        elif place.name == SEARCHES:
            for path in sorted(place.glob("*.json")):
                with _left_out_if_damaged(path, found):
                    found.searches.append(Search.read(path))
    return found


def _walk(roots: Sequence[Path]) -> Iterator[tuple[Path, list[str]]]:
    seen: set[Path] = set()
    for root in roots:
        for place, subfolders, names in os.walk(root, followlinks=True):
            if (real := Path(place).resolve()) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            subfolders[:] = sorted(n for n in subfolders if n != "wandb" and not n.startswith("."))
            yield Path(place), names


def read_run(folder: Path, exact: bool = False) -> Run:
    result = read_result(folder, exact)
    if missing := [key for key in _NEEDED if key not in result]:
        raise ValueError(f"it has no {missing[0]}")
    if "name" not in result["config"].get("mode", {}):
        raise ValueError("its config is not whole")
    return Run(folder, result)


@contextmanager
def _left_out_if_damaged(path: Path, found: Found) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except (OSError, ValueError) as error:
        found.warnings.append(f"{path} is left out: {first_line(error)}.")
