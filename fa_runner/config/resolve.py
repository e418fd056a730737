"""From Hydra's composed config to the plain dict that the rest of the package sees."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from fa_runner.config.interpolation import as_written, worked_out
from fa_runner.config.rate_source import rate_for_depth, source_in_table, stated_source
from fa_runner.config.settings import checked
from fa_runner.errors import SetupError, first_line, listing
from fa_runner.files import digest_of_file
from fa_runner.schema import is_untrained
from fa_runner.store.format import CHECKPOINT, GROUPS, flatten
from fa_runner.store.runs import read_result

_TRAINING = (
    "mode",
    "lr",
    "lr_source",
    "optimizer",
    "scheduler",
    "preconditioner",
    "clip_norm",
    "lr_scale",
    "output_lr",
)


def pin_init_from(config: dict[str, Any]) -> None:
    """Makes `init_from` the run's own folder, and adds `init_digest`."""
    if config.get("init_from") is not None:
        folder = run_folder_in(Path(str(config["init_from"])).expanduser().absolute(), "init_from=")
        config.update(init_from=str(folder), init_digest=digest_of(folder))
        # The score is then that run's, and must go by its rule.
        if config.get("epochs") == 0 and not is_untrained(config):
            trained = result_of(folder).get("config", {})
            config.update({key: trained[key] for key in _TRAINING if key in trained})


def result_of(folder: Path) -> dict[str, Any]:
    """Empty if only the checkpoint was kept."""
    try:
        return read_result(folder)
    except (OSError, ValueError):
        return {}


def digest_of(folder: Path) -> str:
    path = folder / CHECKPOINT
    try:
        return digest_of_file(path)[:12]
    except OSError as error:
        raise SetupError(f"init_from: cannot read {path}: {error.strerror}.") from None


def run_folder_in(path: Path, key: str = "") -> Path:
    """A run's folder, its checkpoint, or an `output_dir` that holds one run."""
    if path.name == CHECKPOINT:
        return path.parent
    if (path / CHECKPOINT).exists():
        return path
    runs = sorted(found.parent for found in path.glob(f"runs/*/{CHECKPOINT}"))
    if not runs:
        raise SetupError(f"{key}{path} is no run's folder: it has no {CHECKPOINT}.")
    if len(runs) > 1:
        names = listing(f"runs/{run.name}" for run in runs)
        raise SetupError(
            f"{key}{path} holds {len(runs)} runs. Name one of {names}. The last column of "
            "comparison.csv has those of each row."
        )
    return runs[0]


def plain_config(
    composed: DictConfig, choices: Mapping[str, str | None], overrides: Sequence[str]
) -> dict[str, Any]:
    _name_choices(composed, choices)
    try:
        config = worked_out(composed)
    except MissingMandatoryValue as error:
        raise SetupError(f"{error.full_key} needs a value: add {error.full_key}=…") from None
    except OmegaConfBaseException as error:
        raise SetupError(f"Cannot work out {error.full_key}: {first_line(error)}") from None
    _make_paths_absolute(config)
    config["lr_source"] = stated_source(
        as_written(composed, "lr"),
        config.get("lr_source"),
        overrides,
        has_preset=bool(choices.get("experiment")),
    )
    pin_init_from(config)
    checked(config)
    _settle_untrained(config)
    if not config["epochs"]:  # only training is divided into stages
        config["parallel"] = "data"
    _settle_lr_scale(config, composed)
    _settle_label_words(config["dataset"])
    _settle_mlp_size(config["model"], overrides)
    _settle_transformers_norm(config["model"])
    if config["lr_source"] in ("tuned", "borrowed"):
        config["lr_source"] = source_in_table(config)
    if config["lr_source"] == "borrowed":
        config["lr"] = rate_for_depth(config)
    return config


