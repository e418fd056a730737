"""From the command line's overrides to the checked config of every job."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fa_runner.config import overrides as typed_overrides
from fa_runner.config.hydra_compat import Hydra
from fa_runner.config.interpolation import as_written, register_resolvers
from fa_runner.config.overrides import (
    RATE_SEARCH,
    Interval,
    NoSuchOption,
    compose,
    is_searched,
    parsed,
    quoted,
    typed_keys,
)
from fa_runner.config.resolve import plain_config
from fa_runner.config.settings import require_tunable
from fa_runner.errors import SetupError, first_line
from fa_runner.store.format import flatten

_UNSET = {"run": "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}", "sweep": "${output_dir}"}
# The budget of `lr=search`, for the rate and again for each interval beside it.
_TRIALS_PER_KEY = 10


def asked_folder(master: DictConfig, overrides: Sequence[str], multirun: bool) -> str | None:
    """`hydra.run.dir` or `hydra.sweep.dir`, if it is to stand for `output_dir`."""
    kind, other = ("sweep", "run") if multirun else ("run", "sweep")
    key = f"hydra.{kind}.dir"
    typed = typed_keys(overrides)
    if f"hydra.{other}.dir" in typed and key not in typed:
        raise SetupError(
            f"hydra.{other}.dir has no effect {'with' if multirun else 'without'} -m. "
            f"Use {key} or output_dir."
        )
    # Beside output_dir, it still says where a launcher keeps its own files.
    if {key, "output_dir"} <= typed and master.hydra.runtime.choices["hydra/launcher"] == "basic":
        raise SetupError(f"{key} and output_dir mean the same. Give one of them.")
    given = _hydra_section(master, kind)["dir"] != _UNSET[kind]
    if not given or "output_dir" in typed or (master.output_dir and key not in typed):
        return None
    try:
        HydraConfig.instance().set_config(master.copy())
        return str(master.hydra[kind].dir)
    except OmegaConfBaseException as error:
        raise SetupError(f"Cannot work out {key}: {first_line(error)}") from None


def needs_hydras_loop(master: DictConfig) -> bool:
    """Whether anything is asked for that Hydra does around each job. It is slower than ours."""
    hydra = master.hydra
    choices = master.hydra.runtime.choices
    if choices["hydra/sweeper"] != "basic":
        raise SetupError("Only Hydra's basic sweeper is supported. To search, use search.trials.")
    logs = any(choices[f"hydra/{kind}_logging"] not in ("none", None) for kind in ("job", "hydra"))
    uses_job_folder = hydra.job.chdir or hydra.output_subdir is not None or logs
    if _hydra_section(master, "sweep")["subdir"] != "." and not uses_job_folder:
        raise SetupError("hydra.sweep.subdir has no effect: each run has its folder under runs/.")
    asked = uses_job_folder or hydra.verbose or hydra.callbacks or hydra.job.env_set
    return bool(asked or hydra.sweeper.max_batch_size or choices["hydra/launcher"] != "basic")


def shared_environment(master: DictConfig) -> dict[str, str]:
    """The part of `hydra.job.env_set` that is the same for all jobs."""
    written = _hydra_section(master, "job")["env_set"]
    return {name: str(value) for name, value in written.items() if "${" not in str(value)}


def _hydra_section(master: DictConfig, section: str) -> Any:
    return OmegaConf.to_container(master.hydra[section], resolve=False)


@dataclass(frozen=True)
class Planned:
    config: dict[str, Any]
    overrides: list[str]  # from which Hydra composes it
    varied: list[str]  # those of them that the sweep's other jobs do not all share
    provenance: dict[str, Any] = field(default_factory=dict)  # for result.json, such as `command`

    def changed(self, values: dict[str, Any]) -> "Planned":
        return replace(self, config=self.config | values)


class Composer:
    """Composing is slow, so jobs that differ only in seed and rate share one composition."""

    def __init__(self, hydra: Hydra, overrides: Sequence[str]) -> None:
        self._hydra = hydra
        self.parser = OverridesParser.create(config_loader=hydra.config_loader)
        self._searchpath = [o for o in overrides if o.startswith("hydra.searchpath")]
        self._composed = functools.lru_cache(maxsize=64)(self._compose)

    def config(self, overrides: Sequence[str]) -> dict[str, Any]:
        light = [override for override in overrides if override.startswith(("seed=", "lr="))]
        config, choices = self._composed(*(o for o in overrides if o not in light))
        for override in parsed(self.parser, light):
            config[override.key_or_group] = override.value()
        return plain_config(config, choices, overrides)

    def _compose(self, *overrides: str) -> tuple[DictConfig, Any]:
        whole = compose(self._hydra, [*overrides, *self._searchpath], RunMode.RUN)
        keys = [str(key) for key in whole if key != "hydra"]
        return OmegaConf.masked_copy(whole, keys), whole.hydra.runtime.choices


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
        config = self.composer.config(overrides)
        return Planned(config, overrides, job.varied + chosen, job.provenance)

    def record(self, provenance: dict[str, Any]) -> None:
        """Has each job's result say this too."""
        self.jobs = [replace(job, provenance=provenance | job.provenance) for job in self.jobs]


