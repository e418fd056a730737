"""The `network` that a `PassRule` is given. `rules/pass_rule.py` says what each method does."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.hooks.context import Call
from fa_runner.hooks.families.activities import (
    Entry,
    carrying_tangents,
)
from fa_runner.hooks.families.blocks import Block
from fa_runner.hooks.guards import reached_parameters
from fa_runner.hooks.loss.loop_loss import LoopLoss
from fa_runner.hooks.loss.reader import Backward
from fa_runner.hooks.padding import at_samples, real_units
from fa_runner.hooks.state import NOTHING, Given, Maker, Phase
from fa_runner.layers import calls
from fa_runner.ranks import rank
from fa_runner.rules.base import Batch
from fa_runner.rules.feedback import Feedback
from fa_runner.rules.pass_rule import AtTap, Trace
from fa_runner.streams import (
    position_of_global_stream,
    seed_global_streams,
    separate_streams,
    stream,
)
from fa_runner.torch_compat import map_tensors, next_serial_number, version

if TYPE_CHECKING:
    from fa_runner.hooks.families.whole_pass import WholePassFamily


class RuleNetwork:
    """One for each step or prediction. `begin` is None in `prepare`, where `x` is the example."""

    def __init__(
        self, family: "WholePassFamily", call: Call, x: Any, given: Given, begin: Any
    ) -> None:
        self._family, self._context, self._state = family, family.context, family.state
        self._call, self._x, self._given, self._begin = call, x, given, begin
        self._entries: dict[str, Entry] = {}
        self._logits: dict[int, Tensor] = {}  # each trace's, as the model laid them out
        self._backwards: dict[Tensor, Backward] = {}  # by those logits
        self._has_run, self._has_begun, self._calls_at_taps = False, False, 0
        # The first step shows the wiring which weights autograd reaches.
        self._is_surveyed = self._context.seen.by_autograd is None and not self._state.probing
        self._reached: set[Tensor] = set()
        self.sites, self.outputs = family.sites, family.readout.outputs
        self.input_shape = family.input_shape

    @cached_property
    def blocks(self) -> list[Block]:
        self._begin_once()
        return self._family.cutter.cut(self._x, self._given.mask, self._entries, not self._begin)

    def parameters(self) -> list[nn.Parameter]:
        return [p for p in self._context.model.parameters() if p.requires_grad]

    def generator(self) -> torch.Generator:
        return self._generator

    @cached_property
    def _generator(self) -> torch.Generator:
        context = self._context
        if self._given is NOTHING:  # a prediction must not move the training steps' streams
            return stream(context.stream.seed, "predict", device=context.reference.device)
        return context.stream.generator(rank(), like=context.reference)

    def log(self, name: str, value: float | Tensor) -> None:
        if not self._state.probing and self._given is not NOTHING:
            self._context.logged[name] = torch.as_tensor(value).detach().float().reshape(())

    def add_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        if gradient.shape != parameter.shape:
            raise SetupError(f"A gradient of {gradient.shape} does not fit {parameter.shape}.")
        self._begin_once()
        gradient = torch.empty_like(parameter).copy_(gradient.detach())
        if self._state.probe:
            self._state.probe.add(parameter, gradient)
        elif parameter.requires_grad:
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
            self._context.seen.own.add(parameter)

    def draw(self, name: str, shape: tuple[int, ...]) -> Feedback:
        context = self._family.context
        return context.draw(
            name, context.reference.new_empty(self.outputs, *shape), self._family.rule
        )

    def own(self, name: str, module: nn.Module, lr_scale: float = 1.0) -> nn.Module:
        if self._begin or f"head at {name}" in self._family.stateful():
            raise SetupError(f"Call network.own in prepare, and only once for the name '{name}'.")
        self._family.own(name, module)
        if lr_scale != 1:
            self._context.lr_scales |= dict.fromkeys(module.parameters(), float(lr_scale))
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
        self._has_begun, maker = True, Maker.MODEL_AND_RULE if at_tap else Maker.MODEL
        trace, entries = self._record(self._call, x, at_tap, maker)
        self._entries.clear()
        self._entries |= entries
        return trace

    def loss(self, trace: Trace | Tensor) -> Tensor:
        if isinstance(trace, Tensor):
            return self._loss_of(self._family.cutter.output_for(trace), self._given.targets)
        return self._loss_of(trace.output, self._given.targets)

    def losses(self, trace: Trace | Tensor) -> Tensor:
        loss, logits, targets = self._loop_loss(trace), self._logits_of(trace), self._given.targets
        if loss.reading().kind:
            return loss.of_samples(self._family.readout.rows(logits))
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

    def end_step(self) -> None:
        if "blocks" in vars(self) and not self._has_run:
            self._family.cutter.keep_statistics()
        # What `observe`, blocks and `at_tap` have drawn was put back, and must not come again.
        if self._calls_at_taps or not self._has_run:
            seed_global_streams(position_of_global_stream(), "next step")
        if self._is_surveyed:
            self._context.seen.by_autograd = self._reached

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
        if roots := [root for root, _ in pairs]:
            if self._is_surveyed:
                self._reached |= reached_parameters(roots)
            self._state.backward(roots, [signal for _, signal in pairs])

    def _begin_once(self) -> None:
        if self._begin and not self._has_begun:
            self._state.offered, self._has_begun = self._given, True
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
        readout, own = self._family.readout, self._logits_of(trace)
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
                    unchanged, loss = version(logits), self.loss(trace)
                else:
                    unchanged, logits = 0, key.detach().requires_grad_().clone()
                    loss = self._loss_of(self._output_with(trace, logits), self._given.targets)
            if version(logits) != unchanged:
                raise RuntimeError(
                    f"{self._family.rule.name} needs the error at the logits, and the loss changes "
                    "them in place. Let it work on a copy."
                )
            (error,) = torch.autograd.grad(loss, logits, retain_graph=True)
            self._backwards[key] = Backward(logits.detach(), error, logits.grad_fn, loss)
        return self._backwards[key]

    def _record(self, call: Call, x: Any, at_tap: AtTap | None, maker: Maker) -> tuple[Trace, Any]:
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
