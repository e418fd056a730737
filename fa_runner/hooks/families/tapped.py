"""The hooks of all rules whose signals arrive at taps, and the direct rules among them.

In the forward pass a hook at each tap keeps the tensor h, and `stop_gradient.py` cuts the graph
behind it, so no true gradient is computed below the output layer. At the logits, one autograd node,
`_JoinTaps`, takes all the kept tensors as inputs. In the backward pass that node gets the error e,
asks the family's `gradients` for each tap's signal (eB under DFA), and returns it as h's gradient.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.graph.ports import hook_port
from fa_runner.hooks.context import Context, Family, Stateful
from fa_runner.hooks.guards import refuse_second_derivative
from fa_runner.hooks.loss.loop_loss import LoopLoss, at_error
from fa_runner.hooks.loss.reader import Backward
from fa_runner.hooks.padding import real_units, require_mask_fits
from fa_runner.hooks.state import BatchInfo, Phase
from fa_runner.hooks.stop_gradient import StopGradient
from fa_runner.layers import calls
from fa_runner.planning.taps import Tap
from fa_runner.rules.base import Batch, DirectRule, Rule
from fa_runner.rules.feedback import Feedback
from fa_runner.torch_compat import version


class TapValue(NamedTuple):
    tap: Tap
    shape: torch.Size
    activity: Tensor | None  # only for a family that `reads_activities`
    later: "_Deferred | None" = None


class _Deferred:
    """A large tap's signal, which is computed only when the backward pass comes to its block.

    Otherwise all taps would have theirs at once, on top of the activations.
    """

    def __init__(self, activity: Tensor) -> None:
        self.shape = activity.shape
        self.signal: Callable[[], Tensor] | None = None


class _Defer(torch.autograd.Function):
    """Gives an empty tensor that stands for the activity. Autograd takes later nodes first."""

    @staticmethod
    def forward(ctx: Any, activity: Tensor, deferred: _Deferred) -> Tensor:
        ctx.deferred = deferred
        return activity.new_zeros(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        signal = ctx.deferred.signal
        ctx.deferred.signal = None
        return signal(), None


LARGE_TAP = 2**15  # entries. For fewer, taking the taps one by one would cost time and save little.


class TappedFamily(Family):
    reads_activities = defers = False

    def __init__(self, rule: Rule, context: Context) -> None:
        super().__init__(rule, context)
        assert context.plan.readout is not None
        self.readout = context.plan.readout
        self.taps = [tap for tap, owner in context.plan.taps.items() if owner is rule]
        self._reached: dict[str, list[Tensor]] = {}
        self._deferred: dict[str, _Deferred] = {}
        self._stops = StopGradient(self.taps, context, self._at_cut)
        self._early = EarlyUpdates(context)

    def gradients(self, error: Tensor, loss: LoopLoss, values: Sequence[TapValue]) -> list[Any]:
        """Each tap's signal, and then the gradients of what each has `learned_at` it."""
        raise NotImplementedError

    def learned_at(self, tap: Tap) -> list[Tensor]:
        return []

    def install(self) -> list[Any]:
        model = self.context.model
        at_taps = [hook_port(model, tap.port, partial(self._at_tap, tap)) for tap in self.taps]
        cuts = self._stops.install()
        last = model.get_submodule(self.readout.module)
        return [*at_taps, *cuts, last.register_forward_hook(self._at_readout)]

    def begin_pass(self) -> None:
        self._reached = {}
        self._deferred = {}
        if self.state.latest.is_training and self.taps:
            self._require(self.state.latest.given)
        if self.rule.update_in_forward:
            self._early.begin_pass()

    def stateful(self) -> dict[str, Stateful]:
        order = list(dict.fromkeys([*self.context.plan.taps.values(), self.rule]))
        return {f"rule {order.index(self.rule)}": self.rule}

    def batch(self, loss: LoopLoss) -> Batch:
        given = loss.given
        readout = self.readout
        targets = None
        self._require(given)
        if self.rule.needs_targets and given.targets is not None:
            targets = loss.given_rows()
            if (real := readout.real_rows(targets.shape[:-1], given.mask)) is not None:
                targets = targets * real[..., None]
        has_labels = given.targets is not None and readout.is_labels(given.targets)
        count_steps = self.context.steps.before_this_pass
        return Batch(loss, targets, has_labels, given.indices, self.state.probing, count_steps)

    def _require(self, given: BatchInfo) -> None:
        if self.rule.needs_targets and given.targets is None:
            raise RuntimeError(
                f"{self.rule.name} has no targets for this pass. Call rule.set_targets(y) before "
                "every forward pass that trains; evaluate under torch.no_grad()."
            )
        targets = given.targets
        if self.rule.needs_labels and targets is not None and not self.readout.is_labels(targets):
            raise SetupError(
                f"{self.rule.name} tells classes apart, so it needs their numbers. "
                "Give the targets as integers: y.long(), or y.argmax(-1) if they are one-hot."
            )
        if self.rule.needs_indices and given.indices is None:
            raise RuntimeError(
                f"{self.rule.name} needs each sample's place in the training set. "
                + given.advice.format("indices")
            )

    def _at_tap(self, tap: Tap, activity: Tensor) -> Tensor:
        state = self.state
        if not state.active or self.context.is_elsewhere(tap.name):
            return activity
        if state.in_forward:
            self._visit(tap, activity)
        elif state.phase is Phase.BLOCK:
            return activity
        else:
            state.require_whole_model("Tap", tap.name)
        return self._stops.behind(tap, activity, self._updates_now)

    def _at_cut(self, name: str, tensor: Tensor) -> None:
        """Under LayerDrop, gives a skipped block's input tap the input of the next that runs."""
        if name in self._reached or not self.state.in_forward or torch.compiler.is_compiling():
            return
        if self.context.stage:  # which skips the blocks of the other stages
            return
        earlier = itertools.takewhile(lambda tap: tap.name != name, self.taps)
        for tap in reversed(list(earlier)):
            if tap.name in self._reached:
                return
            if tap.port.at_input and self._stops.block_has_run(tap):
                self._visit(tap, tensor)
                return

    @property
    def _updates_now(self) -> bool:
        return self.rule.update_in_forward and self.state.latest.is_training

    def _visit(self, tap: Tap, activity: Tensor) -> None:
        name = tap.name
        if name in self._reached and not tap.over_time:
            raise RuntimeError(f"Tap '{name}' was reached twice in one pass.")
        if not self.rule.copies_blocks:  # which take any size that the model takes
            tap.check(activity)
        visits = self._reached.setdefault(name, [])
        if not (activity.requires_grad and self._stops.before(activity)):
            return
        if self._updates_now:
            self._update_now(tap, activity)
        elif self.defers and self._is_large(tap, activity):
            require_mask_fits(tap, activity, self.state.latest.given.mask, self.context.checks)
            self._deferred[name] = _Deferred(activity)
            visits.append(_Defer.apply(activity, self._deferred[name]))
        else:
            visits.append(activity)

    def _is_large(self, tap: Tap, activity: Tensor) -> bool:
        if tap.over_time or self.context.compiled or torch.compiler.is_compiling():
            return False
        return activity.numel() >= LARGE_TAP

    def _update_now(self, tap: Tap, activity: Tensor) -> None:
        require_mask_fits(tap, activity, self.state.latest.given.mask, self.context.checks)
        with calls.without_autocast(activity):
            loss = self._early.assumed_loss(activity)
            # The rule ignores the error, which is not known yet, but for its shape.
            found = self.gradients(
                loss.like, loss, [TapValue(tap, activity.shape, activity.detach())]
            )
            pairs = zip([activity, *self.learned_at(tap)], found, strict=True)
            if given := [pair for pair in pairs if pair[1] is not None]:
                self.state.backward([root for root, _ in given], [signal for _, signal in given])

    def _at_readout(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not self.state.in_forward or not self.state.active:
            return output
        return calls.map_first_output(output, self.join)

    def join(self, output: Tensor) -> Tensor:
        """The same logits. Their backward pass gives each tap its signal."""
        reached = self._reached
        self._reached = {}
        taps = []
        tensors = []
        mask = self.state.latest.given.mask
        for tap in self.taps:
            if tap.name not in reached:
                if not self.context.is_elsewhere(tap.name):
                    self._stops.require_skipped(tap)
            elif visits := reached[tap.name]:
                taps.append(tap)
                tensors.append(tap.joined(visits))
                require_mask_fits(tap, tensors[-1], mask, self.context.checks)
        self._stops.before(output)
        # A pipeline's last stage may have no tap, but only there can a rule store the error.
        if not (taps or (self.context.stage and self.rule.needs_error and not self.rule.owns_pass)):
            return self._early.checked(output) if self._updates_now else output
        tensors += [tensor for tap in taps for tensor in self.learned_at(tap)]
        join: Callable[..., Tensor] = _JoinTaps.apply
        output = join(output, self, taps, self.state.latest.given, *tensors)
        self.context.blocker.leave_open(output)
        return output


class _JoinTaps(torch.autograd.Function):
    """`tensors` are the tapped ones, and then all that is learned at their taps."""

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        family: TappedFamily,
        taps: list[Tap],
        given: BatchInfo,
        *tensors: Tensor,
    ) -> Tensor:
        ctx.family = family
        ctx.taps = taps
        ctx.given = given
        ctx.later = [family._deferred.get(tap.name) for tap in taps]
        ctx.shapes = [(later or t).shape for later, t in zip(ctx.later, tensors, strict=False)]
        activities = tensors[: len(taps)] if family.reads_activities else ()
        # A copy, since the loop may go on to change its logits in place.
        reads = family.rule.reads_loss and not family.context.losses.reader.declared
        ctx.save_for_backward(*activities, *([output.clone()] if reads else []))
        ctx.reads = reads
        return calls.alias(output)

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        family = ctx.family
        state = ctx.family.state
        saved = ctx.saved_tensors
        refuse_second_derivative(family.rule.name)
        if not (torch.compiler.is_compiling() or state.latest.is_training or state.probing):
            state.next_targets = state.default_targets  # a pass in eval mode has trained after all
        kept = saved if family.reads_activities else [None] * len(ctx.taps)
        values = [
            TapValue(tap, ctx.shapes[i], kept[i], ctx.later[i]) for i, tap in enumerate(ctx.taps)
        ]
        node = None if torch.compiler.is_compiling() else ctx
        loss = family.context.losses.at(ctx.given, saved[-1] if ctx.reads else None, error, node)
        return error, None, None, None, *family.gradients(error, loss, values)