def _name_choices(composed: DictConfig, choices: Mapping[str, str | None]) -> None:
    with open_dict(composed):
        for group in GROUPS:
            if not isinstance(composed.get(group), DictConfig):
                raise SetupError(
                    f"{group} must be chosen, not set. In a YAML file, list "
                    f"`- override /{group}: <name>` under `defaults:`."
                )
            name = composed[group].setdefault("name", str(choices[group]))
            if name != choices[group] and choices[group] == "custom":
                raise SetupError(
                    f"{group}.name is not passed to the target. To pass a name, wrap the target in "
                    f"a function; to label it, move its settings to {group}/{name}.yaml."
                )
            if name != choices[group]:
                raise SetupError(
                    f"{group}.name={name} would only relabel {choices[group]}. Choose it with "
                    f"{group}={name}, or `- override /{group}: {name}` under `defaults:`."
                )


def _make_paths_absolute(config: dict[str, Any]) -> None:
    paths = [(config, "data_dir"), (config, "output_dir")]
    paths += [(config["dataset"], key) for key in ("path", "val_path", "test_path")]
    for owner, key in paths:
        if owner.get(key) is not None:
            owner[key] = str(Path(str(owner[key])).expanduser().absolute())
    for group, key in (("model", "arch"), ("dataset", "tokenizer")):  # a folder, or a name
        options = config[group]
        given = config[group].get(key)
        names_files = str(options.get("_target_")).endswith((".hf", ".timm", ".text", ".csv"))
        if names_files and isinstance(given, str) and given and Path(given).expanduser().is_dir():
            options[key] = str(Path(given).expanduser().absolute())
    model = config["model"]
    if model.get("_target_") == "fa_runner.models.torchvision_model":  # a name, or an adapter
        folder = Path(str(model.get("arch"))).expanduser()
        if (folder / "adapter_config.json").is_file():
            model["arch"] = str(folder.absolute())


def _settle_untrained(config: dict[str, Any]) -> None:
    """It takes no step, whatever its sweep has set for the others."""
    if is_untrained(config):
        config.update(epochs=0, compile=False, cuda_graphs=False, preconditioner={"name": "none"})
        config["alignment"]["every"] = 0


def _settle_lr_scale(config: dict[str, Any], composed: DictConfig) -> None:
    """MeZO's default rate for adapters counts on a frozen A, so other factors do not undo that."""
    given = config.get("lr_scale")
    trained = OmegaConf.select(composed, "vars.trained")
    if given and trained and not any("lora_A" in str(key) for key in flatten(given)):
        usual = OmegaConf.select(composed, f"vars.scale_of.{trained}") or {}
        config["lr_scale"] = {**usual, **given}


def _settle_label_words(dataset: dict[str, Any]) -> None:
    """Keys such as true are spelled as result.json will have them, since they name the run."""
    if isinstance(words := dataset.get("label_words"), dict):
        dataset["label_words"] = {
            str(key).lower() if isinstance(key, bool) else key: word for key, word in words.items()
        }


def _settle_transformers_norm(model: dict[str, Any]) -> None:
    if model.get("_target_") == "fa_runner.models.transformer" and model.get("norm") == "auto":
        model["norm"] = "post" if model.get("depth", 2) <= 2 else "pre"


def _settle_mlp_size(model: dict[str, Any], overrides: Sequence[str]) -> None:
    """Leaves either `hidden` or both `width` and `depth`, so that a config says what is built."""
    keys = [key for key in ("width", "depth") if key in model]
    if model.get("_target_") != "fa_runner.models.mlp":
        if str(model.get("_target_")).startswith("fa_runner."):
            for key in (key for key in keys if model[key] is None):
                raise SetupError(f"model.{key} must be a whole number of 1 or more, not None.")
    elif given := [key for key in keys if model[key] is not None]:
        if any(override.lstrip("+").startswith("model.hidden=") for override in overrides):
            raise SetupError(f"model.{given[0]} would replace model.hidden. Give only one of them.")
        hidden = model.get("hidden") or []
        if len(given) < 2 and (not hidden or ("width" not in given and len(set(hidden)) > 1)):
            raise SetupError(f"With model.hidden={hidden}, give both model.width and model.depth.")
        width = model.get("width") or hidden[0]
        depth = model.get("depth") or len(hidden)
        model.update(hidden=None, width=width, depth=depth)
    elif model.get("hidden") is None:
        raise SetupError("model=mlp needs model.hidden, or model.width and model.depth.")
