"""What makes a job the same as an earlier one, and which of its options would not count."""

import inspect
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from fa_runner.config import instantiate
from fa_runner.config.defaults import written_defaults
from fa_runner.config.overrides import typed_keys
from fa_runner.config.resolve import result_of
from fa_runner.config.sweep import Planned
from fa_runner.data.splits import Data
from fa_runner.errors import SetupError, listing
from fa_runner.jobs.code_digest import code_digests
from fa_runner.jobs.files_read import FilesRead, digest_without_files
from fa_runner.models.published import look_up, lora
from fa_runner.options import declared
from fa_runner.planning.assignment import BUILT_IN
from fa_runner.ranks import world_size
from fa_runner.report.rows import grouped
from fa_runner.rules.base import Rule
from fa_runner.schema import OF_TRAINING, Settings, is_untrained
from fa_runner.store.format import CHECKPOINT, RESULT, flatten, run_name
from fa_runner.store.revisions import revisions_of
from fa_runner.store.runs import Run, earlier_result
from fa_runner.training.setup.adaptation import Adaptation
from fa_runner.training.setup.adapters import trains_no_hidden_layer
from fa_runner.training.setup.data import settled
from fa_runner.training.setup.init_from import StartingPoint
from fa_runner.training.setup.model import takes_output_lr

Result = dict[str, Any]
WITH_OWN_OPTIONS = ("mode", "model", "dataset")


@dataclass(frozen=True)
class Identity:
    """`facts` are the entries of result.json that say what runs."""

    facts: Result
    files: FilesRead

    @classmethod
    def of(cls, settings: Settings, data: Data) -> "Identity":
        published = look_up(settings.plain["model"])
        settings = settled(settings, data)
        code = code_digests(settings.plain)
        start = StartingPoint.of(settings)
        files = FilesRead(settings.plain, code)
        scales = {target["scale"] for target in data.encoding.get("targets", ())}
        adaptation = Adaptation(published, settings, data, start) if published else None
        adapter = published.adapter if published else None
        idle = keys_without_effect(settings.plain, data)
        incidental = _incidental_keys(settings.plain)
        is_new = not (adaptation and adaptation.keeps_output)
        if settings.output_lr and not takes_output_lr(settings, is_new=is_new):
            idle.append("output_lr")
        return cls(
            {
                "seed": settings.seed,
                "data": {
                    "fingerprint": data.fingerprint,
                    "split": data.split_digest,
                    "source": data.title,
                    **({"scaled_targets": True} if scales - {1.0} else {}),
                },
                "revisions": revisions_of(settings.plain, _base_rules(settings)),
                "code": files.versions,
                **({"weights": adaptation.digest()} if adaptation else {}),
                **({"adapter_of": adapter.base} if adapter else {}),
                "no_effect": [*idle, *incidental],
                **({"incidental": incidental} if incidental else {}),
                "config": settings.plain,
                **({"origin": _origin(start, settings, code)} if start else {}),
            },
            files,
        )

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Equal for the jobs that the table will average."""
        return Run(Path(), self.facts).settings

    @property
    def outcome(self) -> Hashable:
        """Equal for jobs that compute and measure the same."""
        seeds = Run(Path(), self.facts).seeds
        alignment = self.facts["config"]["alignment"]
        return frozenset(self.settings.items()), seeds, alignment["every"], alignment.get("samples")

    @cached_property
    def name(self) -> str:
        return run_name(self.facts)

    def folder(self) -> Path:
        """A folder is known by what its result says, so one of another name may be this run's."""
        own = Path(self.facts["config"]["output_dir"], "runs", self.name)
        if own.exists() or not own.parent.is_dir():
            return own
        stem = self.name.rpartition("-")[0] + "-"
        alike = (own.with_name(n) for n in sorted(os.listdir(own.parent)) if n.startswith(stem))  # noqa: PTH208
        return next((folder for folder in alike if _name_in(folder) == self.name), own)

    def require_continues(self, earlier: Result | None, folder: Path) -> None:
        unfinished = earlier and earlier["status"] in ("interrupted", "failed")
        ranks = earlier["ranks"] if earlier else 1
        is_pipeline = self.facts["config"].get("parallel") == "pipeline"
        needs_as_many = unfinished and not is_pipeline and (folder / CHECKPOINT).exists()
        if needs_as_many and ranks != world_size():
            how = f"torchrun --nproc-per-node={ranks}" if ranks > 1 else "fa-run, without torchrun"
            raise SetupError(
                f"{folder} was started on {ranks} rank{'s' * (ranks > 1)}, and would go on with "
                f"{world_size()}.\nGo on with {how}, or delete the folder to start it again."
            )


def _incidental_keys(config: Mapping[str, Any]) -> list[str]:
    """The options that their owner declares to be unable to change a result."""
    keys: list[str] = []
    for group in WITH_OWN_OPTIONS:
        spec = config[group]
        options = declared(instantiate.locate(group, spec)) if spec.get("_target_") else {}
        for name in options.keys() & spec.keys():
            keys += flatten({name: spec[name]}, f"{group}.") if options[name].is_incidental else ()
    return sorted(keys)


