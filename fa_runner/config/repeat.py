"""The job that repeats a stored run. It comes from the stored config, and no YAML file is read."""

import copy
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fa_runner.config.hydra_compat import Hydra
from fa_runner.config.overrides import normalised, parsed
from fa_runner.config.resolve import pin_init_from
from fa_runner.config.settings import checked
from fa_runner.config.sweep import Composer, Planned, Sweep
from fa_runner.errors import SetupError, first_line, listing, suggestion
from fa_runner.schema import is_incidental
from fa_runner.store.format import GROUPS, RESULT, flatten
from fa_runner.store.moves import Move
from fa_runner.store.runs import Run, read_run

# A run's identity leaves these out, but they do not say where or how it runs.
_FIXED = re.compile(r"(seed|lr_source|search\..*)$")
_PATHS = ("data_dir", "output_dir", "init_from")
_DATA_PATHS = ("dataset.path", "dataset.val_path", "dataset.test_path")
_FOLDERS_OR_NAMES = ("model.arch", "dataset.tokenizer")


@dataclass(frozen=True)
class Original:
    """A run that is to be repeated."""

    run: Run

    @classmethod
    def at(cls, path: Path) -> "Original":
        """A run's folder, a file in it, or an `output_dir` that holds one run."""
        folder = path.expanduser().absolute()
        folder = folder.parent if folder.is_file() else folder
        if not (folder / RESULT).exists():
            runs = sorted(found.parent for found in folder.glob(f"runs/*/{RESULT}"))
            if not runs:
                raise SetupError(f"--repeat {path} is no run's folder: it has no {RESULT}.")
            if len(runs) > 1:
                names = listing(f"runs/{run.name}" for run in runs)
                raise SetupError(f"--repeat {path} holds {len(runs)} runs. Name one of {names}.")
            (folder,) = runs
        try:
            return cls(read_run(folder, exact=True))
        except SetupError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SetupError(f"{folder / RESULT} is damaged: {first_line(error)}.") from None

    def place(self, key: str) -> Path | None:
        """Its `working_dir` or `config_dir`. Within a copy of the project, it is the copy's."""
        result = self.run.result
        if not result.get(key):
            return None
        place = Path(result[key])
        move = Move.of(result["config"], self.run.folder)
        if move and move.counterpart(Path(result["working_dir"])) == Path.cwd():
            place = move.counterpart(place) or place
        return place if place.is_dir() else None

    def plan(self, hydra: Hydra, arguments: Sequence[str], new_folder: str) -> Sweep:
        result = self.run.result
        config = copy.deepcopy(result["config"])
        threads = result.get("threads") or 0  # whose number decides the order of sums
        config |= {
            "output_dir": str(Path(new_folder).absolute()),
            "dry_run": False,
            "search": {"trials": None},
            "threads": threads if 0 < threads <= (os.cpu_count() or 1) else None,
        }
        composer = Composer(hydra, [])
        for argument in arguments:
            (override,) = parsed(composer.parser, [normalised(hydra, argument, multirun=False)])
            if override.is_sweep_override() or override.is_delete():
                raise SetupError(f"With --repeat, {argument} must set one value.")
            self._apply(config, override.key_or_group, _resolved(argument, override.value()))
        pin_init_from(config)
        checked(config)
        job = Planned(config, [], [], {"repeat_of": self.run.folder.name})
        return Sweep([], False, composer, "basic", None, False, {}, [job])

    def _apply(self, config: dict[str, Any], key: str, value: Any) -> None:
        stored = flatten(config)
        own_key = f"{key}.name" if key in GROUPS else key
        if own_key in stored and stored[own_key] == value:
            return
        is_path = _is_path(config, key, value)
        if not (is_path or (is_incidental(key) and not _FIXED.match(key))):
            raise SetupError(
                f"{key} is not a setting of where or how a run is done, so --repeat cannot change "
                "it.\nTo train another run, start from the command in its result.json."
            )
        if key not in stored and key.startswith("dataset."):
            raise SetupError(f"The run has no {key}. {suggestion(key, stored)}")
        if key == "init_from" and None in (stored[key], value):
            raise SetupError("With --repeat, init_from can only say where that run lies now.")
        *sections, name = key.split(".")
        owner: Any = config
        for section in sections:
            owner = owner.get(section)
            if not isinstance(owner, dict):
                raise SetupError(f"The run has no {key}. {suggestion(key, stored)}")
        owner[name] = str(Path(value).expanduser().absolute()) if is_path else value


def _is_path(config: dict[str, Any], key: str, value: Any) -> bool:
    """Whether the value says where files are. For a user's own option, they have to be there."""
    if not isinstance(value, str):
        return False
    if key in (*_PATHS, *_DATA_PATHS):
        return True
    group, _, option = key.partition(".")
    if not isinstance(flatten(config).get(key), str) or option in ("", "name", "_target_"):
        return False
    is_own = not str(config[group].get("_target_")).startswith("fa_runner.")
    takes_path = key in _FOLDERS_OR_NAMES or (is_own and group in (*GROUPS, "loss", "metric"))
    return takes_path and Path(value).expanduser().exists()


def _resolved(argument: str, value: Any) -> Any:
    try:
        found: Any = OmegaConf.to_container(OmegaConf.create([value]), resolve=True)
    except OmegaConfBaseException as error:
        raise SetupError(f"Cannot work out {argument}: {first_line(error)}") from None
    return found[0]
