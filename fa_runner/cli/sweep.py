"""From the command line's overrides to the checked config of every job."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fa_runner.cli.resolve import plain_config, register_resolvers
from fa_runner.cli.schema import GROUPS, require_tunable
from fa_runner.errors import SetupError, first_line, suggestion
from fa_runner.results import flatten

_PATH_KEYS = ("data_dir", "output_dir", "dataset.path")


@dataclass
class Sweep:
    overrides: list[str]  # as Hydra takes them
    jobs: list[dict[str, Any]]
    varied: list[list[str]]  # for each job, its values of the swept keys
    launcher: str
    workers: int | None  # joblib's n_jobs


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def plan_sweep(hydra: Hydra, arguments: Sequence[str], multirun: bool, new_folder: str) -> Sweep:
    register_resolvers()
    overrides = [_normalised(hydra, argument, multirun) for argument in arguments]
    parser = OverridesParser.create(config_loader=hydra.config_loader)
    for override in _parsed(parser, overrides):
        if override.is_sweep_override() and (not multirun or override.key_or_group == "output_dir"):
            fix = "It can have only one." if multirun else "Add -m to sweep over them."
            raise SetupError(f"{override.input_line} gives several values. {fix}")
    master = _compose(hydra, overrides, RunMode.MULTIRUN)
    if master.output_dir is None:
        master.output_dir = new_folder
        overrides.append(f"output_dir={quoted(new_folder)}")
    choices = master.hydra.runtime.choices
    if not multirun and choices["hydra/launcher"] != "basic":
        raise SetupError("A launcher runs only sweeps. Add -m.")

    if choices["hydra/sweeper"] != "basic":
        raise SetupError("Only Hydra's basic sweeper is supported. List the values to try.")

    jobs, varied = (
        _expand(hydra, parser, master, overrides)
        if multirun
        else ([plain_config(master, choices)], [[]])
    )
    require_tunable(jobs[0]["tune"], jobs)
    workers = master.hydra.launcher.get("n_jobs")
    return Sweep(overrides, jobs, varied, choices["hydra/launcher"], workers)


def _expand(
    hydra: Hydra, parser: OverridesParser, master: DictConfig, overrides: list[str]
) -> tuple[list[dict[str, Any]], list[list[str]]]:
    preset = [f"{key}={values}" for key, values in (master.hydra.sweeper.params or {}).items()]
    swept = [o for o in _parsed(parser, preset + overrides) if not o.is_hydra_override()]
    _require_size(swept, master.limits.jobs)
    each = BasicSweeper.split_arguments(swept, None)[0]
    common = set(each[0]).intersection(*each)
    searchpath = [override for override in overrides if override.startswith("hydra.searchpath")]
    configs = _job_configs(hydra, parser, [[*job, *searchpath] for job in each])
    # Jobs come out the same where a swept variable does not concern them.
    distinct = {repr(config): (config, job) for config, job in zip(configs, each, strict=True)}
    varied = [[o for o in job if o not in common] for _, job in distinct.values()]
    return [config for config, _ in distinct.values()], varied


def _job_configs(
    hydra: Hydra, parser: OverridesParser, jobs: list[list[str]]
) -> Iterator[dict[str, Any]]:
    """Composing is slow, so jobs that differ only in seed and rate share one composition."""

    @functools.lru_cache(maxsize=64)
    def composed(*overrides: str) -> tuple[DictConfig, Any]:
        whole = _compose(hydra, list(overrides), RunMode.RUN)
        keys = [str(key) for key in whole if key != "hydra"]
        return OmegaConf.masked_copy(whole, keys), whole.hydra.runtime.choices

    for overrides in jobs:
        light = [override for override in overrides if override.startswith(("seed=", "lr="))]
        config, choices = composed(*(override for override in overrides if override not in light))
        for override in _parsed(parser, light):
            config[override.key_or_group] = override.value()
        yield plain_config(config, choices)


def _normalised(hydra: Hydra, argument: str, multirun: bool) -> str:
    key, equals, value = argument.partition("=")
    if not equals and not key.startswith("~"):
        raise SetupError(f"'{argument}' is not of the form key=value. See fa-run --help.")
    key = "experiment" if key == "+experiment" else key
    if key in _PATH_KEYS and value and value[0] not in "'\"$":
        # Hydra's grammar has no room for the accents, brackets and = of real paths.
        parts = value.split(",") if multirun and key != "output_dir" else [value]
        value = ",".join(map(quoted, parts))
    elif key in (*GROUPS, "experiment") and re.fullmatch(r"[\w,\- ]+", value) and value != "null":
        options = hydra.config_loader.get_group_options(key)
        by_lower = {option.lower(): option for option in options}
        names = [name.strip() for name in value.split(",")]
        for name in names:
            if name.lower() not in by_lower:
                raise SetupError(f"Unknown {key} '{name}'. {suggestion(name, options)}")
        value = ",".join(dict.fromkeys(n if n in options else by_lower[n.lower()] for n in names))
    return f"{key}{equals}{value}"


def _parsed(parser: OverridesParser, overrides: list[str]) -> list[Override]:
    try:
        return parser.parse_overrides(overrides)
    except HydraException as error:
        raise SetupError(
            f"Cannot read '{getattr(error, 'override', overrides)}': {first_line(error)}.\n"
            "Write lists as key=[1,2], and put a value with special characters in \"'quotes'\"."
        ) from None


def _require_size(overrides: list[Override], limit: Any) -> None:
    if not isinstance(limit, int | float):
        return  # the schema says what is wrong with it
    sizes = {}
    for override in overrides:
        if override.is_sweep_override() and not override.is_discrete_sweep():
            raise SetupError(f"{override.input_line} is no list of values. Write them out.")
        values = override.sweep_string_iterator() if override.is_sweep_override() else iter("1")
        sizes[override.key_or_group] = sum(1 for _ in itertools.islice(values, int(limit) + 1))
    if not all(sizes.values()):
        raise SetupError(f"The sweep over {min(sizes, key=sizes.__getitem__)} has no values.")
    if math.prod(sizes.values()) > limit:
        raise SetupError(f"The sweep has more than {limit:,} jobs. Split it, or raise limits.jobs.")


def _compose(hydra: Hydra, overrides: list[str], mode: RunMode) -> DictConfig:
    try:
        return hydra.compose_config("config", overrides, mode)
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        hint = suggestion(name, error.options) if error.options else ""
        if group == "hydra/launcher":
            hint = "Install the launcher with the extra `joblib` or `slurm`."
        raise SetupError(f"Unknown {group or 'config'} '{name}'. {hint}") from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        if isinstance(error, SetupError):
            raise
        unknown = re.match(r"Could not override '([^']+)'\.\nTo append", str(error))
        if not unknown:
            cause = f": {first_line(error.__cause__)}" if error.__cause__ else ""
            raise SetupError(first_line(error) + cause) from None
    key = unknown[1]
    rest = _compose(hydra, [o for o in overrides if not o.startswith(f"{key}=")], mode)
    known: Any = OmegaConf.to_container(rest)
    group = key.partition(".")[0]
    keys = [*GROUPS, "experiment", *(k for k in flatten(known) if not k.startswith("hydra."))]
    if group not in GROUPS:
        raise SetupError(f"Unknown key '{key}'. {suggestion(key, keys)}")
    options = [option for option in known[group] if option != "_target_"]
    raise SetupError(
        f"{group}={rest.hydra.runtime.choices[group]} has no option '{key.partition('.')[2]}'. "
        + (suggestion(key.partition(".")[2], options) if options else "")
        + f"\nTo pass its target an argument that is not listed, write +{key}=…"
    )
