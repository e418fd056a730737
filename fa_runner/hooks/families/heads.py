"""The hooks of rules that work out each tap's signal themselves, often with a head there."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.hooks.context import Context, Stateful
from fa_runner.hooks.families.tapped import LARGE_TAP, TappedFamily, TapValue
from fa_runner.hooks.loss.loop_loss import LoopLoss, nonzero
from fa_runner.hooks.padding import real_units
from fa_runner.hooks.snapshot import is_users
from fa_runner.hooks.state import LossFunction
from fa_runner.layers.calls import as_type
from fa_runner.planning.taps import Tap
from fa_runner.rules.base import Batch
from fa_runner.rules.feedback import Channel, copy_saved
from fa_runner.rules.tap_rule import Site, TapRule, Visit
from fa_runner.streams import separate_streams

_SET_HEAD_LOSS = "pass the loss to rule.backward, or give attach head_loss=, its function"


class HeadLoss:
    """The loop's loss on a head's logits, as a mean. `scaled` brings it to the loop's size.

    It is `head_loss` if there is one, or else the `loss_fn` of `rule.backward`, or else the
    standard loss that was read from the error.
    """

    def __init__(self, loss: LoopLoss, head_loss: LossFunction | None, rows: "Rows") -> None:
        self._loss = loss
        self._head_loss = head_loss
        self._rows = rows
        self._as_in_loop: dict[Tensor, Tensor] = {}  # by the mean loss that was returned

    def __call__(self, logits: Tensor) -> Tensor:
        loss = self._loss
        readout = self._loss.readout
        if self._head_loss:
            mean = self._applied(self._head_loss, logits)
            self._as_in_loop[mean] = mean * loss.factor_over(self._head_loss)
            return mean
        function = loss.given.loss_fn if readout.gives_output else None
        if function is None or not self._suits_function():
            return loss.of_rows(logits, self._rows.spread, _SET_HEAD_LOSS)
        own = self._applied(lambda z, y: function(readout.as_returned(z), y), logits)
        scale = loss.scale(needed=False)
        mean = own if isinstance(scale, float) and scale == 1 else own / nonzero(scale)
        self._as_in_loop[mean] = own
        return mean

    def scaled(self, objective: Tensor) -> Tensor:
        """An objective times the loop's scale. For the task's own loss nothing is read."""
        as_in_loop = self._as_in_loop.get(objective)
        return objective * self._loss.scale() if as_in_loop is None else as_in_loop

    def _suits_function(self) -> bool:
        """Whether `loss_fn` suits this tap's rows, which may be more than the output's."""
        rows = self._rows
        loss = self._loss
        as_output = not rows.tap.sequence or (rows.tap.aligned and rows.kept is None)
        if as_output or loss.is_declared:
            return True
        if loss.reading().kind is None:
            loss.weights()  # which raises, unless the loop has said that it is a mean
        return loss.reading().kind is None

    def _applied(self, function: LossFunction, logits: Tensor) -> Tensor:
        rows = self._rows
        shape = self._loss.like.shape
        targets = self._loss.given.targets
        assert targets is not None
        targets = targets if targets.device == logits.device else targets.to(logits.device)
        if not rows.tap.aligned:
            shaped = logits if logits.shape[1:] == shape[1:] else logits.view(-1, *shape[1:])
            return function(shaped, rows.spread(targets))
        if rows.kept is None:
            return function(logits.view(shape), targets)
        return function(logits[None], rows.spread(targets)[None])


class Lesson(NamedTuple):
    """What a rule has worked out at one tap, before any backward pass."""

    objective: Tensor | None
    wanted: list[Any]  # the activity, unless the rule has a `signal` for it, and the head's weights
    signal: Tensor | None
    as_tapped: Callable[[Tensor], Tensor]


def _gradients_of(lessons: Sequence[Lesson]) -> list[list[Tensor | None]]:
    """For each one: its tap's signal, and the gradients of its head."""
    objectives = [it.objective for it in lessons if it.objective is not None]
    wanted = [tensor for it in lessons for tensor in it.wanted]
    found: Iterator[Tensor | None] = itertools.repeat(None)
    if objectives:
        found = iter(torch.autograd.grad(objectives, wanted, allow_unused=True))
    each = []
    for lesson in lessons:
        own = list(itertools.islice(found, len(lesson.wanted)))
        signal = own.pop(0) if lesson.signal is None else lesson.signal.detach()
        each.append([None if signal is None else lesson.as_tapped(signal), *own])
    return each


