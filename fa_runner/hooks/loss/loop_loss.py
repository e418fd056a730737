"""The kind of loss and its row weights, for one backward pass. Every rule and K-FAC use it.

Nothing is read until it is asked for, so a rule that needs only the error takes any loss. Asking
for what cannot be read, and has not been set, raises an error that names what to set.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fa_runner.hooks.loss.fit import residual
from fa_runner.hooks.loss.reader import Backward, LossReader, Reading
from fa_runner.hooks.state import BatchInfo, LateChecks, LossFunction
from fa_runner.layers.calls import alias
from fa_runner.planning.readout import Readout

_SET_SCALE = (
    "set rule.loss_scale to the factor on your mean loss (1 if there is none), and give rows "
    "that it ignores a negative label"
)


class LoopLoss:
    """`like` is shaped as the logits. `see` gives the logits and their error, if they are known."""

    def __init__(
        self, losses: "Losses", given: BatchInfo, like: Tensor, see: Callable[[], Backward] | None
    ) -> None:
        self._losses = losses
        self._reader = losses.reader
        self.readout = losses.reader.readout
        self.given = given
        self.like = like
        self._see = see
        self._given_rows: Tensor | None = None
        self._reading: Reading | None = None
        self._weights: float | Tensor | None = None
        self._gave_scale = False
        self._kind: str | None = None  # like `_weights`, set once something relies on it
        self._factors: dict[Any, float | Tensor] = {}

    @property
    def is_declared(self) -> bool:
        return self._reader.declared is not None

    def given_rows(self) -> Tensor:
        """The targets that the loop gave, laid out as the rows of the error."""
        if self._given_rows is None:
            targets = self.given.targets
            like = self.like
            assert targets is not None
            targets = targets if targets.device == like.device else targets.to(like.device)
            dtype = torch.promote_types(like.dtype, torch.float32)
            self._given_rows = self.readout.target_rows(targets, like.shape, dtype)
        return self._given_rows

    def reading(self) -> Reading:
        """The kind of loss and its rows' weights. If none fits, they are a mean loss's."""
        if self._reading is None:
            given = self.given
            reader = self._reader
            fit = given.targets is not None and self.readout.takes(given.targets, self.like.shape)
            if reader.declared or self._see is None:
                smoothed = fit and reader.declared and reader.declared.smoothing
                self._reading = reader.assume(
                    given, self.like, self.given_rows() if smoothed else None
                )
            else:
                self._reading = reader.read(given, self.given_rows() if fit else None, self._see())
        return self._reading

    def weights(self) -> float | Tensor:
        """What each row's own loss is multiplied by. It broadcasts to the rows of the error."""
        if self._weights is None:
            if torch.compiler.is_compiling() and not (self._see is None or self.is_declared):
                self._weights = self._losses.weights_at_run_time(self.given, self._see())
            else:
                _, self._weights, _, fits = self.reading()
                if self._reader.stated_scale is None and fits is not True and self._see is not None:
                    self._require(fits, "how the loss weighs each row", _SET_SCALE)
                    self._weights = self._weights * fits  # no signal, until the error is raised
        return self._weights

    def counted_rows(self) -> Tensor | None:
        """A column that is false where a rule that has asked for the scale must send nothing."""
        weights = self._weights
        if not (self._gave_scale and isinstance(weights, Tensor)):
            return None
        return weights.ne(0).any(-1, keepdim=True)

    def size(self) -> int | Tensor:
        weights = self.weights()
        if not isinstance(weights, Tensor):
            return self.readout.rows(self.like).shape[:-1].numel()
        return weights.ne(0).any(-1).sum(dtype=weights.dtype).clamp(min=1)

    def scale(self, needed: bool = True) -> float | Tensor:
        """The sum of the rows' weights. Unless it is `needed`, it may be a guess."""
        declared_scale = self._reader.declared and self._reader.stated_scale
        if declared_scale:
            return declared_scale
        weights = self.weights() if needed else self.reading().weights
        if isinstance(weights, Tensor):
            return weights.mean(-1).sum()
        return weights * (self.like.numel() // self.readout.outputs)

    def is_even(self) -> bool:
        """Whether all rows that count have one weight. This waits for the device."""
        weights = self.weights()
        self._gave_scale = True
        if not isinstance(weights, Tensor) or self._reader.declared or weights.is_meta:
            return True
        if torch.compiler.is_compiling():
            return False
        sizes = weights.abs()
        return bool(((sizes >= (1 - 1e-4) * sizes.max()) | (sizes == 0)).all())

    @torch.compiler.disable
    def kind(self, advice: str) -> str:
        """One of "ce", "bce" and "mse". `advice` says what to set if it is none of them."""
        kind, _, _, fits = self.reading()
        if self._see is None and kind is None:
            assert self.given.targets is not None
            kind = "ce" if self.readout.is_labels(self.given.targets) else "mse"
            fits = True
        if self._kind is None:
            self._require(fits, "the kind of loss", advice)
        assert kind is not None
        self._kind = kind
        return kind

    def factor_over(self, function: LossFunction) -> float | Tensor:
        """The factor by which the loop's loss exceeds a user's function of logits and targets."""
        if self._see is None or self.is_declared:
            self._factors[function] = self.scale(needed=False)
        if function not in self._factors:
            logits, error = (part.detach() for part in self._see()[:2])  # type: ignore[misc]
            precise = torch.promote_types(error.dtype, torch.float32)
            assert self.given.targets is not None
            with torch.enable_grad():
                logits = logits.to(precise).requires_grad_()
                loss = function(logits, self.given.targets.to(logits.device))
            (own,) = torch.autograd.grad(loss, logits)
            factor = (error * own).sum() / nonzero(own.square().sum())
            slack = max(1e-3, 4 * torch.finfo(error.dtype).eps)
            fits = ~((error - factor * own).norm() > slack * (factor * own).norm())
            if not (fits.is_cpu and fits):
                if self._reader.stated_scale is None:
                    self._require(fits | self.reading().fits, "the factor on the loss", _SET_SCALE)
                factor = torch.where(fits, factor, self.scale(needed=False))
            self._factors[function] = factor
        return self._factors[function]

    def holds_for(self, real: "LoopLoss") -> bool | Tensor:
        """Whether all that was taken from this loss, before the real one was known, is true."""
        if self.is_declared:
            return True
        pairs: list[Any] = [(mine, real.factor_over(f)) for f, mine in self._factors.items()]
        if self._weights is not None or self._kind:
            pairs.append((self.reading().weights, real.weights()))
        if self._kind:
            if real.reading().kind != self._kind:
                return False
            pairs.append((self.targets(), real.targets()))
        slack = max(1e-3, 4 * torch.finfo(real.like.dtype).eps)
        differs = real.like.new_zeros((), dtype=torch.bool)
        for mine, theirs in pairs:
            if isinstance(mine, float) and mine == theirs:
                continue
            differs = differs | torch.as_tensor(abs(mine - theirs) > slack * abs(mine)).any()
        return ~(differs & real.like.isfinite().all())

    def targets(self) -> Tensor:
        """The targets as the loss uses them, with any label smoothing."""
        targets = self.reading().targets
        return self.given_rows() if targets is None else targets

    def error_of_zero_output(self, kind: str) -> Tensor:
        """The error that each row's own loss would have at an output of zero."""
        targets = self._by_class(self.targets(), kind)
        error = residual(kind, torch.zeros_like(targets), targets)
        if targets.shape == self.targets().shape:
            return error
        return error.movedim(-1, 1).flatten(1) / targets.shape[1:-1].numel()

    def of_rows(self, logits: Tensor, spread: Callable[[Tensor], Tensor], advice: str) -> Tensor:
        """The mean loss of other logits. `spread` takes the output's rows to theirs."""
        each = self._of_entries(logits, spread, advice)
        weights = self.reading().weights
        if not isinstance(weights, Tensor):
            return each.mean()
        weights = spread(weights).to(logits.dtype)
        return (each * weights).mean(1).sum() / nonzero(weights.mean(1).sum())

    def of_samples(self, logits: Tensor) -> Tensor:
        """N times each sample's share of the loss, for logits laid out as the rows of the error."""
        rows = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, -2)
        each = self._of_entries(rows, lambda it: it.flatten(0, -2), "use a standard loss")
        shares = (each.view(logits.shape) * self.weights()).mean(-1)
        return shares.view(len(logits), -1).sum(1) * len(logits)

    def _of_entries(
        self, logits: Tensor, spread: Callable[[Tensor], Tensor], advice: str
    ) -> Tensor:
        """The mean of a row of these is that row's own loss."""
        kind = self.kind(advice)
        targets = spread(self.targets()).to(logits.dtype)
        if kind == "bce":
            return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        if kind == "mse":
            return (logits - targets).square()
        by_class = self._by_class(logits, kind)
        each = by_class.log_softmax(-1)
        each = each if each.ndim == 2 else each.movedim(-1, 1).flatten(1)
        return each * targets * -by_class.shape[-1]

    def _by_class(self, rows: Tensor, kind: str) -> Tensor:
        """Cross-entropy has a row for each pixel of a map."""
        if kind != "ce" or self.readout.per_position or self.like.ndim < 3:
            return rows
        return self.readout.classes_last(rows.reshape(-1, *self.like.shape[1:]))

    def _require(self, fits: bool | Tensor, what: str, advice: str) -> None:
        if fits is True:
            return
        cause = "it is no cross-entropy, BCE or squared error of the logits and the given targets"
        if self.given.targets is None:
            cause = "without targets, only cross-entropy and BCE of hard labels can be"
            advice = f"call rule.set_targets(y) before the forward pass, or {advice}"
        message = f"This rule or K-FAC has to know {what}, and the loss cannot be read"
        self._losses.checks.require(fits, f"{message}: {cause}. To say it, {advice}.")


