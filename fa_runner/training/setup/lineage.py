"""The data that a starting point's weights were trained on, and keeping it out of the scores."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fa_runner.config.resolve import digest_of
from fa_runner.config.settings import checked
from fa_runner.data.holdout import INDEPENDENT
from fa_runner.data.splits import Data
from fa_runner.data.traces import TEXT, UNKNOWN, Trace
from fa_runner.errors import SetupError
from fa_runner.models.published.adapter_folder import TRAINED_ON, AdapterFolder, names_digest
from fa_runner.schema import Settings
from fa_runner.store.checkpoints import read_checkpoint
from fa_runner.store.migrations.deferred import lineage_of, training_trace_of

Checkpoint = dict[str, Any]
Reload = Callable[[Settings, Checkpoint], Data]  # the settings' data, split as for that run


def inherited_by(run: Checkpoint, settings: Settings, reload: Reload) -> list[Trace]:
    """What the run's first weights had been trained on."""
    return [trace or UNKNOWN for trace in lineage_of(run, _Tracer(settings, reload))]


def learned_by(run: Checkpoint, settings: Settings, reload: Reload) -> list[Trace]:
    """What the run's last weights have been trained on."""
    traces = inherited_by(run, settings, reload)
    if not run["config"]["epochs"]:
        return traces
    own = training_trace_of(run, _Tracer(settings, reload)) or UNKNOWN
    return [*(trace for trace in traces if not _are_equal(trace, own)), own]


def of_adapter(adapter: AdapterFolder, data: Data, settings: Settings) -> list[Trace]:
    """What an adapter that one of our runs saved has been trained on."""
    traces = adapter.traces()
    if traces is None and settings.dataset.group != INDEPENDENT:
        raise SetupError(
            f"The adapter in {adapter.path} has lost its {TRAINED_ON}, so it may have learned what "
            "is held out now. Put that back; or, if no sample is in both, set dataset.group=none."
        )
    had_text = any(trace["kind"] == TEXT for trace in traces or ())
    has_other_tokens = adapter.record["names_digest"] != names_digest(data.classes)
    if had_text and data.is_running_text and has_other_tokens:
        raise SetupError(
            f"The adapter in {adapter.path} was trained with other tokens, so its text cannot be "
            "compared with this one. Use the dataset.tokenizer that its run had."
        )
    return [UNKNOWN] if traces is None else traces


class _Tracer:
    """Reads data and runs for the migration, where a checkpoint has no traces."""

    def __init__(self, settings: Settings, reload: Reload) -> None:
        self.config = settings.plain
        self._settings = settings
        self._reload = reload

    def trace(self, run: Checkpoint, config: Mapping[str, Any]) -> Trace | None:
        data = self._reload(checked(config), run)
        has_its_split = data.is_running_text or data.split_digest == run["split"]
        if data.fingerprint == run["fingerprint"] and has_its_split:
            return data.trace(run["config"]["seed"])
        return None

    def learned_in(self, folder: Path, digest: str) -> list[Trace] | None:
        if digest_of(folder) != digest:
            return None
        return learned_by(read_checkpoint(folder), self._settings, self._reload)


def unseen(data: Data, lineage: Sequence[Trace], settings: Settings) -> Data:
    """With the `lineage`, and with nothing of it held out."""
    traces = [trace for trace in lineage if trace["kind"] == data.kind]
    if settings.dataset.group == INDEPENDENT:
        traces = []
    elif traces and data.holdout.group != INDEPENDENT:
        own = data.trace(settings.seed)  # which the split keeps apart already
        traces = [trace for trace in traces if not _are_equal(trace, own)]
    return data.after(lineage, traces, settings.seed)


def doubts_about(data: Data, settings: Settings) -> list[str]:
    """Refuses data that cannot be compared with its lineage, or warns if the user takes it on."""
    others = [trace["kind"] for trace in data.lineage if trace["kind"] != data.kind]
    if not others:
        return []
    if settings.dataset.group == INDEPENDENT:
        return [
            "The run that it starts from had other data, in a form that cannot be compared with "
            "this, so it may have trained on what is held out now."
        ]
    cause = f"was trained on {others[0]}, which cannot be compared with {data.kind}"
    remedy = "Give both runs their data in one form"
    if None in others:
        cause = "goes back to a run of version 0.2.0 or before whose data cannot be found as it was"
        remedy = "Put that data back, or train that run again in a new output_dir"
    subject = "init_from" if settings.init_from else "The adapter in model.arch"
    raise SetupError(
        f"{subject} {cause}, so it may have learned what is held out now. {remedy}; or, if no "
        "sample is in both, set dataset.group=none."
    )


def _are_equal(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    if first["kind"] is None or first["kind"] != second["kind"]:
        return False
    return torch.equal(first["digests"], second["digests"])