class HeadFamily(TappedFamily):
    rule: TapRule
    reads_activities = True

    def __init__(self, rule: TapRule, context: Context) -> None:
        super().__init__(rule, context)
        self.sites = [Site(tap.name, tap.units, self.readout.outputs) for tap in self.taps]
        self.channels = {t.name: Channel(t.name, rule.limits, context.seed) for t in self.taps}
        self.modules: dict[str, nn.Module] = {}
        self._learned: dict[str, list[nn.Parameter]] = {}
        # Then the heads of small taps can share a backward pass. A user's may have shared weights.
        self._has_separate_heads = not (is_users(rule) or rule.copies_blocks)
        self._placed: tuple[torch.device, torch.dtype] | None = None
        for tap, site in zip(self.taps, self.sites, strict=True):
            with separate_streams(context.reference.device, context.seed, "head", tap.name):
                with torch.device("cpu"):
                    head = self._head_at(tap, site)
                if head is not None:
                    self.own(tap.name, head)

    def _head_at(self, tap: Tap, site: Site) -> nn.Module | None:
        if self.readout.per_position and not tap.aligned:
            raise SetupError(
                f"{self.rule.name} needs a target for each row of tap '{tap.name}', which lacks "
                "the output's positions. Choose other taps with taps=[...]."
            )
        return self.rule.head(site)

    def own(self, name: str, module: nn.Module) -> None:
        """A head, or another module that is trained and saved with the rule."""
        self.modules[name] = module
        self._placed = None
        self.follow_model()

    def follow_model(self) -> None:
        place = self.context.reference.device, self.context.reference.dtype
        if place != self._placed:
            self._placed = place
            for name, head in self.modules.items():
                head.to(*place)
                self._learned[name] = [p for p in head.parameters() if p.requires_grad]

    def parameters(self) -> dict[str, nn.Parameter]:
        heads = self.modules.items()
        named = {f"{tap}/{k}": p for tap, head in heads for k, p in head.named_parameters()}
        return {name: parameter for name, parameter in named.items() if parameter.requires_grad}

    def tensors(self) -> list[Tensor]:
        return [t for head in self.modules.values() for t in (*head.parameters(), *head.buffers())]

    def stateful(self) -> dict[str, Stateful]:
        heads = {
            head_key(name): _HeadState(head)
            for name, head in self.modules.items()
            if not self.context.is_elsewhere(name)
        }
        channels = {f"noise at {name}": channel for name, channel in self.channels.items()}
        return {**super().stateful(), **heads, **channels}

    def learned_at(self, tap: Tap) -> list[Any]:
        return self._learned.get(tap.name, [])

    def gradients(self, error: Tensor, loss: LoopLoss, values: Sequence[TapValue]) -> list[Any]:
        batch = self.batch(loss)
        found: list[list[Tensor | None]] = []
        waiting: list[Lesson] = []
        with torch.enable_grad():
            for tap, shape, activity, _ in values:
                assert activity is not None
                waiting.append(self._lesson_at(tap, activity, error, loss, batch))
                if not self._has_separate_heads or shape.numel() >= LARGE_TAP:
                    found += _gradients_of(waiting)
                    waiting = []
            found += _gradients_of(waiting)
        return [signal for signal, *_ in found] + [it for _, *own in found for it in own]

    def _lesson_at(
        self, tap: Tap, activity: Tensor, error: Tensor, loss: LoopLoss, batch: Batch
    ) -> Lesson:
        rows = Rows(tap, activity, loss.given.mask)
        task_loss = HeadLoss(loss, self.rule.head_loss, rows)
        visit = self._visit_of(rows, error, batch, task_loss)
        return self._teach(tap, visit, task_loss, rows.as_tapped)

    def _teach(
        self, tap: Tap, visit: Visit, task_loss: HeadLoss, as_tapped: Callable[[Tensor], Tensor]
    ) -> Lesson:
        signal = self.rule.signal(visit)
        objective = self.rule.objective(visit)
        learned = self.learned_at(tap)
        wanted = [visit.activity, *learned] if signal is None else learned
        scaled = task_loss.scaled(objective) if objective is not None and wanted else None
        return Lesson(scaled, wanted, signal, as_tapped)

    def _visit_of(self, rows: "Rows", error: Tensor, batch: Batch, task_loss: HeadLoss) -> Visit:
        name = rows.tap.name
        dtype = self.context.reference.dtype
        targets = None if batch.targets is None else as_type(rows.spread(batch.targets), dtype)
        batch = batch.for_rows(targets, rows.for_activity)
        activity = as_type(rows.activity, dtype).detach().requires_grad_()
        errors = as_type(rows.spread(self.readout.rows(error)), dtype)
        head = self.modules.get(name)
        channel = self.channels[name]
        return Visit(name, activity, head, errors, batch, task_loss, channel)

    # A rule differentiates within the backward pass, which the compiler cannot follow.
    join = torch.compiler.disable(TappedFamily.join)


