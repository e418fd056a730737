"""Reading one backward pass's loss, and remembering what makes the next reading quick.

On the CPU the fits of `fit.py` are tried until one holds. On a GPU that would stall every step, so
only the first pass with a new kind of loss waits; later ones repeat its fits on the device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fa_runner.hooks.loss.fit import Evidence, Fit, Operations, is_multiple, operations_between
from fa_runner.hooks.state import BatchInfo
from fa_runner.layers.calls import as_type
from fa_runner.planning.readout import Readout
from fa_runner.torch_compat import backward_roots

_MOST_WEIGHTED_CLASSES = 1024  # `by_classes` solves a system of twice this size in every step
Attempt = Callable[[Evidence], Fit]


@dataclass(frozen=True)
class StandardLoss:
    kind: str
    smoothing: float = 0.0


class Reading(NamedTuple):
    """Tensors are laid out as `Readout.rows` lays out the logits."""

    kind: str | None  # None if no standard loss fits
    weights: float | Tensor  # a number if all rows count alike
    targets: Tensor | None  # as the loss has them
    fits: bool | Tensor  # a tensor on a GPU


class Backward(NamedTuple):
    """What a backward pass shows at the logits."""

    logits: Tensor
    error: Tensor
    node: Any = None  # autograd's for the logits, unless they are inside a compiled graph
    loss: Tensor | None = None  # if the pass has ended, or else the running one is looked up


class LossReader:
    def __init__(self, readout: Readout) -> None:
        self.readout = readout
        self.declared: StandardLoss | None = None  # by a loop of our own, which needs no reading
        self.stated_scale: float | Tensor | None = None  # `rule.loss_scale`
        self.trainer_scale: float | Tensor = 1.0  # what a callback's trainer adds to that
        self._last: tuple[str, float] | None = ("", 1.0)  # the kind and scale, if rows were alike
        self._settled: dict[Any, tuple[str, list[Attempt]] | None] = {}

    def assume(self, given: BatchInfo, like: Tensor, targets: Tensor | None) -> Reading:
        """The reading of a mean over the rows with targets. `like` is shaped as the logits."""
        readout = self.readout
        declared = self.declared
        leading = readout.rows(like).shape[:-1]
        labels = self._labels(given)
        counted = readout.real_rows(leading, given.mask)
        if labels is not None and labels.shape == leading and (not declared or len(leading) > 1):
            labels = labels.to(like.device)
            in_range = (labels >= 0) & (labels < readout.outputs)
            counted = in_range if counted is None else in_range & counted
        scale = 1.0 if self.stated_scale is None else self.stated_scale
        scale = scale * self.trainer_scale
        weights = scale / max(1, leading.numel())
        if counted is not None:
            size = counted.sum(dtype=torch.promote_types(like.dtype, torch.float32)).clamp(min=1)
            weights = counted[..., None] * (scale / size)
        elif isinstance(weights, Tensor):
            weights = weights.to(like.device).expand(*leading, 1)
        if declared and declared.smoothing and targets is not None:
            choices = 2 if labels is None else readout.outputs
            targets = targets * (1 - declared.smoothing) + declared.smoothing / choices
        return Reading(declared.kind if declared else None, weights, targets, bool(declared))

    @torch.no_grad()
    def read(self, given: BatchInfo, targets: Tensor | None, seen: Backward) -> Reading:
        """`targets` are the given ones as rows. Without them, labels are taken from the error."""
        has_labels = targets is None or self._labels(given) is not None
        if seen.error.is_cpu and (quick := self._as_last_time(targets, seen, has_labels)):
            return self._without_padding(quick, given, seen)
        assumed = self.assume(given, seen.error, targets)
        kind, fit = self._search(targets, seen, has_labels, assumed)
        self._last = None
        if kind is None or fit is None:
            return assumed
        weights, own = (self._as_rows(kind, part, seen) for part in fit[:2])
        weights = weights * (len(fit.weights) / own.shape[:-1].numel())  # a map's pixels add up
        # After an overflow or a divergence there is nothing to read, and the step is lost anyway.
        lost = ~seen.error.isfinite().all()
        weights = torch.where(fit.fits & ~lost, weights, assumed.weights)
        reading = Reading(kind, weights, own, fit.fits | lost)
        if weights.is_cpu:
            reading = reading._replace(fits=True)
            least, most = (float(bound) for bound in weights.aminmax())
            if most and most - least <= 1e-6 * abs(most):
                rows = own.shape[:-1].numel()
                self._last = kind, _simplest(most * rows, seen.error.dtype)
                reading = reading._replace(weights=self._last[1] / rows)
        return self._without_padding(reading, given, seen)

    def _as_last_time(
        self, targets: Tensor | None, seen: Backward, has_labels: bool
    ) -> Reading | None:
        if self._last is None or not seen.error.numel():
            return None
        kind = self._last[0] or ("ce" if has_labels else "mse")
        scale = self._last[1]
        if targets is None and kind == "mse":
            return None
        logits = self._as_table(kind, seen.logits)
        error = self._as_table(kind, seen.error)
        own = _inferred(kind, error) if targets is None else self._like(kind, targets, seen)
        if not is_multiple(kind, as_type(logits, own.dtype), own, error, scale / len(error)):
            return None
        return Reading(
            kind, scale / self.readout.rows(seen.error).shape[:-1].numel(), targets, True
        )

    def _without_padding(self, reading: Reading, given: BatchInfo, seen: Backward) -> Reading:
        if (real := self.readout.real_rows(seen.error.shape[:-1], given.mask)) is None:
            return reading
        precise = torch.promote_types(seen.error.dtype, torch.float32)
        return reading._replace(weights=real[..., None].to(precise) * reading.weights)

    def _search(
        self, targets: Tensor | None, seen: Backward, has_labels: bool, assumed: Reading
    ) -> tuple[str | None, Fit | None]:
        operations = Operations()
        if seen.node is not None:
            roots = backward_roots() if seen.loss is None else [seen.loss.grad_fn]
            operations = operations_between(roots, seen.node)
        expected = assumed.weights
        expected = expected.max() if isinstance(expected, Tensor) else expected
        evidence = partial(self._evidence, targets, seen, has_labels, operations, expected)
        key = operations, has_labels, targets is None
        if key in self._settled and not seen.error.is_cpu:
            if (settled := self._settled[key]) is None:
                return None, None
            known = evidence(settled[0])
            return settled[0], reduce(_first_fitting, [attempt(known) for attempt in settled[1]])
        for kind in self._candidates(operations, has_labels, targets is None):
            known = evidence(kind)
            attempts = _attempts(known, operations, inferred=targets is None)
            for attempt in attempts:
                fit = attempt(known)
                if fit.fits.is_meta or not seen.error.isfinite().all() or not seen.error.any():
                    return kind, fit
                if fit.fits:
                    cheap = [
                        it for it in attempts if it is not Evidence.by_classes or it is attempt
                    ]
                    self._settled[key] = kind, cheap
                    return kind, fit
        self._settled[key] = None
        return None, None

    def _candidates(self, operations: Operations, has_labels: bool, inferred: bool) -> list[str]:
        order = ("ce", "bce", "mse") if has_labels else ("mse", "bce", "ce")
        impossible = ["ce"] if self.readout.outputs == 1 else []
        if inferred:
            impossible.append("mse")
        return [kind for kind in order if kind in operations.kinds and kind not in impossible]

    def _evidence(
        self,
        targets: Tensor | None,
        seen: Backward,
        has_labels: bool,
        operations: Operations,
        expected: float | Tensor,
        kind: str,
    ) -> Evidence:
        precise = torch.promote_types(seen.error.dtype, torch.float32)
        logits, error = (self._as_table(kind, part).to(precise) for part in seen[:2])
        own = _inferred(kind, error) if targets is None else self._like(kind, targets, seen)
        if operations.of_probabilities:
            chances = logits.to(seen.logits.dtype).sigmoid()
            saturated = (chances == 1) | (chances < 1e-11)
            logits = torch.where(saturated, torch.logit(own), logits)
            error = error * ~saturated
        expected = expected * self.readout.rows(seen.error).shape[:-1].numel() / len(error)
        one_hot = has_labels and (targets is not None or kind == "ce")
        return Evidence(kind, logits, own, error, torch.finfo(seen.error.dtype), one_hot, expected)

    def _labels(self, given: BatchInfo) -> Tensor | None:
        has_labels = given.targets is not None and self.readout.is_labels(given.targets)
        return given.targets if has_labels else None

    def _as_table(self, kind: str, tensor: Tensor) -> Tensor:
        """From the logits' shape to (rows, classes)."""
        rows = self.readout.classes_last(tensor) if kind == "ce" else self.readout.rows(tensor)
        return rows if rows.ndim == 2 else rows.flatten(0, -2)

    def _like(self, kind: str, rows: Tensor, seen: Backward) -> Tensor:
        alike = rows.shape == seen.error.shape
        return self._as_table(kind, rows if alike else rows.reshape(seen.error.shape))

    def _as_rows(self, kind: str, table: Tensor, seen: Backward) -> Tensor:
        rows = self.readout.rows(seen.error)
        last = self.readout.classes_last(seen.error)
        if kind != "ce" or last.shape == rows.shape:
            return table.view(*rows.shape[:-1], -1)
        return table.view(*last.shape[:-1], -1).expand(last.shape).movedim(-1, 1).flatten(1)


