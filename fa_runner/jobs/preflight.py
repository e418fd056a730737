"""Trying every job's data, model, rule and first step before the first job starts."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fa_runner.config.file_watch import following_paths
from fa_runner.config.instantiate import locate, targets_in
from fa_runner.config.settings import checked
from fa_runner.config.sweep import Planned
from fa_runner.data.splits import Data
from fa_runner.errors import RefusedLimit, SetupError, first_line, listing
from fa_runner.jobs.files_read import forget_reading
from fa_runner.jobs.identity import WITH_OWN_OPTIONS, Identity, notes_on, require_own_defaults
from fa_runner.jobs.machine import choose_device, collected_afterwards, speed_up_cpu
from fa_runner.jobs.tracking import require_usable
from fa_runner.jobs.wiring_notes import Wires, wiring_notes
from fa_runner.options import check_options
from fa_runner.ranks import ranks_as, replicas, world_size
from fa_runner.schema import Settings
from fa_runner.store.runs import Run, earlier_result
from fa_runner.training.measures import Measures, require_measurable
from fa_runner.training.setup.assembly import Assembly, assemble
from fa_runner.training.setup.data import load_data, settled
from fa_runner.training.setup.memory import as_mebibytes, bytes_of
from fa_runner.training.step import Step, StepInput, smallest_batch

_TRIAL_BYTES = 2**27  # the most that a trial step's activations take, and the weights it updates
_TRACEBACK = "HYDRA_FULL_ERROR=1 shows the traceback."
_OUT_OF_MEMORY = (
    "The process ran out of memory before training. Loading a pretrained model can take twice its "
    "weights for a moment. Raise the process's limit, such as ulimit -d, or take a smaller model."
)


class Preflight:
    """Builds each job once before any trains. `run_here` is false on a login node."""

    def __init__(self, *, run_here: bool) -> None:
        forget_reading()
        self._run_here = run_here
        self._tried: set[str] = set()
        self._tries_steps = False
        self._wirings: list[tuple[str, Identity, Wires]] = []
        self.about_data: dict[str, None] = {}
        self.about_options: list[str] = []
        self.about_memory: dict[str, None] = {}  # only in a dry run

    @property
    def wirings(self) -> list[tuple[str, Wires]]:
        """Each one once, with what has it."""
        subjects: dict[str, tuple[dict[str, None], Wires]] = {}
        for subject, _, wires in self._wirings:
            subjects.setdefault(repr(wires), ({}, wires))[0][subject] = None
        return [("; ".join(names), wires) for names, wires in subjects.values()]

    @property
    def about_wiring(self) -> list[str]:
        return wiring_notes([(identity.facts, wires) for _, identity, wires in self._wirings])

    def distinct(self, jobs: Sequence[Planned]) -> list[tuple[Planned, Identity]]:
        """Checks all jobs, and drops those that differ from an earlier one only in idle options."""
        several = len(jobs) > 1 or bool(jobs[0].config["search"]["trials"])
        require_usable(jobs[0].config["wandb"], several=several)
        # A single job is about to take that step anyway, and under torchrun it needs all ranks.
        self._tries_steps = (several or jobs[0].config["dry_run"]) and world_size() == 1
        refusals: list[tuple[str, SetupError]] = []
        identified = [self._without_refused_limits(job, refusals) for job in jobs]
        if {"token", "character"} <= {Run(Path(), i.facts).text_unit for _, i in identified}:
            raise SetupError(
                "Perplexity per token cannot be compared with perplexity per character. Give all "
                "models one dataset.tokenizer, or run them in separate sweeps."
            )
        self.about_options = notes_on([(job, i.facts["no_effect"]) for job, i in identified])
        for limit, refusal in refusals:
            if not any(job.config["mode"][limit] for job, _ in identified):
                raise refusal
        self.about_options += {f"{error.__cause__} It runs without.": None for _, error in refusals}
        origins = (identity.facts.get("origin", {}) for _, identity in identified)
        self.about_options += dict.fromkeys(w for o in origins for w in o.get("warnings", ()))
        self.about_options += _about_changed_files([identity for _, identity in identified])
        kept: dict[Any, tuple[Planned, Identity]] = {}
        for job, identity in identified:
            kept.setdefault(identity.outcome, (job, identity))
        return list(kept.values())

    def folder_name(self, identity: Identity) -> str:
        """The name of the job's folder. Raises if that holds a run that the job cannot continue."""
        folder = identity.folder()
        identity.require_continues(earlier_result(folder), folder)
        return folder.name

    def _without_refused_limits(
        self, job: Planned, refusals: list[tuple[str, SetupError]]
    ) -> tuple[Planned, Identity]:
        """A limit that some rules of a sweep cannot have is for the others."""
        try:
            return job, self.check(job)
        except SetupError as error:
            if not isinstance(error.__cause__, RefusedLimit):
                raise
            limit = error.__cause__.args[1]
            refusals.append((limit, error))
        key = f"mode.{limit}="
        off = None if limit.endswith("_bits") else 0.0
        overrides, varied = (
            [o for o in it if not o.startswith(key)] for it in (job.overrides, job.varied)
        )
        config = job.config | {"mode": job.config["mode"] | {limit: off}}
        overrides.append(f"{key}{json.dumps(off)}")
        without = replace(job, config=config, overrides=overrides, varied=varied)
        return self._without_refused_limits(without, refusals)

    def check(self, job: Planned, shown: bool = True) -> Identity:
        """Loads the job's data, builds its model with the rule attached, and gives its identity."""
        config = job.config
        settings = checked(job.config)
        _check_own_options(config)
        on_cpu = settings.device == "cpu"
        if self._run_here:
            device = choose_device(settings.device)
            if on_cpu := device.type == "cpu":
                speed_up_cpu()
            if settings.cuda_graphs and device.type != "cuda":
                raise SetupError("cuda_graphs=true needs a CUDA GPU.")
        with _explained(f"dataset={settings.dataset.name}"):
            data = load_data(settings)
        self.about_data |= dict.fromkeys(data.notes)
        variants = _variants(config)
        subject = " ".join(f"{g}={config[g]['name']}" for g in ("mode", "dataset", "model"))
        with _explained(subject):
            require_own_defaults(job)
            identity = Identity.of(settings, data)
            if not variants <= self._tried:
                with collected_afterwards(), identity.files.watched(), ranks_as(settings.parallel):
                    wires, step_bytes = self._build(settled(settings, data), data, on_cpu)
                identity.files.require_older_than_unrecorded_runs()
                self._tried |= variants
                if shown:
                    self._wirings.append((subject, identity, wires))
                if shown and step_bytes:
                    self._note_memory(subject, job, step_bytes)
        return identity

    def _note_memory(self, subject: str, job: Planned, step_bytes: int) -> None:
        varied = [it for it in job.varied if not it.startswith(("seed=", "lr="))]
        name = " ".join(dict.fromkeys([*subject.split(), *varied]))
        self.about_memory[f"{name}: a step holds {as_mebibytes(step_bytes)}."] = None

    def _build(self, settings: Settings, data: Data, on_cpu: bool) -> tuple[Wires, int | None]:
        """Gives the wiring and, in a dry run, what a step holds.

        `on_cpu` says whether the job will run where it is tried.
        """
        with following_paths():
            parts = assemble(settings, data, torch.device("cpu"))
        try:
            _require_enough_samples(settings, parts)
            wires = parts.wiring()
            require_measurable(parts)
            if self._tries_steps and settings.epochs and not parts.stage:  # which has had two
                # Its class may keep a state, which the runs share.
                with parts.rule.state.preserved():
                    _try_step(settings, parts, on_cpu)
            step_bytes = None
            if settings.dry_run and not (parts.is_untrained or parts.stage):
                with suppress(Exception):  # a run would go on without its cost, too
                    step_bytes = parts.cost.step_bytes
            return wires, step_bytes
        finally:
            parts.rule.remove()


