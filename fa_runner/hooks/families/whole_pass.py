"""The rules that make the passes themselves, and the view of the model that they are given."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.hooks.context import Context
from fa_runner.hooks.families.activities import (
    Activities,
    Entry,
    carrying_tangents,
    fused_recurrences,
)
from fa_runner.hooks.families.heads import HeadFamily
from fa_runner.hooks.guards import refusing
from fa_runner.hooks.loss.loop_loss import LoopLoss
from fa_runner.hooks.loss.reader import Backward
from fa_runner.hooks.padding import at_samples, attention_mask, real_units
from fa_runner.hooks.state import NOTHING, Given, Maker, Phase
from fa_runner.layers import calls
from fa_runner.rules.base import Batch
from fa_runner.rules.feedback import Feedback
from fa_runner.rules.pass_rule import AtTap, PassRule, Trace
from fa_runner.streams import position_of_global_stream, seed_global_streams, separate_streams
from fa_runner.torch_compat import next_serial_number, version


class WholePassFamily(HeadFamily):
    rule: PassRule

    def __init__(self, rule: PassRule, context: Context) -> None:
        super().__init__(rule, context)
        if stepped := [tap.name for tap in self.taps if tap.over_time]:
            raise SetupError(f"{rule.name} cannot serve '{stepped[0]}', a tap at every step.")
        inputs = [node for node in context.plan.flow.nodes if node.is_model_input]
        has_one = len(inputs) == 1 and not self.readout.per_position
        self.input_shape = inputs[0].shape[1:] if has_one else None
        self.fused = fused_recurrences(context.model, context.plan)
        self.activities, self._has_trained = Activities(self), False
        self._is_training = False  # inside the rule's `train`
        with separate_streams(context.reference.device, context.seed, "prepare"):
            rule.prepare(_Network(self, calls.caller(context.model), NOTHING, preparing=True))
        self._refuse_untrained()

    def install(self) -> list[Any]:
        return [
            *self.activities.install_before(),
            *super().install(),
            *self.activities.install_after(),
        ]

    def _require(self, given: Given) -> None:
        """Only `rule.backward` trains, and it always has the targets."""
        if self._is_training:
            super()._require(given)

    def train(self, call: Callable[[Any], Any], inputs: Any) -> tuple[Any, Tensor]:
        given, targets = self.state.offered, self.state.offered.targets
        assert targets is not None
        if given.mask is None:
            mask = attention_mask(calls.as_arguments(inputs)[1], self.context.checks)
            given = given._replace(mask=mask)
        self.context.follow_model()
        self.follow_model()
        network, known = _Network(self, call, given), dict(vars(self.rule))
        outer, self._is_training = self._is_training, True
        try:
            result = self.rule.train(network, inputs, targets)
        finally:
            self._is_training = outer
        network.move_streams_on()
        if not self._has_trained or any(known.get(k) is not v for k, v in vars(self.rule).items()):
            self._refuse_untrained()
        self._has_trained = True
        return result

    def predict(self, call: Callable[[Any], Any], inputs: Any) -> Any:
        if not self.rule.has_own_prediction():
            return call(inputs)
        self.context.follow_model()
        self.follow_model()
        return self.rule.predict(_Network(self, call, NOTHING), inputs)

    def _refuse_untrained(self) -> None:
        """A rule may also step a module by an optimizer of its own."""
        held = list(_held_by(self.rule, set()))
        groups = (
            g for it in held if isinstance(it, torch.optim.Optimizer) for g in it.param_groups
        )
        stepped = {
            *self.parameters().values(),
            *self.context.model.parameters(),
            *(parameter for group in groups for parameter in group["params"]),
        }
        for name, value in vars(self.rule).items():
            found = (it for it in _held_by(value, set()) if isinstance(it, nn.Parameter))
            if any(it.requires_grad and it not in stepped for it in found):
                raise SetupError(
                    f"Nothing would train or save {self.rule.name}'s self.{name}. In prepare, pass "
                    "its module to network.own(name, module); or if it is meant to stay as it is, "
                    "call requires_grad_(False)."
                )

    def _at_readout(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._is_training or not (self.state.in_forward and self.state.active):
            return super()._at_readout(module, args, output)
        message = (
            f"{self.rule.name} needs more than one pass. In place of loss.backward(), "
            "call rule.backward(loss_fn, x, y)."
        )
        return calls.map_first_output(output, partial(refusing, message=message))


def _held_by(value: Any, seen: set[int]) -> Iterator[Any]:
    """All that can be reached through containers and attributes, but for our own objects."""
    if id(value) in seen or isinstance(value, type | ModuleType | Feedback | _Network):
        return
    seen.add(id(value))
    yield value
    if isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _held_by(item, seen)
    elif not isinstance(value, Tensor):
        for item in getattr(value, "__dict__", {}).values():
            yield from _held_by(item, seen)


class _Network:
    def __init__(
        self,
        family: WholePassFamily,
        call: Callable[[Any], Any],
        given: Given,
        preparing: bool = False,
    ) -> None:
        self._family, self._call, self._given, self._preparing = family, call, given, preparing
        self._entries: dict[str, Entry] = {}
        self._logits: dict[int, Tensor] = {}  # each trace's, as the model laid them out
        self._backwards: dict[Tensor, Backward] = {}  # by those logits
        self._has_run, self._calls_at_taps = False, 0
        self.sites, self.outputs = family.sites, family.readout.outputs
        self.input_shape = family.input_shape

    def draw(self, name: str, shape: tuple[int, ...]) -> Feedback:
        context = self._family.context
        return context.draw(
            name, context.reference.new_empty(self.outputs, *shape), self._family.rule
        )

    def own(self, name: str, module: nn.Module) -> nn.Module:
        if not self._preparing:
            raise SetupError("Call network.own in prepare, before the optimizer is made.")
        self._family.own(name, module)
        return module

    def observe(self, x: Any, at_tap: AtTap | None = None) -> Trace:
        context = self._family.context
        for_tangents = carrying_tangents(context.plan.layers, self._family.fused)
        with (
            context.state.having(phase=Phase.OBSERVING),
            calls.untouched(context.model),
            for_tangents if at_tap else contextlib.nullcontext(),
        ):
            return self._record(calls.caller(context.model), x, at_tap, Maker.OBSERVATION)[0]

    def run(self, x: Any, at_tap: AtTap | None = None) -> Trace:
        self._family.state.offered, self._has_run = self._given, True
        maker = Maker.MODEL_AND_RULE if at_tap else Maker.MODEL
        trace, self._entries = self._record(self._call, x, at_tap, maker)
        return trace

    def loss(self, trace: Trace) -> Tensor:
        assert self._given.loss_fn is not None and self._given.targets is not None
        return self._given.loss_fn(trace.output, self._given.targets)

    def error(self, trace: Trace) -> Tensor:
        return self._family.readout.rows(self._backward_to_logits(trace).error)

    def batch(self, trace: Trace) -> Batch:
        see = partial(self._backward_to_logits, trace)
        loss = LoopLoss(self._family.context.losses, self._given, self._logits[id(trace)], see)
        return replace(self._family.batch(loss), lay_out=lambda weights: weights.mean(-1, True))

    def weighted(self, name: str, signal: Tensor, batch: Batch) -> Tensor:
        weights, layer, family = batch.weights, self._entries[name].layer, self._family
        if not isinstance(weights, Tensor):
            return signal * weights
        weights, laid_out = weights.flatten(1).sum(1), None
        if layer:
            laid_out = at_samples(layer, signal.shape, weights, family.context.plan.samples)
        else:
            (tap,) = (tap for tap in family.taps if tap.name == name)
            laid_out = weights.view(-1, *[1] * (signal.ndim - 1)).movedim(0, tap.batch_axis)
        if laid_out is None:
            message = f"The loss weighs samples differently, and '{name}' has no axis for them."
            family.context.checks.require(
                weights.std(0, correction=0) <= 1e-4 * weights[0].abs(), message
            )
        return signal * (weights[0] if laid_out is None else laid_out)

    def move_streams_on(self) -> None:
        """What `observe` and `at_tap` have drawn was put back, and must not come again."""
        if self._calls_at_taps or not self._has_run:
            seed_global_streams(position_of_global_stream(), "next step")

    def correlate(self, name: str, vector: Tensor, tensor: Tensor) -> Tensor:
        (tap,) = (tap for tap in self._family.taps if tap.name == name)
        real, dtype = (
            real_units(tap, tensor.shape, self._given.mask),
            self._family.context.reference.dtype,
        )
        rows = real.sum() if real is not None and tap.sequence else tensor.numel() // tap.width
        with calls.without_autocast(tensor):
            return tap.correlate(vector.to(dtype), tensor if real is None else tensor * real) / rows

    def backward(self, loss: Tensor, signals: Mapping[str, Tensor] | None = None) -> None:
        pairs: list[tuple[Tensor, Tensor | None]] = [(loss, None)]
        for name, signal in (signals or {}).items():
            tensor, real, _ = self._entries[name]
            pairs.append((tensor, signal if real is None else signal * real))
        pairs = [pair for pair in pairs if pair[0].requires_grad]
        self._family.state.backward([root for root, _ in pairs], [signal for _, signal in pairs])

    def _backward_to_logits(self, trace: Trace) -> Backward:
        logits = self._logits[id(trace)]
        if logits not in self._backwards:
            with torch.enable_grad():
                unchanged, loss = version(logits), self.loss(trace)
            if version(logits) != unchanged:
                raise RuntimeError(
                    f"{self._family.rule.name} needs the error at the logits, and the loss changes "
                    "them in place. Let it work on a copy."
                )
            (error,) = torch.autograd.grad(loss, logits, retain_graph=True)
            self._backwards[logits] = Backward(logits.detach(), error, logits.grad_fn, loss)
        return self._backwards[logits]

    def _record(
        self, call: Callable[[Any], Any], x: Any, at_tap: AtTap | None, maker: Maker
    ) -> tuple[Trace, Any]:
        kept, first = self._family.activities, next_serial_number()
        draws = at_tap and self._family.rule.draws_at_taps
        kept.start(partial(self._with_own_streams, at_tap) if draws else at_tap)
        try:
            output = call(x)
            assert kept.logits is not None
            trace = Trace(output, self._family.readout.rows(kept.logits), kept.activities)
            self._logits[id(trace)] = kept.logits
            return trace, kept.entries
        finally:
            kept.start(None, on=False)
            if torch.is_grad_enabled():
                self._family.context.makers.add(first, maker)

    def _with_own_streams(self, at_tap: Any, name: str, activity: Tensor) -> Tensor:
        """Its noise is new in every call, and leaves the model's dropout masks as they were."""
        self._calls_at_taps += 1
        with separate_streams(activity.device, position_of_global_stream(), self._calls_at_taps):
            return at_tap(name, activity)
