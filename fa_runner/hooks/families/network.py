"""The `network` that a `PassRule` is given. `rules/pass_rule.py` describes each method."""

import contextlib
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fa_runner import streams
from fa_runner.errors import SetupError, require_choice
from fa_runner.hooks.context import Call
from fa_runner.hooks.families.activities import (
    Entry,
    carrying_tangents,
    keeping_products,
)
from fa_runner.hooks.families.blocks import Block
from fa_runner.hooks.families.replaced_weights import Replacement, replacing, to_overwrite
from fa_runner.hooks.in_place import MOST_WAITING_BYTES
from fa_runner.hooks.loss.loop_loss import LoopLoss
from fa_runner.hooks.loss.reader import Backward
from fa_runner.hooks.padding import at_samples, real_units
from fa_runner.hooks.state import NOTHING, BatchInfo, Maker, Phase
from fa_runner.layers import calls
from fa_runner.ranks import replica
from fa_runner.rules.base import Batch
from fa_runner.rules.feedback import Channel, Feedback
from fa_runner.rules.pass_rule import AtTap, Offsets, Product, Trace
from fa_runner.torch_compat import in_forward_mode, map_tensors, next_serial_number, version

if TYPE_CHECKING:
    from fa_runner.hooks.families.whole_pass import WholePassFamily


