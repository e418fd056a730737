"""What an old checkpoint does not say, and only the run's code or data can tell.

That takes an import or a data set, so it is found when it is asked for, and not as the file is
read. The callers hand in the means.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from fa_runner.errors import SetupError

Record = dict[str, Any]


def has_own_prediction(checkpoint: Record, locate_rule: Callable[[Record], Any]) -> bool:
    """Format 1 did not record it for a user's rule, so the rule's class is asked."""
    if checkpoint["own_prediction"] is not None:
        return checkpoint["own_prediction"]
    spec = checkpoint["config"]["mode"]
    try:
        rule = locate_rule(spec)
    except SetupError:
        warnings.warn(
            f"{spec['_target_']} cannot be imported, and the checkpoint does not say whether it "
            "has a prediction of its own. The model gives its plain output.",
            stacklevel=3,
        )
        return False
    return rule.has_own_prediction()


class Tracer(Protocol):
    """Reads data and runs again. Both methods give None for what is no longer as it was."""

    @property
    def config(self) -> Mapping[str, Any]:
        """Of the run that is about to start."""

    def trace(self, run: Record, config: Mapping[str, Any]) -> Record | None:
        """Of the run's training samples, from the data that this config names."""

    def learned_in(self, folder: Path, digest: str) -> list[Record] | None: ...


def lineage_of(run: Record, tracer: Tracer) -> list[Record | None]:
    """What the run's first weights were trained on, with None for what cannot be found.

    Format 2 kept too little of that, so the runs behind one of its own are read again.
    """
    if "lineage" in run:
        return run["lineage"]
    config = run["config"]
    had_the_same_data = run["origin"] and run["inherited"] is None and not run["leaks"]
    if not config["init_from"] or (had_the_same_data and config["epochs"]):
        return []
    if had_the_same_data:
        return [training_trace_of(run, tracer)]
    with contextlib.suppress(SetupError):
        learned = tracer.learned_in(Path(config["init_from"]), config["init_digest"])
        if learned is not None:
            return [*learned]
    return [None]


def training_trace_of(run: Record, tracer: Tracer) -> Record | None:
    """Of the run's own training samples. Format 2 had traces of another kind."""
    if "lineage" in run:
        return run["trained_on"]
    for config in _places_of_data(run, tracer.config):
        with contextlib.suppress(SetupError):
            if trace := tracer.trace(run, config):
                return trace
    return None


def _places_of_data(run: Record, today: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Today's data may be the run's, or else the files that the run names."""
    then = run["config"] | {"init_from": None, "epochs": 1}
    yield today
    yield then
    yield then | {"data_dir": today["data_dir"]}