_OTHER_LOSS = (
    "The loss is not the one that update_in_forward assumed, so the hidden layers' gradients are "
    "wrong. Pass the loss to rule.backward. In a plain loop, set rule.loss_scale to the factor on "
    "your mean loss before each forward pass, and give a rule with heads head_loss=..."
)


class EarlyUpdates:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._loss: LoopLoss | None = None

    def begin_pass(self) -> None:
        self._loss = None

    def assumed_loss(self, activity: Tensor) -> LoopLoss:
        """`loss_fn` is asked about made-up logits. Without one, the loss is taken for a mean."""
        if self._loss is None:
            given = self._context.state.latest.given
            readout = self._context.losses.reader.readout
            assert given.targets is not None
            like = activity.new_zeros(()).expand(readout.shape_for(given.targets))
            asks = given.loss_fn is not None and readout.gives_output
            see = (lambda: self._asked(like)) if asks else None
            self._loss = LoopLoss(self._context.losses, given, like, see)
        return self._loss

    @torch.compiler.disable
    def checked(self, logits: Tensor) -> Tensor:
        """The same logits. Their backward pass raises if the early gradients do not stand."""
        assumed = self._loss
        self._loss = None
        if assumed is None:
            return logits
        if not logits.requires_grad:  # the output layer is frozen, and the loop still goes back
            logits = logits.detach().requires_grad_()
        parameters = self._context.model.parameters()
        filled = next(((p, version(p.grad)) for p in parameters if p.grad is not None), None)

        def check(loss: LoopLoss) -> None:
            if filled:
                _require_unchanged(*filled)
            self._context.checks.require(assumed.holds_for(loss), _OTHER_LOSS)

        return at_error(logits, self._context.losses, assumed.given, check)

    @torch.enable_grad()
    def _asked(self, like: Tensor) -> Backward:
        given = self._context.state.latest.given
        readout = self._context.losses.reader.readout
        assert given.loss_fn is not None and given.targets is not None
        dtype = torch.promote_types(like.dtype, torch.float32)
        steps = torch.arange(like.numel(), dtype=dtype, device=like.device).view(like.shape)
        logits = steps.requires_grad_().cos()
        loss = given.loss_fn(readout.as_returned(logits), given.targets)
        (error,) = torch.autograd.grad(loss, logits)
        return Backward(logits.detach(), error, logits.grad_fn, loss)


