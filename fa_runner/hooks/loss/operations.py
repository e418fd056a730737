"""What the operations between the logits and the loss say about it.

The numbers alone can mislead. A focal loss has the error of cross-entropy with a weight on each
row, and with one output every loss has that of the squared error. Autograd's graph tells a
constant weight from one that depends on the logits, and reading it never waits for the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fa_runner.torch_compat import serial_number


def _named(operators: str) -> frozenset[str]:
    return frozenset(operators.split())


_LINEAR = _named(
    "View UnsafeView ReshapeAlias Squeeze Unsqueeze Permute Transpose T Clone ToCopy Alias Expand "
    "Select Slice Index IndexSelect MaskedSelect MaskedFill Gather Where Split SplitWithSizes "
    "Unbind Cat Stack Sum Nansum Mean Add Sub Rsub Neg Mul Div Dot _Tie _Junction _AtError"
)
_FORK = "Fork"  # a value is used twice, as the log-probabilities are under label smoothing
_PICKING = _named("NllLoss NllLoss2D")
# For each kind, the operations that only it has, and those that it may also have.
_KINDS = {
    "ce": (_named("LogSoftmax") | _PICKING, _named("Softmax Log")),
    "bce": (_named("BinaryCrossEntropy BinaryCrossEntropyWithLogits"), _named("Sigmoid")),
    "mse": (_named("MseLoss"), frozenset[str]()),
}
_LOOKALIKES = _named("HuberLoss SmoothL1Loss")  # the squared error, until the first outlier


@dataclass(frozen=True)
class Operations:
    kinds: tuple[str, ...] = tuple(_KINDS)  # that the loss may be of
    constant_weights: bool | None = None  # None if the graph does not show
    picks_labels: bool = False  # cross-entropy of hard labels, with no smoothing
    of_probabilities: bool = False  # BCE after a sigmoid, which has no gradient once saturated


def operations_between(roots: Sequence[Any], logits: Any) -> Operations:
    """`roots` and `logits` are nodes of autograd's graph."""
    first, names = serial_number(logits), []
    leads_there = {logits: False}  # and whether another node has used it
    later, pending = {}, list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in later and serial_number(node) > first:
            later[node] = [source for source, _ in node.next_functions]
            pending += later[node]
    for node in sorted(later, key=serial_number):
        used = [source for source in later[node] if source in leads_there]
        if used:
            names += [_FORK] * any(leads_there[source] for source in used)
            leads_there |= dict.fromkeys(used, True) | {node: False}
            name = type(node).__name__.partition("Backward")[0]
            if name in ("Mul", "Dot") and len(used) > 1:
                name = "Product"
            elif name == "Div" and used != later[node][:1]:
                name = "Reciprocal"
            names.append(name)
    return _described(tuple(names))


@lru_cache(maxsize=64)
def _described(names: tuple[str, ...]) -> Operations:
    others = [name for name in names if name not in _LINEAR and name != _FORK]
    if not _LOOKALIKES.isdisjoint(others):
        return Operations(kinds=())
    if others in (["Pow"], ["Product"]):
        return Operations(("mse",), constant_weights=True)
    for kind, (own, helping) in _KINDS.items():
        if not own.isdisjoint(others):
            picks = others[-1] in _PICKING and _FORK not in names
            constant = (own | helping).issuperset(others)
            return Operations((kind,), constant, picks, "BinaryCrossEntropy" in others)
    return Operations()