def _about_changed_files(identities: Sequence[Identity]) -> list[str]:
    notes: dict[str, None] = {}
    for identity in identities:
        for group, changed in identity.files.changed.items():
            if changed:
                files = listing(sorted(changed))
                notes[f"What the {group} reads has changed, so its runs are new: {files}."] = None
    return list(notes)


def _check_own_options(config: Mapping[str, Any]) -> None:
    for group in WITH_OWN_OPTIONS:
        options = dict(config[group])
        if options.get("update_in_forward") == "auto":  # the runner decides it for the rule
            del options["update_in_forward"]
        if options.get("_target_"):
            with _explained(f"{group}={options['name']}"):
                check_options(locate(group, options), options, f"{group}.")


def _variants(config: Mapping[str, Any]) -> set[str]:
    """A job is built unless earlier ones had all of these.

    Our own code and PyTorch's take any seed and any rate. Other code is tried with each.
    """

    def is_foreign(*groups: str) -> bool:
        targets = (target for group in groups for target in targets_in(config[group]))
        return not all(target.startswith(("fa_runner.", "torch.")) for target in targets)

    rest = {key: value for key, value in config.items() if key not in ("seed", "lr")}
    variants = [rest]
    if is_foreign("optimizer"):
        variants.append(rest | {"lr": config["lr"]})
    if config["init_from"] or is_foreign("model", "mode", "preconditioner"):
        variants.append(rest | {"seed": config["seed"]})
    return set(map(json.dumps, variants))