def _require_unchanged(parameter: nn.Parameter, seen: int) -> None:
    if parameter.grad is None or version(parameter.grad) != seen:
        raise RuntimeError(
            "The gradients from the forward pass were erased. With update_in_forward, "
            "call zero_grad() before model(x), not after it."
        )


class DirectFamily(TappedFamily):
    rule: DirectRule

    def __init__(self, rule: DirectRule, context: Context) -> None:
        super().__init__(rule, context)
        self.reads_activities = rule.learns_feedback
        # Taps that share a B would draw their noise in another order.
        self.defers = not (rule.learns_feedback or (rule.share_feedback and rule.limits.noisy))
        self._features = context.features if rule.projects_features else None
        width = self._features.matrix.shape[-1] if self._features else None
        drawn: dict[object, Feedback] = {}
        for tap in self.taps:
            key = tap.units if rule.share_feedback else tap
            if key not in drawn:
                like = context.reference.new_empty(width or self.readout.outputs, *tap.units)
                if tap.port.channels_last and not tap.sequence:
                    like = like.contiguous(memory_format=torch.channels_last)
                drawn[key] = context.draw(tap.name, like, rule)
            context.feedback[tap.name] = drawn[key]

    def learned_at(self, tap: Tap) -> list[Tensor]:
        return [self.context.feedback[tap.name].matrix] if self.rule.learns_feedback else []

    def gradients(self, error: Tensor, loss: LoopLoss, values: Sequence[TapValue]) -> list[Tensor]:
        rows = self.readout.rows(error)
        if self._features:
            rows = self._features.of(rows)
        source = self.rule.source(rows, self.batch(loss))
        if (counted := loss.counted_rows()) is not None:
            source = source * counted
        source = calls.as_type(source, error.dtype)
        signals = []
        updates = []
        for tap, shape, activity, later in values:
            real = real_units(tap, shape, loss.given.mask)
            vector = tap.fold(source)
            if later:
                later.signal = partial(self._send, tap, vector, shape, real)
            signals.append(error.new_zeros(0) if later else self._send(tap, vector, shape, real))
            if activity is not None and self.rule.learns_feedback:
                updates.append(tap.correlate(vector, activity if real is None else activity * real))
        return signals + updates

    def _send(self, tap: Tap, vector: Tensor, shape: torch.Size, real: Tensor | None) -> Tensor:
        signal = self.context.feedback[tap.name].send(vector, tap.project, shape)
        scale = self.rule.scale(tap.width)
        signal = signal if scale == 1 else signal * scale
        return signal if real is None else signal * real