def plan_sweep(hydra: Hydra, arguments: Sequence[str], multirun: bool, new_folder: str) -> Sweep:
    register_resolvers()
    overrides = [typed_overrides.normalised(hydra, argument, multirun) for argument in arguments]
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
        is_typed = any(override.startswith(f"{error.key}=") for override in overrides)
        if not is_typed or error.key.endswith(".name"):  # which would come to refer to itself
            raise
        narrowed = typed_overrides.only_where_it_applies(hydra, overrides, error.key)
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
    folder = asked_folder(master, overrides, multirun)
    if folder or master.output_dir is None:
        master.output_dir = str(Path(folder).expanduser()) if folder else new_folder
        overrides = [*overrides, f"output_dir={quoted(master.output_dir)}"]
    choices = master.hydra.runtime.choices
    searches_rate = as_written(master, "lr") == "search"
    is_sweep = multirun or searches_rate
    if not is_sweep and choices["hydra/launcher"] != "basic":
        raise SetupError("A launcher runs only sweeps. Add -m.")

    sweep = Sweep(
        overrides=overrides,
        multirun=is_sweep,
        composer=composer,
        launcher=choices["hydra/launcher"],
        workers=master.hydra.launcher.get("n_jobs"),
        through_hydra=needs_hydras_loop(master),
        environment=shared_environment(master),
    )
    if is_sweep:
        params = master.hydra.sweeper.params if multirun else None
        preset = [f"{key}={values}" for key, values in (params or {}).items()]
        if searches_rate:  # a file may have asked for it
            preset.insert(0, RATE_SEARCH)
        _expand(sweep, preset, master.limits.jobs)
        _give_default_budget(sweep)
    else:
        own = [o for o in overrides if not o.lstrip("+~").startswith(("hydra.", "hydra/"))]
        sweep.jobs = [Planned(plain_config(master, choices, own), own, [])]
    configs = [job.config for job in sweep.jobs]
    require_tunable(configs[0]["tune"], configs)
    _require_budget(sweep)
    return sweep


def _expand(sweep: Sweep, preset: list[str], most_jobs: Any) -> None:
    """`preset` is a preset's own sweep."""
    composer = sweep.composer
    given = parsed(composer.parser, preset + sweep.overrides)
    # What is typed beats a preset's interval, and may leave its trials nothing to search.
    last = {override.key_or_group: override for override in given}
    sweep.intervals = [Interval.of(o) for o in last.values() if is_searched(o)]
    if not sweep.intervals and any(map(is_searched, given[: len(preset)])):
        preset = [override for override in preset if not override.startswith("search.trials=")]
        given = parsed(composer.parser, preset + sweep.overrides)
    listed = [o for o in given if not o.is_hydra_override() and not is_searched(o)]
    listed += parsed(composer.parser, [i.override(i.at(0.5)) for i in sweep.intervals])
    _require_size(listed, most_jobs)
    each = _each_combination(listed)
    common = set(each[0]).intersection(*each)
    try:
        jobs = [_planned(composer.config(overrides), overrides, common) for overrides in each]
    except SetupError as error:
        if any(str(error).startswith(f"{i.name} must be a whole") for i in sweep.intervals):
            raise SetupError(f"{error} Write its interval as int(interval(8,64)).") from None
        raise
    # Jobs come out the same where a swept variable does not concern them.
    sweep.jobs = list({repr(job.config): job for job in jobs}.values())


def _planned(config: dict[str, Any], overrides: list[str], common: set[str]) -> Planned:
    """An option that goes only to some choices is named as it was typed, and only for those."""
    varied = []
    for override in (it for it in overrides if it not in common):
        typed = override.removeprefix("++vars.")
        group, _, option = typed.partition("=")[0].partition(".")
        if typed == override or not isinstance(config.get(group), dict):
            varied.append(override)
        elif option in config[group]:
            varied.append(typed)
    return Planned(config, overrides, varied)


def _each_combination(overrides: list[Override]) -> list[list[str]]:
    """In the order of Hydra's basic sweeper. The last override of a key wins."""
    choices = {}
    for override in overrides:
        key = override.get_key_element()
        if override.is_sweep_override():
            values = list(override.sweep_string_iterator())
        else:
            values = [override.get_value_element_as_str()]
        choices[key] = [f"{key}={value}" for value in values]
    return [list(combination) for combination in itertools.product(*choices.values())]


def _give_default_budget(sweep: Sweep) -> None:
    has_budget = any(job.config["search"]["trials"] for job in sweep.jobs)
    if has_budget or not any(interval.grows for interval in sweep.intervals):
        return
    trials = _TRIALS_PER_KEY * len(sweep.intervals)
    sweep.jobs = [
        replace(
            job.changed({"search": {"trials": trials}}),
            overrides=[*job.overrides, f"search.trials={trials}"],
        )
        for job in sweep.jobs
    ]


def _require_budget(sweep: Sweep) -> None:
    budgets = {job.config["search"]["trials"] for job in sweep.jobs}
    if len(budgets) > 1:
        raise SetupError("search.trials can have only one value: each row gets the same budget.")
    (trials,) = budgets
    if sweep.intervals and not trials:
        raise SetupError(f"An interval, as for {sweep.intervals[0].name}, needs search.trials=N.")
    if trials and not sweep.intervals:
        raise SetupError(
            "search.trials needs -m and an interval, such as 'mode.gain=interval(0.5,2)', "
            f"or {RATE_SEARCH}."
        )


def _require_sweeps_named(hydra: Hydra, presets: list[str], overrides: list[str]) -> None:
    """Hydra takes no preset's own sweep when it is given several presets."""
    typed = typed_keys(overrides)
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