def _with_keys(message: str) -> str:
    """The hooks advise an argument of `attach`, which a job has as a key."""
    return message.replace(" with taps=[...]", " with mode.taps=[...]")


@contextmanager
def _explained(subject: str) -> Iterator[None]:
    """What fails here is most often a user's own model or data."""
    try:
        yield
    except SetupError as error:
        advice = f"\n{_OUT_OF_MEMORY}" if _ran_out_of_memory(error.__cause__) else ""
        raise SetupError(f"{subject}: {_with_keys(str(error))}{advice}") from error
    except Exception as error:
        said = "\n".join([first_line(error), *getattr(error, "__notes__", ())])
        advice = _OUT_OF_MEMORY if _ran_out_of_memory(error) else _TRACEBACK
        message = f"{subject}: {type(error).__name__}: {_with_keys(said)}\n{advice}"
        raise SetupError(message) from error


def _ran_out_of_memory(error: BaseException | None) -> bool:
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error)


def _require_enough_samples(settings: Settings, parts: Assembly) -> None:
    least = smallest_batch(parts.model)
    if min(settings.batch_size, len(parts.splits.train)) < least:
        normalises = least > replicas()
        reason = "batch normalisation needs two samples" if normalises else "a sample is needed"
        raise SetupError(f"batch_size must be at least {least}: {reason} in each process.")
    if settings.search.trials and not parts.splits.val:
        raise SetupError("A search chooses on the validation set. Set val_fraction above 0.")


def _try_step(settings: Settings, parts: Assembly, on_cpu: bool) -> None:
    """Some faults of a rule, a loss, a metric or an optimizer show only in a step."""
    samples = min(settings.batch_size, max(2, _TRIAL_BYTES // parts.activations.total))
    inputs, targets = parts.splits.train.head(samples)
    parts.bf16 &= on_cpu
    try:
        if on_cpu and parts.task.own_metric:
            Measures(settings, parts).scores(parts.splits)
        step = Step(settings, parts)
        batch = StepInput(inputs, targets, torch.arange(len(targets)), settings.lr, 1.0)
        step.gradients(batch, parts.optimizer if parts.steps_in_place else None)
        if not parts.steps_in_place and bytes_of(parts.model.parameters()) <= _TRIAL_BYTES:
            parts.optimizer.step()
    except FloatingPointError:
        pass  # to diverge is a result
    except Exception as error:
        if on_cpu or isinstance(error, SetupError):  # a user's code may need its GPU
            raise
