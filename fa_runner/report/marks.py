"""What a reader has to know of a run beside its score: at chance, a risen loss, unmoved weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fa_runner.errors import listing
from fa_runner.schema import is_untrained
from fa_runner.store.format import R2
from fa_runner.store.runs import Run

Chance = Mapping[str, Any]  # the entry of result.json

# A rise of the training loss counts if it exceeds all of these.
_RISE_OF_LOWEST = 0.1  # times the lowest loss
_RISE_OF_GUESSING = 0.05  # times the loss of guessing
_RISE_OF_NOISE = 3.0  # times the loss of guessing, over the root of the number of rows
_RISE_OF_FIRST = 0.5  # times the first epoch's loss, where that of guessing is unknown
_ABOVE_START = 1.5  # times the initial loss, of which one batch gives only a rough estimate

_LITTLE_MOVEMENT = 0.01
_NO_MOVEMENT = 1e-6  # rounding


@dataclass(frozen=True)
class Kind:
    words: str  # for a cell
    symbol: str  # for the paper's table
    legend: str
    disqualifies: bool  # such a row is never bold, and has no difference from another
    find: Callable[[Run, Chance], str | None]  # the evidence, if the run is of this kind


@dataclass(frozen=True)
class Mark:
    kind: Kind
    evidence: Mapping[str, str]  # by the folder's name of each run that has it
    runs: int  # how many the row has

    @property
    def is_partial(self) -> bool:
        return len(self.evidence) < self.runs

    @property
    def text(self) -> str:
        if self.is_partial:
            return f"{self.kind.words} ({len(self.evidence)} of {self.runs})"
        return self.kind.words

    @property
    def note(self) -> str:
        name, evidence = next(iter(self.evidence.items()))
        return f"{self.text}. In {name}, {evidence}."


def _at_chance(run: Run, chance: Chance) -> str | None:
    if is_untrained(run.result["config"]):  # from which nothing else is expected
        return None
    metrics = {metric.name: metric for metric in run.scoring.metrics}
    scores: dict[str, Any] = {name: run.result.get(f"test_{name}") for name in metrics}
    levels = chance.get("levels") or {R2.name: 0.0}  # which holds for any regression
    judged = [metrics[name] for name in levels if scores.get(name) is not None]
    if not judged or any(m.merit(scores[m.name]) > m.merit(levels[m.name]) for m in judged):
        return None
    metric = judged[0]
    return (
        f"the test {metric.label} is {scores[metric.name]:{metric.digits}}, and guessing can "
        f"reach {levels[metric.name]:{metric.digits}}"
    )


def _loss_rose(run: Run, chance: Chance) -> str | None:
    unsupervised = run.result.get("freezes_after") or 0
    records = (record for record in run.metrics if record.get("train/loss") is not None)
    epochs = [record for record in records if record["epoch"] > unsupervised]
    losses = [record["train/loss"] for record in epochs]
    if not losses:
        return None
    lowest = min(losses)
    guessing = chance.get("train_loss")
    if run.result.get("initial_loss") is not None and not unsupervised:
        start = max(run.result["initial_loss"], guessing or -math.inf)
        # A first epoch's mean may be high only because it began badly, so the test loss counts too.
        if min(losses[-1], epochs[-1].get("test/loss") or math.inf) > _ABOVE_START * abs(start):
            lowest = min(lowest, start)
    if guessing:
        noise = _RISE_OF_NOISE / math.sqrt(chance["train_rows"])
        allowed = guessing * max(_RISE_OF_GUESSING, noise)
    else:
        allowed = _RISE_OF_FIRST * abs(losses[0])
    if losses[-1] - lowest <= max(allowed, _RISE_OF_LOWEST * abs(lowest)):
        return None
    return f"the training loss went from {lowest:.3g} up to {losses[-1]:.3g}"


def _unmoved(run: Run, chance: Chance) -> str | None:
    """Fine-tuning and wide networks learn with very small steps, so most rules need only move."""
    moved = run.result.get("moved") or {}
    has_own_epochs = bool(run.result.get("freezes_after"))
    least = _LITTLE_MOVEMENT if has_own_epochs else _NO_MOVEMENT
    still = {layer: share for layer, share in moved.items() if share is not None and share < least}
    if not still or (len(still) < len(moved) and not has_own_epochs):
        return None
    layers = listing(f"{layer} by {100 * share:.2g}%" for layer, share in still.items())
    return f"the median unit's weights changed in {layers}"


KINDS = (
    Kind("at chance", "‡", "Ended at chance", True, _at_chance),
    Kind("loss rose", "§", "The training loss rose", True, _loss_rose),
    Kind("weights unmoved", "¶", "A hidden layer's weights hardly moved", False, _unmoved),
)


def marks_of(runs: Sequence[Run], chances: Mapping[object, Chance]) -> list[Mark]:
    """Those of one row's finished runs. `chances` is what `known_chances` gives."""
    marks = []
    for kind in KINDS:
        evidence = {}
        for run in runs:
            chance = run.result.get("chance") or chances.get(_targets_of(run), {})
            if found := kind.find(run, chance):
                evidence[run.folder.name] = found
        if evidence:
            marks.append(Mark(kind, evidence, len(runs)))
    return marks


def known_chances(runs: Sequence[Run]) -> dict[object, Chance]:
    """A run that has not recorded what guessing achieves takes it from one with its targets."""
    return {_targets_of(run): run.result["chance"] for run in runs if run.result.get("chance")}


def _targets_of(run: Run) -> object:
    keys = ("data", "dataset._split_", "dataset.test_fraction", "subset")
    return *map(run.settings.get, keys), run.scoring, run.loss_units