def _base_rules(settings: Settings) -> list[str]:
    rule = instantiate.locate("mode", settings.plain["mode"])
    ancestors = getattr(rule, "__mro__", ())
    return [it.__name__ for it in ancestors if it.__module__.startswith("fa_runner.")]


def _name_in(folder: Path) -> str | None:
    try:
        return _recorded_name(folder, (folder / RESULT).stat().st_ctime_ns)
    except (OSError, KeyError):  # there is no result, or not a whole one
        return None


@lru_cache(maxsize=2**14)
def _recorded_name(folder: Path, changed: int) -> str:
    return run_name(earlier_result(folder) or {})


def _origin(start: StartingPoint, settings: Settings, code: Mapping[str, str]) -> Result:
    """Where the weights come from, with a warning if the model's code has changed since."""
    then = digest_without_files(result_of(Path(str(settings.init_from))), "model")
    targets = {
        config["model"]["_target_"] for config in (start.checkpoint["config"], settings.plain)
    }
    if then == code.get("model") and len(targets) == 1:
        return start.origin
    doubt = (
        "The run that it starts from had other or unrecorded code for its model, so the same "
        "weights may now compute something else."
    )
    return start.origin | {"warnings": [doubt]}


def keys_without_effect(config: Mapping[str, Any], data: Data) -> list[str]:
    rule = instantiate.locate("mode", config["mode"])
    ignored = set(getattr(rule, "ignores", ()))
    for ancestor in getattr(rule, "__mro__", ()):
        if not ancestor.__module__.startswith("fa_runner.") and "__init__" in vars(ancestor):
            ignored -= set(inspect.signature(ancestor.__init__).parameters)  # a user's may use it
    for other in (config["mode"]["layers"] or {}).values():
        ignored &= getattr(BUILT_IN.get(str(other).lower()), "ignores", set())
    keys = {f"mode.{option}" for option in ignored} | data.no_effect(config)
    is_pipeline = config.get("parallel") == "pipeline"
    if is_pipeline:
        keys.discard("mode.parts")
    has_micro_batches = is_pipeline and getattr(rule, "uses_transposed_weights", False)
    if config.get("micro_batches") and not has_micro_batches:
        keys.add("micro_batches")
    if is_untrained(config):
        keys |= {key for key in flatten(config) if key.partition(".")[0] in OF_TRAINING}
    if lora.is_offered(config["model"]) and trains_no_hidden_layer(config):
        keys |= {f"model.{key}" for key in lora.KEYS}
    return sorted(keys)


def notes_on(jobs: Sequence[tuple[Planned, Sequence[str]]]) -> list[str]:
    """For each job's idle keys that were typed, or that a file set though no job uses them."""
    nowhere = set.intersection(*(set(keys) for _, keys in jobs))
    defaults = flatten(written_defaults())
    found: dict[str, dict[str, None]] = {}
    for job, keys in jobs:
        typed = typed_keys(job.overrides)
        values = flatten(job.config)
        for key in keys:
            if key.partition(".")[0] in OF_TRAINING and is_untrained(job.config):
                continue  # which goes without saying
            in_file = _has_own_mode(job) and values.get(key) != defaults.get(key)
            if key in typed or (key in nowhere and in_file):
                is_rules = key.startswith(("mode.", "model.lora", "micro_batches"))
                group = "mode" if is_rules else "dataset"
                found.setdefault(key, {})[f"{group}={job.config[group]['name']}"] = None
    return [
        f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect with "
        f"{listing(found[keys[0]])}."
        for keys in grouped(found, lambda key: tuple(found[key]))
    ]


def require_own_defaults(job: Planned) -> None:
    """The config has a value for every shared option, which would replace a user's default."""
    if not _has_own_mode(job):
        return
    spec = job.config["mode"]
    rule = instantiate.locate("mode", spec)
    if rule in BUILT_IN.values() or not (isinstance(rule, type) and issubclass(rule, Rule)):
        return
    defaults = {name: option.default for name, option in declared(rule).items()}
    defaults |= rule.values_for_ancestors()
    shared = declared(Rule)
    for name in (name for name in defaults if name in shared):
        key = f"mode.{name}"
        own = defaults[name]
        usual = written_defaults()["mode"][name]
        is_unset = spec.get(name) == usual and key not in typed_keys(job.overrides)
        if is_unset and own is not inspect.Parameter.empty and own != shared[name].default:
            raise SetupError(
                f"{rule.__name__} has the default {name}={own!r}, and fa-run would replace it by "
                f"{spec.get(name)!r}. Put the class's value into the rule's YAML file, or give "
                f"{key} on the command line."
            )


def _has_own_mode(job: Planned) -> bool:
    """A job that only evaluates takes its options from the earlier run, as a repeat does."""
    if "repeat_of" in job.provenance:
        return False
    return bool(job.config["epochs"] or not job.config["init_from"])