def head_key(tap: str) -> str:
    """What the rule's `state_dict` has before the names of this head's tensors."""
    return f"head at {tap}"


class Rows:
    """A tapped tensor as rows: one for each sample, or for each real position of a sequence."""

    def __init__(self, tap: Tap, tapped: Tensor, mask: Tensor | None) -> None:
        self.tap = tap
        self._tapped = tapped
        self.kept = None
        self._real = real_units(tap, tapped.shape, mask)
        if not tap.sequence:
            self.activity = tapped if self._real is None else tapped * self._real
            return
        self._shape = tapped.movedim(tap.batch_axis, 0).shape
        self.activity = tapped.movedim(tap.batch_axis, 0).flatten(0, -2)
        if self._real is not None:
            self.kept = self._real.movedim(tap.batch_axis, 0).flatten()
            self.activity = self.activity[self.kept]

    def spread(self, values: Tensor) -> Tensor:
        """From the output's rows to these."""
        if not self.tap.sequence:
            return values
        if self.tap.aligned:
            values = values.flatten(0, len(self._shape) - 2)
        else:
            values = values.repeat_interleave(self._shape[1:-1].numel(), 0)
        return values if self.kept is None else values[self.kept]

    def for_activity(self, weights: Tensor) -> Tensor:
        """One number for each row, which broadcasts to `activity`."""
        return self.spread(weights.mean(-1)).view(
            len(self.activity), *[1] * (self.activity.ndim - 1)
        )

    def as_tapped(self, signal: Tensor) -> Tensor:
        if self.kept is not None:
            signal = signal.new_zeros(len(self.kept), signal.shape[1]).index_put(
                (self.kept,), signal
            )
        elif self._real is not None:
            signal = signal * self._real
        if self.tap.sequence:
            return (
                signal.reshape(self._shape).movedim(0, self.tap.batch_axis).to(self._tapped.dtype)
            )
        # The backward kernels are far slower on mixed layouts.
        alike = (signal.stride(), signal.dtype) == (self._tapped.stride(), self._tapped.dtype)
        return signal if alike else torch.empty_like(self._tapped).copy_(signal)


class _HeadState:
    def __init__(self, head: nn.Module) -> None:
        self.state_dict = head.state_dict

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        copy_saved(state, self.state_dict(), "head")
