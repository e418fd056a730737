"""From the command line's overrides to the checked config of every job."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig

from fa_runner.config import hydra_keys
from fa_runner.config.hydra_compat import Hydra, each_combination
from fa_runner.config.intervals import Interval
from fa_runner.config.overrides import (
    NoSuchOption,
    compose,
    normalised,
    only_where_it_applies,
    parsed,
    quoted,
)
from fa_runner.config.planned import Composer, Planned
from fa_runner.config.resolve import plain_config, register_resolvers
from fa_runner.config.schema import require_tunable
from fa_runner.errors import SetupError
from fa_runner.store.format import flatten


@dataclass
class Sweep:
    overrides: list[str]  # as Hydra takes them
    multirun: bool
    composer: Composer
    launcher: str
    workers: int | None  # joblib's n_jobs
    through_hydra: bool
    environment: dict[str, str]
    jobs: list[Planned] = field(default_factory=list)  # with each interval at its middle
    intervals: list[Interval] = field(default_factory=list)

    def at(self, job: Planned, values: Mapping[Interval, float]) -> Planned:
        """The same job at other points of its intervals."""
        keys = {interval.key for interval in values}
        chosen = [interval.override(value) for interval, value in values.items()]
        overrides = [o for o in job.overrides if o.partition("=")[0] not in keys] + chosen
        return Planned(self.composer.config(overrides), overrides, job.varied + chosen)


def plan_sweep(hydra: Hydra, arguments: Sequence[str], multirun: bool, new_folder: str) -> Sweep:
    register_resolvers()
    overrides = [normalised(hydra, argument, multirun) for argument in arguments]
    if multirun:
        return _plan_leniently(hydra, overrides, new_folder)
    master = _master(hydra, overrides)
    if master.hydra.mode == RunMode.MULTIRUN:
        return plan_sweep(hydra, arguments, True, new_folder)
    return _plan(hydra, master, overrides, False, new_folder)


def _plan_leniently(hydra: Hydra, overrides: list[str], new_folder: str) -> Sweep:
    """In a sweep, it is enough that some of the jobs have an option."""
    try:
        return _plan(hydra, _master(hydra, overrides), overrides, True, new_folder)
    except NoSuchOption as error:
        if not any(override.startswith(f"{error.key}=") for override in overrides):
            raise
        narrowed = only_where_it_applies(hydra, overrides, error.key)
        sweep = _plan_leniently(hydra, narrowed, new_folder)
        if not any(error.key in flatten(job.config) for job in sweep.jobs):
            raise
        return sweep


def _master(hydra: Hydra, overrides: list[str]) -> DictConfig:
    """The config of all that is not swept."""
    parsed(Composer(hydra, overrides).parser, overrides)  # for its words on what cannot be read
    return compose(hydra, overrides, RunMode.MULTIRUN)


def _plan(
    hydra: Hydra, master: DictConfig, overrides: list[str], multirun: bool, new_folder: str
) -> Sweep:
    composer = Composer(hydra, overrides)
    for override in parsed(composer.parser, overrides):
        if override.is_sweep_override() and (not multirun or override.key_or_group == "output_dir"):
            fix = "It can have only one." if multirun else "Add -m to sweep over them."
            raise SetupError(f"{override.input_line} gives several values. {fix}")
        if override.is_discrete_sweep() and override.key_or_group == "experiment":
            _require_sweeps_named(hydra, list(override.sweep_string_iterator()), overrides)
    folder = hydra_keys.asked_folder(master, overrides, multirun)
    if folder or master.output_dir is None:
        master.output_dir = str(Path(folder).expanduser()) if folder else new_folder
        overrides = [*overrides, f"output_dir={quoted(master.output_dir)}"]
    choices = master.hydra.runtime.choices
    if not multirun and choices["hydra/launcher"] != "basic":
        raise SetupError("A launcher runs only sweeps. Add -m.")

    sweep = Sweep(
        overrides,
        multirun,
        composer,
        choices["hydra/launcher"],
        master.hydra.launcher.get("n_jobs"),
        hydra_keys.needs_hydras_loop(master),
        hydra_keys.shared_environment(master),
    )
    if multirun:
        _expand(sweep, master)
    else:
        own = [o for o in overrides if not o.lstrip("+~").startswith(("hydra.", "hydra/"))]
        sweep.jobs = [Planned(plain_config(master, choices, own), own, [])]
    configs = [job.config for job in sweep.jobs]
    require_tunable(configs[0]["tune"], configs)
    _require_budget(sweep)
    return sweep


def _expand(sweep: Sweep, master: DictConfig) -> None:
    composer = sweep.composer
    preset = [f"{key}={values}" for key, values in (master.hydra.sweeper.params or {}).items()]
    given = parsed(composer.parser, preset + sweep.overrides)
    # What is typed beats a preset's interval, as it does a preset's list.
    last = {override.key_or_group: override for override in given}
    sweep.intervals = [Interval.of(o) for o in last.values() if o.is_interval_sweep()]
    listed = [o for o in given if not o.is_hydra_override() and not o.is_interval_sweep()]
    listed += parsed(composer.parser, [i.override(i.at(0.5)) for i in sweep.intervals])
    _require_size(listed, master.limits.jobs)
    each = each_combination(listed)
    common = set(each[0]).intersection(*each)
    try:
        jobs = [Planned(composer.config(j), j, [o for o in j if o not in common]) for j in each]
    except SetupError as error:
        if any(str(error).startswith(f"{i.name} must be a whole") for i in sweep.intervals):
            raise SetupError(f"{error} Write its interval as int(interval(8,64)).") from None
        raise
    # Jobs come out the same where a swept variable does not concern them.
    sweep.jobs = list({repr(job.config): job for job in jobs}.values())


def _require_budget(sweep: Sweep) -> None:
    budgets = {job.config["search"]["trials"] for job in sweep.jobs}
    if len(budgets) > 1:
        raise SetupError("search.trials can have only one value: each row gets the same budget.")
    (trials,) = budgets
    if sweep.intervals and not trials:
        raise SetupError(f"An interval, as for {sweep.intervals[0].name}, needs search.trials=N.")
    if trials and not sweep.intervals:
        raise SetupError(
            "search.trials needs -m and an interval, such as 'lr=tag(log,interval(1e-5,1e-1))'."
        )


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
        values = override.sweep_string_iterator() if override.is_sweep_override() else iter("1")
        sizes[override.key_or_group] = sum(1 for _ in itertools.islice(values, int(limit) + 1))
    if not all(sizes.values()):
        raise SetupError(f"The sweep over {min(sizes, key=sizes.__getitem__)} has no values.")
    if math.prod(sizes.values()) > limit:
        raise SetupError(f"The sweep has more than {limit:,} jobs. Split it, or raise limits.jobs.")
