"""Fitting the error at the logits to a standard loss.

Under cross-entropy, BCE or the squared error, row i of the error is w_i times a residual that
follows from the logits and the target, such as softmax(z) − t. The plain mean loss has w_i = 1/N.
A loss scale, a sum, class weights and ignored rows change only the w_i, so fitting those reads
them all. Every tensor here has the shape (rows, classes), and nothing waits for the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_runner.torch_compat import serial_number

KINDS = ("ce", "bce", "mse")


class Fit(NamedTuple):
    weights: Tensor  # a column, or one for each entry
    targets: Tensor  # with any smoothing and class weights that the loss has put into them
    fits: Tensor


def residual(kind: str, logits: Tensor, targets: Tensor) -> Tensor:
    """The gradient of one row's loss."""
    if kind == "ce":
        return logits.softmax(-1) * targets.sum(-1, keepdim=True) - targets
    difference = logits.sigmoid() - targets if kind == "bce" else 2 * (logits - targets)
    return difference / logits.shape[-1]


def is_multiple(kind: str, logits: Tensor, targets: Tensor, error: Tensor, weight: float) -> bool:
    """A quick test of the usual case, that every row has this weight. It waits for the device."""
    if kind == "mse":
        ratio = error / (logits - targets)
        weight = 2 * weight / logits.shape[-1]
    else:
        predicted = logits.softmax(-1) if kind == "ce" else logits.sigmoid()
        weight = weight if kind == "ce" else weight / logits.shape[-1]
        # e = w (p − t), rearranged so that nothing cancels where p is close to t.
        ratio = torch.add(error, targets, alpha=2 * weight).div_(predicted.add_(targets))
    slack = max(2e-5, 2 * torch.finfo(error.dtype).eps) * abs(weight)
    least, most = ratio.aminmax()
    return weight - slack <= least.item() and most.item() <= weight + slack


