"""The data that a starting point's weights were trained on, and keeping it out of the scores."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fa_runner.config.resolve import digest_of
from fa_runner.config.settings import Settings, checked
from fa_runner.data.holdout import INDEPENDENT
from fa_runner.data.splits import Data
from fa_runner.data.traces import UNKNOWN, Trace
from fa_runner.errors import SetupError
from fa_runner.store.folder import read_checkpoint

Checkpoint = dict[str, Any]
Reload = Callable[[Settings, Checkpoint], Data]  # the settings' data, split as for that run


def inherited_by(run: Checkpoint, settings: Settings, reload: Reload) -> list[Trace]:
    """What the run's first weights had been trained on.

    Version 0.2.0 kept too little of that, so the runs behind one of its own are read again.
    """
    if "lineage" in run:
        return run["lineage"]
    config = run["config"]
    had_the_same_data = run["origin"] and run["inherited"] is None and not run["leaks"]
    if not config["init_from"] or (had_the_same_data and config["epochs"]):
        return []
    if had_the_same_data:
        return [_traced_again(run, settings, reload)]
    with contextlib.suppress(SetupError):
        folder = Path(config["init_from"])
        if digest_of(folder) == config["init_digest"]:
            return learned_by(read_checkpoint(folder), settings, reload)
    return [UNKNOWN]


def learned_by(run: Checkpoint, settings: Settings, reload: Reload) -> list[Trace]:
    """What the run's last weights have been trained on."""
    traces = inherited_by(run, settings, reload)
    if not run["config"]["epochs"]:
        return traces
    own = run["trained_on"] if "lineage" in run else _traced_again(run, settings, reload)
    return [*(trace for trace in traces if not _are_equal(trace, own)), own]


def _traced_again(run: Checkpoint, settings: Settings, reload: Reload) -> Trace:
    """From today's data if that is the run's, or else from the files that the run names."""
    then = run["config"] | {"init_from": None, "epochs": 1}
    for config in (settings.plain, then, then | {"data_dir": settings.data_dir}):
        with contextlib.suppress(SetupError):
            data = reload(checked(config), run)
            has_its_split = data.is_running_text or data.split_digest == run["split"]
            if data.fingerprint == run["fingerprint"] and has_its_split:
                return data.trace(then["seed"])
    return UNKNOWN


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
    raise SetupError(
        f"init_from {cause}, so it may have learned what is held out now. {remedy}; or, if no "
        "sample is in both, set dataset.group=none."
    )


def _are_equal(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    if first["kind"] is None or first["kind"] != second["kind"]:
        return False
    return torch.equal(first["digests"], second["digests"])
