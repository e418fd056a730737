"""From the command line's overrides to the checked config of every job."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from fa_runner.config.hydra_compat import Hydra, each_combination
from fa_runner.config.overrides import (
    NoSuchOption,
    compose,
    normalised,
    only_where_it_applies,
    parsed,
    quoted,
)
from fa_runner.config.resolve import plain_config, register_resolvers
from fa_runner.config.schema import require_tunable
from fa_runner.errors import SetupError
from fa_runner.results import flatten


@dataclass
class Sweep:
    overrides: list[str]  # as Hydra takes them
    jobs: list[dict[str, Any]]
    varied: list[list[str]]  # for each job, its values of the swept keys
    launcher: str
    workers: int | None  # joblib's n_jobs


def plan_sweep(hydra: Hydra, arguments: Sequence[str], multirun: bool, new_folder: str) -> Sweep:
    register_resolvers()
    overrides = [normalised(hydra, argument, multirun) for argument in arguments]
    return (
        _plan_leniently(hydra, overrides, new_folder)
        if multirun
        else _plan(hydra, overrides, False, new_folder)
    )


def _plan_leniently(hydra: Hydra, overrides: list[str], new_folder: str) -> Sweep:
    """In a sweep, it is enough that some of the jobs have an option."""
    try:
        return _plan(hydra, overrides, True, new_folder)
    except NoSuchOption as error:
        if not any(override.startswith(f"{error.key}=") for override in overrides):
            raise
        narrowed = only_where_it_applies(hydra, overrides, error.key)
        sweep = _plan_leniently(hydra, narrowed, new_folder)
        if not any(error.key in flatten(job) for job in sweep.jobs):
            raise
        return sweep


def _plan(hydra: Hydra, overrides: list[str], multirun: bool, new_folder: str) -> Sweep:
    parser = OverridesParser.create(config_loader=hydra.config_loader)
    for override in parsed(parser, overrides):
        if override.is_sweep_override() and (not multirun or override.key_or_group == "output_dir"):
            fix = "It can have only one." if multirun else "Add -m to sweep over them."
            raise SetupError(f"{override.input_line} gives several values. {fix}")
        if override.is_sweep_override() and override.key_or_group == "experiment":
            _require_sweeps_named(hydra, list(override.sweep_string_iterator()), overrides)
    master = compose(hydra, overrides, RunMode.MULTIRUN)
    if master.output_dir is None:
        master.output_dir = new_folder
        overrides = [*overrides, f"output_dir={quoted(new_folder)}"]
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
    swept = [o for o in parsed(parser, preset + overrides) if not o.is_hydra_override()]
    _require_size(swept, master.limits.jobs)
    each = each_combination(swept)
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
        whole = compose(hydra, list(overrides), RunMode.RUN)
        keys = [str(key) for key in whole if key != "hydra"]
        return OmegaConf.masked_copy(whole, keys), whole.hydra.runtime.choices

    for overrides in jobs:
        light = [override for override in overrides if override.startswith(("seed=", "lr="))]
        config, choices = composed(*(override for override in overrides if override not in light))
        for override in parsed(parser, light):
            config[override.key_or_group] = override.value()
        yield plain_config(config, choices)


def _require_sweeps_named(hydra: Hydra, presets: list[str], overrides: list[str]) -> None:
    """Hydra takes no preset's own sweep when it is given several presets."""
    typed = {override.partition("=")[0].lstrip("+") for override in overrides}
    for preset in presets:
        sweeper = compose(hydra, [f"experiment={preset}"], RunMode.MULTIRUN).hydra.sweeper
        for key, values in (sweeper.params or {}).items():
            if key not in typed:
                raise SetupError(
                    f"With several presets, {preset} loses its own sweep. Add {key}={values}, "
                    "or run each preset on its own into one output_dir."
                )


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