@dataclass(frozen=True)
class Evidence:
    """One backward pass, as seen at the logits."""

    kind: str
    logits: Tensor
    targets: Tensor
    error: Tensor
    precision: torch.finfo  # of the error, as it arrived
    has_labels: bool  # the targets are one-hot
    expected: float | Tensor  # the weight to go by if every residual is too small to tell

    def by_rows(self, shared_by: str | None = None) -> Fit:
        """`shared_by` "all" or "label" says which rows must weigh the same, unless ignored."""
        r = residual(self.kind, self.logits, self.targets)
        e = self.error
        level = self._level(r)
        noise = max(4e-5, 4 * self.precision.eps)
        rough = e.abs().max() / r.abs().max()
        underflow = self.precision.tiny / torch.where(rough > 0, rough, self.expected).abs()
        # Least squares, in which an entry counts for less the more of it is rounding.
        trust = r / (level + underflow).clamp(min=torch.finfo(r.dtype).tiny)
        products = (e * trust).sum(1, True)
        squares = (r * trust).sum(1, True)
        present = e.ne(0).any(1, True)
        sums = torch.cat([products, squares * present], 1)
        shared = _ratio(sums.sum(0, True), self.expected)
        if self.has_labels and shared_by != "all":
            shared = _ratio(self.targets @ (self.targets.T @ sums), shared)
        # A row that is predicted too well to show its weight takes the shared one.
        doubt = noise * r.abs().sum(1, True) * shared.abs()
        differs = (products - shared * squares).abs() > doubt
        own = products / squares
        weights = torch.where(differs & ~present if shared_by else differs, own, shared)
        if self.kind == "ce":  # a label outside the classes has no residual at all
            weights = weights * self.targets.any(1, True)
        return Fit(weights, self.targets, self._agrees(weights, r, level))

    def by_entries(self) -> Fit:
        """For BCE and the squared error, whose outputs may be weighted or ignored one by one."""
        outputs = self.logits.shape[1]
        logits, targets, error = (t.reshape(-1, 1) for t in (self.logits, self.targets, self.error))
        each = replace(self, logits=logits, targets=targets, error=error, has_labels=False)
        weights, _, fits = replace(each, expected=self.expected / outputs).by_rows()
        if self.kind == "bce":  # for other targets, pos_weight is no factor on the residual
            fits = fits & (targets * (1 - targets) == 0).all()
        return Fit(weights.view(-1, outputs) * outputs, self.targets, fits)

    def with_smoothing(self) -> Fit:
        """Cross-entropy with label smoothing ε has e = w (p − 1/C) − w (1 − ε) (t − 1/C)."""
        present = self.error.ne(0).any(1, True)
        even = self.targets.mean(1, True)
        chances = self.logits.softmax(1) * self.targets.sum(1, True)
        p = (chances - even) * present
        t = (self.targets - even) * present
        overlap = (p * t).sum() / t.square().sum()
        apart = p - overlap * t
        weight = (self.error * apart).sum() / apart.square().sum()
        smoothing = 1 - overlap + (self.error * t).sum() / t.square().sum() / weight
        # While the prediction is uniform, smoothing looks the same as a smaller weight.
        shows = apart.norm() > max(1e-4, self.precision.eps) * chances.norm()
        smoothing = torch.where(shows & (smoothing > 1e-5) & (smoothing < 1), smoothing, 0)
        return replace(self, targets=self.targets.lerp(even, smoothing)).by_rows("all")

    def by_classes(self) -> Fit:
        """Cross-entropy with class weights on soft or smoothed labels.

        A row's error is (Σq) p − q, with q = u ⊙ t + v. That is linear in the vectors u and v.
        """
        present = self.error.ne(0).any(1, True).double()
        p = self.logits.double().softmax(1)
        e = self.error.double()
        bases = [self.targets.double() * present, present.expand_as(p)]
        norms = p.square().sum(1, True)
        along = (p * e).sum(1, True)
        blocks = [
            [(a * (norms - p)).T @ b - a.T @ (p * b) + (a * b).sum(0).diag() for b in bases]
            for a in bases
        ]
        normal = torch.cat([torch.cat(row, 1) for row in blocks])
        normal.diagonal().add_(1e-13 * len(p))
        wanted = torch.cat([(a * (along - e)).sum(0) for a in bases])
        u, v = torch.linalg.solve_ex(normal, wanted).result.chunk(2)
        weighted = (bases[0] * u + bases[1] * v).to(self.logits.dtype)
        weights = weighted.sum(1, True)
        fitted = replace(self, targets=torch.where(weights != 0, weighted / weights, self.targets))
        r = residual("ce", fitted.logits, fitted.targets)
        are_chances = (fitted.targets > -max(1e-3, 4 * self.precision.eps)).all()
        agrees = fitted._agrees(weights, r, fitted._level(r))
        return Fit(weights, fitted.targets, agrees & are_chances)

    def _level(self, r: Tensor) -> Tensor:
        """The size of the terms whose difference is the residual, and so of its rounding."""
        share = 1 if self.kind == "ce" else 1 / r.shape[1]
        if self.kind == "mse":
            return r.abs() + 0.01 * share * self.targets.abs()
        return (r + 2 * share * self.targets).abs()

    def _agrees(self, weights: Tensor, r: Tensor, level: Tensor) -> Tensor:
        allowed = (weights.abs() * level + self.precision.tiny).sum(1)
        tolerance = max(2e-4, 4 * self.precision.eps)
        return ((self.error - weights * r).abs().sum(1) <= tolerance * allowed).all()


def _ratio(sums: Tensor, otherwise: float | Tensor) -> Tensor:
    products, squares = sums.chunk(2, 1)
    return torch.where(squares > 0, products / squares, otherwise)


def _named(operators: str) -> frozenset[str]:
    return frozenset(operators.split())


_LINEAR = _named(
    "View UnsafeView ReshapeAlias Squeeze Unsqueeze Permute Transpose T Clone ToCopy Alias Expand "
    "Select Slice Index IndexSelect MaskedSelect MaskedFill Gather Where Split SplitWithSizes "
    "Unbind Cat Stack Sum Nansum Mean Add Sub Rsub Neg Mul Div Dot _Tie _JoinTaps _AtError"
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
    first = serial_number(logits)
    names = []
    leads_there = {logits: False}  # and whether another node has used it
    later = {}
    pending = list(roots)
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
