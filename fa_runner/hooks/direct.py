"""The hooks of the direct rules.

Each tap's tensor is detached before it goes on, so no true gradient is computed below the output
layer. At the output, one autograd node takes all the taps and in backward hands each its signal.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.hooks.passes import PassState
from fa_runner.layers import calls
from fa_runner.planning.readout import Readout
from fa_runner.planning.taps import Tap
from fa_runner.rules.base import Batch, DirectRule
from fa_runner.rules.feedback import Feedback

Offer = tuple[Tensor, Tensor | None] | None


class _Junction(torch.autograd.Function):
    """`tensors` are the tapped ones and then, if the rule learns them, their feedback matrices."""

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        path: "DirectPath",
        taps: list[Tap],
        offer: Offer,
        *tensors: Tensor,
    ) -> Tensor:
        ctx.path, ctx.taps, ctx.offer = path, taps, offer
        ctx.shapes = [tensor.shape for tensor in tensors]
        if path.rule.learns_feedback:
            ctx.save_for_backward(*tensors[: len(taps)])
        return calls.alias(output)

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        path, taps = ctx.path, ctx.taps
        source = path.source(error, ctx.offer)
        gradients = [path.signal(tap, source, ctx.shapes[i]) for i, tap in enumerate(taps)]
        if path.rule.learns_feedback:
            activities = zip(taps, ctx.saved_tensors, strict=True)
            gradients += [tap.correlate(tap.fold(source), h) for tap, h in activities]
        return error, None, None, None, *gradients


class DirectPath:
    def __init__(
        self,
        rule: DirectRule,
        taps: list[Tap],
        feedback: dict[str, Feedback],
        readout: Readout,
        state: PassState,
    ) -> None:
        self.rule, self.taps, self.feedback = rule, taps, feedback
        self._readout, self._state = readout, state
        self._reached: dict[str, list[Tensor]] = {}
        self._parameters: list[nn.Parameter] = []
        self._early_gradient: tuple[nn.Parameter, int] | None = None

    def install(self, model: nn.Module) -> list[Any]:
        self._parameters = list(model.parameters())
        handles = []
        for tap in self.taps:
            module = model.get_submodule(tap.port.module)
            if tap.port.at_input:
                hook = partial(self._at_input, tap)
                handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))
            else:
                handles.append(module.register_forward_hook(partial(self._at_output, tap)))
        last = model.get_submodule(self._readout.module)
        return [*handles, last.register_forward_hook(self._at_readout)]

    def begin(self) -> None:
        self._reached = {}
        if self._state.training:
            self._require(self._state.taken)

    def source(self, error: Tensor, offer: Offer) -> Tensor:
        self._require(offer)
        rows = self._readout.rows(error)
        dtype = torch.promote_types(error.dtype, torch.float32)
        size: int | Tensor = rows.numel() // rows.shape[-1]
        targets, indices, has_labels = None, None, False
        if offer is not None:
            given, indices = offer[0].to(error.device), offer[1]
            has_labels = self._readout.is_labels(given)
            if self.rule.needs_targets:
                targets = self._readout.target_rows(given, error.shape, dtype)
            if has_labels and self.rule.needs_size and given.shape == rows.shape[:-1]:
                size = (given >= 0).sum(dtype=dtype).clamp(min=1)
        state = self._state
        batch = Batch(size, targets, has_labels, indices, state.loss_scale, state.probing)
        return self.rule.source(rows, batch).to(error.dtype)

    def signal(self, tap: Tap, source: Tensor, shape: torch.Size) -> Tensor:
        signal = self.feedback[tap.name].send(
            tap.fold(source), lambda v, b: tap.project(v, b, shape)
        )
        scale = self.rule.scale(tap.width)
        return signal if scale == 1 else signal * scale

    def _require(self, offer: Offer) -> None:
        if self.rule.needs_targets and offer is None:
            raise RuntimeError(
                f"{self.rule.name} has no targets for this pass. Call rule.set_targets(y) before "
                "every forward pass that trains; evaluate under torch.no_grad()."
            )
        if self.rule.needs_indices and (offer is None or offer[1] is None):
            raise RuntimeError(
                f"{self.rule.name} needs each sample's place in the training set. "
                "Pass indices=... to rule.set_targets and to alignment."
            )

    def _at_input(self, tap: Tap, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self._state.active:
            return None
        return calls.with_first_input(args, kwargs, self._cut(tap, calls.first_input(args, kwargs)))

    def _at_output(self, tap: Tap, module: nn.Module, args: Any, output: Any) -> Any:
        if not self._state.active:
            return output
        return calls.map_first_output(output, lambda activity: self._cut(tap, activity))

    def _cut(self, tap: Tap, activity: Tensor) -> Tensor:
        state = self._state
        if not state.open:
            if calls.in_backward():
                return activity.detach()
            raise RuntimeError(
                f"Tap '{tap.name}' was reached outside a call of the model, where it can get no "
                "signal. Call model(x), or run this part under torch.no_grad() or rule.paused()."
            )
        if tap.name in self._reached and not tap.over_time:
            raise RuntimeError(f"Tap '{tap.name}' was reached twice in one pass.")
        tap.check(activity)
        visits = self._reached.setdefault(tap.name, [])
        if activity.requires_grad:
            if self.rule.update_in_forward and state.training and not state.probing:
                self._update_now(tap, activity)
            else:
                visits.append(activity)
        return activity.detach()

    def _update_now(self, tap: Tap, activity: Tensor) -> None:
        assert self._state.taken is not None
        targets = self._state.taken[0]
        shape = self._readout.shape_for(targets)
        with calls.without_autocast(activity):
            # The rule ignores the error, which is not known yet, but for its shape.
            source = self.source(activity.new_zeros(()).expand(shape), self._state.taken)
            activity.backward(self.signal(tap, source, activity.shape))

    def _at_readout(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not self._state.active or not self._state.open:
            return output
        reached, self._reached = self._reached, {}
        taps, tensors = [], []
        for tap in self.taps:
            if tap.name not in reached:
                raise RuntimeError(
                    f"Tap '{tap.name}' was not reached in this pass, as it was for the example. "
                    "Name taps that every pass reaches, with taps=[...]."
                )
            if visits := reached[tap.name]:
                taps.append(tap)
                tensors.append(torch.stack(visits, 1) if tap.over_time else visits[0])
        if not taps:
            return calls.map_first_output(output, self._guard_early_gradients)
        if self.rule.learns_feedback:
            tensors += [self.feedback[tap.name].matrix for tap in taps]
        join: Callable[..., Tensor] = _Junction.apply
        offer = self._state.taken
        return calls.map_first_output(output, lambda y: join(y, self, taps, offer, *tensors))

    def _guard_early_gradients(self, output: Tensor) -> Tensor:
        if self.rule.update_in_forward and output.requires_grad and not self._state.probing:
            filled = ((p, p.grad._version) for p in self._parameters if p.grad is not None)
            self._early_gradient = next(filled, None)
            output.register_hook(self._require_early_gradients)
        return output

    def _require_early_gradients(self, error: Tensor) -> None:
        if self._early_gradient is not None:
            parameter, version = self._early_gradient
            if parameter.grad is None or parameter.grad._version != version:
                raise RuntimeError(
                    "The gradients from the forward pass were erased. With update_in_forward, "
                    "call zero_grad() before model(x), not after it."
                )
