"""The words under a table that say how to read it. Those on its training are in protocol.py."""

from collections.abc import Sequence

from fa_runner.report.comparison import Comparison
from fa_runner.report.layout import varied
from fa_runner.report.marks import KINDS
from fa_runner.report.names import DATA, MODEL
from fa_runner.report.protocol import protocol
from fa_runner.report.rows import Group
from fa_runner.report.text import one_line
from fa_runner.report.words import counted, listed
from fa_runner.store.format import COSTS, PROJECTION

_COUNTED = {
    "flops": "Arithmetic is that of one training pass, without the optimizer, any K-FAC or the "
    "angles.",
    "step_bytes": "A step's memory is the most that it holds for a whole batch: weights, "
    "gradients, the optimizer's state, the rule's own and activations.",
}
COUNTED = " ".join(_COUNTED.values())
STACKED = "*"


def caption(comparison: Comparison) -> str:
    """Of the full table."""
    groups = comparison.groups
    sentences = [
        f"{task}." if (task := shared_task(comparison)) else "",
        "Mean ± sample deviation over n seeds; angles to backprop are means over hidden layers.",
    ]
    if any(group.angle(PROJECTION) for group in groups):
        sentences.append(
            "The projection is the length of a rule's gradient along backprop's, as a share of "
            "that, averaged over the run."
        )
    if (largest := max(group.stack for group in groups)) > 1:
        sentences.append(
            f"{STACKED} The time is an equal share of that of a stack of up to {largest} runs, "
            "which trained together, and is less than one run takes alone."
        )
    if any(group.cost for group in groups):
        sentences.append(f"MFLOP are for one sample. {COUNTED}")
        sentences.append(uncounted_memory(groups))
    sentences.append(protocol(comparison, comparison.columns))
    return one_line(" ".join(filter(None, sentences)))


def costs(labels: Sequence[str]) -> str:
    """How the costs among these values were counted."""
    return " ".join(text for key, text in _COUNTED.items() if COSTS[key].label in labels)


def uncounted_memory(groups: Sequence[Group]) -> str:
    is_missing = any(group.cost and "step_bytes" not in group.cost for group in groups)
    return "Runs from before version 0.3 have no count of a step's memory." if is_missing else ""


def shared_task(comparison: Comparison) -> str:
    """The data set and the model, where all rows have the same."""
    groups = comparison.groups
    shared = [key for key in (DATA, MODEL) if not varied([key], groups)]
    return comparison.names.of(groups[0], shared)


def seeds(comparison: Comparison, most: int) -> str:
    """Such as "3 seeds", and which ones they are unless they count up from 0."""
    used = sorted({run.seed for group in comparison.groups for run in group.runs})
    text = counted(most, "seed")
    return text if used == list(range(len(used))) else f"{text} ({listed(map(str, used))})"


def legend_of_marks(comparison: Comparison) -> str:
    """What the symbols in the paper's table stand for."""
    sentences = []
    for kind in KINDS:
        marks = [mark for row in comparison.rows for mark in row.marks if mark.kind is kind]
        if marks:
            seeds = ", on one seed or more" if any(mark.is_partial for mark in marks) else ""
            effect = "; left out of all comparisons" if kind.disqualifies else ""
            sentences.append(f"{kind.symbol} {kind.legend}{seeds}{effect}.")
    return " ".join(sentences)


def regression_loss(comparison: Comparison) -> str:
    """What the loss of the regressions is, if that is the same for all of them."""
    finished = (run for row in comparison.rows for run in row.group.finished)
    runs = [run for run in finished if run.scoring.task == "regression"]
    if not runs or any(("loss", "mse") not in run.loss_units for run in runs):
        return ""
    scaled = all(run.result["data"].get("scaled_targets") for run in runs)
    return f"The regression loss is the mean squared error{' of standardised targets' * scaled}."


def notes(comparison: Comparison) -> list[str]:
    failures = [f"{r.folder.name} {r.status}: {r.result['error']}" for r in comparison.unfinished]
    return [one_line(note) for note in (*comparison.warnings, *failures)]