def _attempts(evidence: Evidence, operations: Operations, inferred: bool) -> list[Attempt]:
    """The fits to try, simplest first. Rows differ in weight only if the graph shows constants."""
    constant = operations.constant_weights
    (rows, classes) = evidence.error.shape
    sharing = {True: None, None: "label", False: "all"}[constant]
    if evidence.kind != "ce":
        by_entries = [Evidence.by_entries] if constant and classes > 1 else []
        return [partial(Evidence.by_rows, shared_by=sharing), *by_entries]
    if operations.picks_labels:
        return [partial(Evidence.by_rows, shared_by=sharing)]
    # Two classes leave one number in a row, which any weight of its own would fit.
    sharing = "label" if constant and classes == 2 else sharing
    by_rows: Attempt = partial(Evidence.by_rows, shared_by=sharing)
    if inferred:
        return [by_rows]
    solvable = constant is not False and rows > 2 and classes <= _MOST_WEIGHTED_CLASSES
    return [Evidence.with_smoothing, by_rows, *[Evidence.by_classes] * solvable]


def _inferred(kind: str, error: Tensor) -> Tensor:
    """Hard labels show in the error, which is negative only at them."""
    labels = F.one_hot(error.argmin(1), error.shape[1]) if kind == "ce" else error < 0
    return labels.to(torch.promote_types(error.dtype, torch.float32))


def _first_fitting(first: Fit, second: Fit) -> Fit:
    return Fit(*(torch.where(first.fits, *pair) for pair in zip(first, second, strict=True)))


def _simplest(scale: float, dtype: torch.dtype) -> float:
    """A scale such as 1/3 comes out the same to the last bit, whichever batch it was read from."""
    simple = float(Fraction(scale).limit_denominator(256))
    slack = max(16 * torch.finfo(dtype).eps if dtype.itemsize > 2 else 2e-3, 1e-12)
    return simple if abs(simple - scale) <= slack * abs(scale) else scale