class Losses:
    """Makes the `LoopLoss` of each backward pass on one model."""

    def __init__(self, readout: Readout, checks: LateChecks) -> None:
        self.reader = LossReader(readout)
        self.checks = checks
        self._latest: LoopLoss | None = None
        self._fixed: LoopLoss | None = None
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Registers it under a new number, by which the compiled `_read_weights` finds it."""
        vars(self).update(state, _number=next(_NUMBERS), _latest=None)
        _BY_NUMBER[self._number] = self  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    def at(self, given: BatchInfo, logits: Tensor | None, error: Tensor, node: Any) -> LoopLoss:
        """The loss of the backward pass that brings this error. All who ask share one reading."""
        if not torch.compiler.is_compiling():
            if self._fixed:
                return self._fixed
            if self._latest and self._latest.like is error:
                return self._latest
        see = None if logits is None else lambda: Backward(logits, error, node)
        return LoopLoss(self, given, error, see)

    def share(self, loss: LoopLoss | None) -> None:
        self._latest = loss

    @contextmanager
    def fixed(self, loss: LoopLoss) -> Iterator[None]:
        """For K-FAC's own backward passes, whose errors are not the loop's."""
        self._fixed = loss
        try:
            yield
        finally:
            self._fixed = None

    def weights_at_run_time(self, given: BatchInfo, seen: Backward) -> Tensor:
        number: int = self._number  # type: ignore[attr-defined]
        weights = _read_weights(seen.logits, seen.error, given.targets, given.mask, number)
        return self.reader.readout.rows(weights)


class _AtError(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, losses: Losses, given: BatchInfo, listener: Any
    ) -> Tensor:
        ctx.losses = losses
        ctx.given = given
        ctx.listener = listener
        ctx.save_for_backward(None if losses.reader.declared else logits.clone())
        return alias(logits)

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor, None, None, None]:
        loss = ctx.losses.at(ctx.given, *ctx.saved_tensors, error, ctx)
        ctx.losses.share(loss)
        ctx.listener(loss)
        return error, None, None, None


def at_error(
    logits: Tensor, losses: Losses, given: BatchInfo, listener: Callable[[LoopLoss], None]
) -> Tensor:
    """The same logits. When their error arrives, `listener` gets the loss."""
    return _AtError.apply(logits, losses, given, listener)


_NUMBERS = count()
_BY_NUMBER: "weakref.WeakValueDictionary[int, Losses]" = weakref.WeakValueDictionary()


# An operator is opaque to torch.compile, so the reading keeps its branches and its errors.
@torch.library.custom_op("fa_runner::read_weights", mutates_args=())
def _read_weights(
    logits: Tensor, error: Tensor, targets: Tensor | None, mask: Tensor | None, number: int
) -> Tensor:
    losses = _BY_NUMBER[number]
    weights = _blank_weights(logits, error)
    loss = losses.at(BatchInfo(targets, None, mask), logits, error, None)
    losses.reader.readout.rows(weights).fill_(1).mul_(loss.weights())
    return weights


@_read_weights.register_fake
def _blank_weights(logits: Tensor, error: Tensor, *_: Any) -> Tensor:
    return error.new_empty(error.shape, dtype=torch.promote_types(error.dtype, torch.float32))


def nonzero(divisor: float | Tensor) -> float | Tensor:
    return torch.where(divisor == 0, 1, divisor) if isinstance(divisor, Tensor) else divisor or 1.0