class RuleNetwork:
    """One for each step or prediction. `begin` is as for `Family.train`, and None in `prepare`."""

    def __init__(
        self, family: "WholePassFamily", call: Call, x: Any, given: BatchInfo, begin: Any
    ) -> None:
        self._family = family
        self._context = family.context
        self._state = family.state
        self._call = call
        self._x = x
        self._given = given
        self._begin = begin
        self.logged: dict[str, Tensor] = {}
        self._entries: dict[str, Entry] = {}
        self._logits: dict[int, Tensor] = {}  # each trace's, as the model laid them out
        self._backwards: dict[Tensor, Backward] = {}  # by those logits
        self._has_run = False
        self._has_begun = False
        self._calls_at_taps = 0
        # For the wiring: the `.grad` of each weight that no step has yet reached by autograd.
        seen = self._context.seen.by_autograd or ()
        self._unreached: Any = {p: _stamp(p) for p in family.weights if p not in seen}
        self.sites = family.sites
        self.outputs = family.readout.outputs
        self.input_shape = family.input_shape

    @property
    def step(self) -> int:
        return self._context.steps.so_far()

    @property
    def is_feedforward(self) -> bool:
        flow = self._context.plan.flow
        nodes = [node for node in flow.nodes if node.layer]
        on_trunk = set(flow.bottlenecks(flow.outputs[0])).issuperset(nodes)
        has_rows = all(n.layer and len(n.shape) == 1 - n.layer.channel_axis for n in nodes)
        return on_trunk and has_rows and len(nodes) == len(flow.called)

    @cached_property
    def blocks(self) -> list[Block]:
        self._begin_once()
        return self._family.cutter.cut(self._x, self._given.mask, self._entries, not self._begin)

    def parameters(self) -> list[nn.Parameter]:
        return [p for p in self._family.weights if p.requires_grad]

    def channel(self, name: str) -> Channel:
        require_choice("tap", name, self._family.channels)
        return self._family.channels[name]

    def generator(self) -> torch.Generator:
        return self._generator

    @cached_property
    def _generator(self) -> torch.Generator:
        context = self._context
        if self._given is NOTHING:  # a prediction must not move the training steps' streams
            return streams.stream(context.stream.seed, "predict", device=context.reference.device)
        return context.stream.generator(replica(), like=context.reference)

    def log(self, name: str, value: float | Tensor) -> None:
        value = torch.as_tensor(value)
        if value.numel() != 1:
            raise SetupError(f"network.log takes one number for '{name}'. Log a mean or a sum.")
        self.logged[name] = value.detach().float().reshape(())

    def add_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        if gradient.shape != parameter.shape:
            raise SetupError(f"A gradient of {gradient.shape} does not fit {parameter.shape}.")
        self._begin_once()
        in_place = self._state.in_place
        gradient = gradient.detach()
        is_used_at_once = in_place or (self._state.probe and self._state.probe.use_up)
        if not (is_used_at_once and _can_use_up(gradient, parameter)):
            gradient = torch.empty_like(parameter).copy_(gradient)
        if self._state.probe:
            self._state.probe.add(parameter, gradient)
        elif parameter.requires_grad:
            is_unreached = self._unreached.get(parameter) == _stamp(parameter)
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
            self._unreached |= {parameter: _stamp(parameter)} if is_unreached else {}
            self._context.seen.own.add(parameter)
            if in_place:
                in_place.note_gradient(parameter)
                self._unreached.pop(parameter, None)

    def replacing(self, replacement: Replacement) -> contextlib.AbstractContextManager[None]:
        family = self._family
        if family.overwritten_weights is None:
            with self._state.having(is_cutting=True), torch.no_grad():
                make_pass = partial(self.observe, self._x)
                family.overwritten_weights = to_overwrite([*family.weights], make_pass)
        return replacing([*self.parameters()], family.overwritten_weights, replacement)

    @torch.no_grad()
    def update(self, parameter: Tensor, step: Tensor) -> None:
        if self._state.probing:
            self.add_gradient(parameter, -step)
        elif parameter.requires_grad:
            parameter.add_(step)
            self._context.seen.own.add(parameter)

    def draw(self, name: str, shape: tuple[int, ...]) -> Feedback:
        like = self._context.reference.new_empty(self.outputs, *shape)
        return self._context.draw(name, like, self._family.rule)

    def own(self, name: str, module: nn.Module, lr_scale: float = 1.0) -> nn.Module:
        if self._begin or name in self._family.modules:
            raise SetupError(f"Call network.own in prepare, and only once for the name '{name}'.")
        self._family.own(name, module)
        if lr_scale != 1:
            self._context.lr_scales |= dict.fromkeys(module.parameters(), float(lr_scale))
        return module

    def observe(self, x: Any, at_tap: AtTap | None = None, offsets: Offsets = None) -> Trace:
        context = self._context
        for_tangents = carrying_tangents(context.plan.layers, self._family.fused)
        with (
            self._state.having(phase=Phase.OBSERVING),
            calls.untouched(context.model),
            for_tangents if in_forward_mode() else contextlib.nullcontext(),
        ):
            call = calls.caller(context.model)
            return self._record(call, x, at_tap, offsets, Maker.OBSERVATION)[0]

    def run(self, x: Any, at_tap: AtTap | None = None, offsets: Offsets = None) -> Trace:
        self._state.next_targets = self._given
        self._has_run = True
        self._has_begun = True
        maker = Maker.MODEL_AND_RULE if at_tap else Maker.MODEL
        trace, entries = self._record(self._call, x, at_tap, offsets, maker)
        self._entries.clear()
        self._entries |= entries
        return trace

    def products(self, x: Any) -> tuple[Trace, dict[str, Product]]:
        layers = [tap.layer for tap in self._family.activities.layer_taps]
        with keeping_products(layers, self._context) as found, torch.enable_grad():
            return self.run(x), found

    def output(self, logits: Tensor) -> Any:
        if "blocks" in vars(self) or not self._family.readout.gives_output:
            return self._family.cutter.output_for(logits)
        return self._family.readout.as_returned(logits)

    def loss(self, trace: Trace | Tensor) -> Tensor:
        output = self.output(trace) if isinstance(trace, Tensor) else trace.output
        return self._loss_of(output, self._given.targets)

    def losses(self, trace: Trace | Tensor) -> Tensor:
        loss = self._loop_loss(trace)
        logits = self._logits_of(trace)
        targets = self._given.targets
        if loss.reading().kind:
            each = loss.of_samples(self._family.readout.rows(logits))
            return each + (self.loss(trace) - each.mean())  # with any penalty on the weights
        # A loss that cannot be read is asked about each sample, and has to be their mean or sum.
        assert targets is not None
        pairs = zip(logits.split(1), targets.split(1), strict=True)
        each = torch.stack([self._loss_of(self._output_with(trace, z), y) for z, y in pairs])
        whole = self.loss(trace)
        is_mean, is_sum = (torch.isclose(it, whole, 1e-2) for it in (each.mean(), each.sum()))
        message = "network.losses needs a loss that is the mean or the sum of the samples' own."
        self._context.checks.require(is_mean | is_sum | ~whole.isfinite(), message)
        return torch.where(is_mean, each, each * len(each))

    def error(self, trace: Trace | Tensor) -> Tensor:
        return self._family.readout.rows(self._backward_to_logits(trace).error)

    def batch(self, trace: Trace | Tensor) -> Batch:
        batch = self._family.batch(self._loop_loss(trace))
        return replace(batch, lay_out=lambda weights: weights.mean(-1, True))

    def weighted(self, name: str, signal: Tensor, batch: Batch) -> Tensor:
        if not isinstance(weights := batch.weights, Tensor):
            return signal * weights
        return self.scaled(name, signal, weights.flatten(1).sum(1))

    def scaled(self, name: str, signal: Tensor, factors: Tensor) -> Tensor:
        family = self._family
        laid_out = None
        layer = self._entries[name].layer if family.rule.per_layer else None
        if layer:
            laid_out = at_samples(layer, signal.shape, factors, self._context.plan.samples)
        else:
            (tap,) = (tap for tap in family.taps if tap.name == name)
            laid_out = factors.view(-1, *[1] * (signal.ndim - 1)).movedim(0, tap.batch_axis)
        if laid_out is None:
            message = f"The loss weighs samples differently, and '{name}' has no axis for them."
            is_even = factors.std(0, correction=0) <= 1e-4 * factors[0].abs()
            self._context.checks.require(is_even, message)
        return signal * (factors[0] if laid_out is None else laid_out)

    def end_step(self) -> None:
        has_advanced = self._has_run
        if "blocks" in vars(self) and not self._has_run:
            self._family.cutter.keep_statistics()
            has_advanced = self._family.cutter.advance_streams()
        # `observe` and blocks restore the random streams, so the next step would draw the same.
        if self._calls_at_taps or not has_advanced:
            seed = streams.position_of_global_stream()
            streams.seed_global_streams(seed, "next step", host_only=self._context.reference.is_cpu)
        if not self._state.probing:
            reached = {p for p, stamp in self._unreached.items() if _stamp(p) != stamp}
            self._context.seen.by_autograd = reached | (self._context.seen.by_autograd or set())

    def correlate(self, name: str, vector: Tensor, tensor: Tensor) -> Tensor:
        (tap,) = (tap for tap in self._family.taps if tap.name == name)
        real = real_units(tap, tensor.shape, self._given.mask)
        dtype = self._context.reference.dtype
        rows = real.sum() if real is not None and tap.sequence else tensor.numel() // tap.width
        with calls.without_autocast(tensor):
            return tap.correlate(vector.to(dtype), tensor if real is None else tensor * real) / rows

    def backward(self, loss: Tensor, signals: Mapping[Any, Tensor] | None = None) -> None:
        pairs: list[tuple[Tensor, Tensor | None]] = [(loss, None)]
        for name, signal in (signals or {}).items():
            if isinstance(name, Tensor):
                pairs.append((name, signal))
                continue
            require_choice("tap", name, self._entries)
            if self._entries[name] is None:
                raise SetupError(
                    f"Block '{name}' has run twice, so its signal has no one place. Run the other "
                    "call under torch.no_grad(), or give the block's output as the signal's key."
                )
            tensor, real, _ = self._entries[name]
            pairs.append((tensor, signal if real is None else signal * real))
        pairs = [pair for pair in pairs if pair[0].requires_grad]
        if roots := [root for root, _ in pairs]:
            self._state.backward(roots, [signal for _, signal in pairs])

    def _begin_once(self) -> None:
        if self._begin and not self._has_begun:
            self._state.next_targets = self._given
            self._has_begun = True
            self._begin()

    def _loss_of(self, output: Any, targets: Tensor | None) -> Tensor:
        assert self._given.loss_fn is not None and targets is not None
        return self._given.loss_fn(output, targets)

    def _loop_loss(self, trace: Trace | Tensor) -> LoopLoss:
        see = partial(self._backward_to_logits, trace)
        return LoopLoss(self._context.losses, self._given, self._logits_of(trace), see)

    def _logits_of(self, trace: Trace | Tensor) -> Tensor:
        return trace if isinstance(trace, Tensor) else self._logits[id(trace)]

    def _output_with(self, trace: Trace | Tensor, logits: Tensor) -> Any:
        """What the model would have returned with other logits."""
        readout = self._family.readout
        own = self._logits_of(trace)
        if readout.gives_output:
            return readout.as_returned(logits)
        output = self._family.cutter.output_for(own) if isinstance(trace, Tensor) else trace.output
        if not any(tensor is own for tensor in calls.tensors_in(output)):
            raise SetupError("The model does not return its logits, so they need a gradient here.")
        return map_tensors(lambda tensor: logits if tensor is own else tensor, output)

    def _backward_to_logits(self, trace: Trace | Tensor) -> Backward:
        logits = key = self._logits_of(trace)
        if key not in self._backwards:
            with torch.enable_grad():
                if key.requires_grad:
                    unchanged = version(logits)
                    loss = self.loss(trace)
                else:
                    unchanged = 0
                    logits = key.detach().requires_grad_().clone()
                    loss = self._loss_of(self._output_with(trace, logits), self._given.targets)
            if version(logits) != unchanged:
                raise RuntimeError(
                    f"{self._family.rule.name} needs the error at the logits, and the loss changes "
                    "them in place. Let it work on a copy."
                )
            (error,) = torch.autograd.grad(loss, logits, retain_graph=True)
            self._backwards[key] = Backward(logits.detach(), error, logits.grad_fn, loss)
        return self._backwards[key]

    def _record(
        self, call: Call, x: Any, at_tap: AtTap | None, offsets: Offsets, maker: Maker
    ) -> tuple[Trace, Any]:
        if self._state.in_place:
            self._state.in_place.require_unstepped()
        kept = self._family.activities
        first = next_serial_number()
        draws = at_tap and self._family.rule.draws_at_taps
        kept.start(partial(self._with_own_streams, at_tap) if draws else at_tap, offsets)
        torch.clear_autocast_cache()  # which holds the weights as they were before any change
        try:
            if torch.is_grad_enabled() or not kept.needs_graph:
                output = call(x)
            else:
                with self._state.having(phase=Phase.OBSERVING), torch.enable_grad():
                    output = call(x)
                output, kept.logits, kept.activities = _detached(
                    output, kept.logits, kept.activities
                )
            assert kept.logits is not None
            trace = Trace(output, self._family.readout.rows(kept.logits), kept.activities)
            self._logits[id(trace)] = kept.logits
            weakref.finalize(trace, self._logits.pop, id(trace), None)
            return trace, kept.entries
        finally:
            kept.start(None, on=False)
            if torch.is_grad_enabled():
                self._context.makers.add(first, maker)

    def _with_own_streams(self, at_tap: Any, name: str, activity: Tensor) -> Tensor:
        """Calls `at_tap` with new random streams, so that its noise moves no dropout mask."""
        self._calls_at_taps += 1
        with streams.separate_streams(
            activity.device, streams.position_of_global_stream(), self._calls_at_taps
        ):
            return at_tap(name, activity)


def _can_use_up(gradient: Tensor, parameter: Tensor) -> bool:
    """A large gradient is stepped with at once, so a copy would only double it."""
    is_alike = gradient.stride() == parameter.stride() and gradient.dtype == parameter.dtype
    return is_alike and gradient.nbytes >= MOST_WAITING_BYTES


def _stamp(parameter: Tensor) -> tuple[int, int] | None:
    return None if parameter.grad is None else (id(parameter.grad), version(parameter.grad))


def _detached(*values: Any) -> Any:
    """A tensor that stands in two places is still one tensor afterwards."""
    return map_tensors(cache(Tensor.detach), values)
