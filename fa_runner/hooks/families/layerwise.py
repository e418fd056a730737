"""The hooks that send δ to a layer's input through B, and those that send nothing.

The input is detached before the layer runs, so the native kernel gives the output and the weight's
gradient, and δW is never computed. `_ThroughFeedback` then joins the output to the real input.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fa_runner.errors import SetupError, listing, pasteable
from fa_runner.hooks.context import Context, Family
from fa_runner.hooks.families.blocks import PULL_BACK
from fa_runner.hooks.guards import refuse_second_derivative, refusing
from fa_runner.hooks.state import Phase
from fa_runner.layers import calls
from fa_runner.layers.adapted import Adapted
from fa_runner.layers.base import Layer
from fa_runner.layers.calls import ForwardWrap
from fa_runner.rules.base import LayerwiseRule
from fa_runner.rules.feedback import Feedback
from fa_runner.torch_compat import next_serial_number


class Detacher:
    """Runs a layer on a detached input, so that δW is never computed."""

    _call: Callable[..., Tensor]

    def __init__(self, layer: Layer, context: Context) -> None:
        self.layer = layer
        self._context = context
        self._state = context.state

    def install(self) -> list[Any]:
        return [ForwardWrap(self.layer.module, self._call, innermost=True)]

    def _live_input(self, args: Any, kwargs: Any) -> Tensor | None:
        """The input, if it has to be detached."""
        if not torch.compiler.is_compiling():
            self._state.latest.called[self.layer] += 1
        inputs = calls.first_input(args, kwargs)
        return inputs if inputs.requires_grad and self._state.active else None


class Cut(Detacher):
    def __init__(self, layer: Layer, context: Context) -> None:
        super().__init__(layer, context)
        self._reads_data = layer in context.plan.data_layers
        self._has_no_signal = all(rule.freezes for rule in context.plan.assignment.rules())

    def _call(self, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        if (inputs := self._live_input(args, kwargs)) is None:
            return forward(*args, **kwargs)
        if self._state.phase is Phase.BLOCK:
            return calls.on_first_input(forward, self._in_block(inputs), args, kwargs)
        if not self._has_no_signal:
            self._state.require_whole_model("Layer", self.layer.name)
        if self._reads_data and self._state.in_forward:
            self._state.latest.dropped += (inputs,)
        return calls.on_first_input(forward, inputs.detach(), args, kwargs)

    def _in_block(self, inputs: Tensor) -> Tensor:
        assignment = self._context.plan.assignment
        message = (
            f"A gradient at the input of '{self.layer.name}' needs a matrix of the inner rule. Set "
            f"needs_blocks = True in {assignment.default.name}, or say inner='BP'. {PULL_BACK}"
        )
        return inputs if assignment.inner.uses_transposed_weights else refusing(inputs, message)


class LayerwiseFamily(Family):
    rule: LayerwiseRule

    def __init__(self, rule: LayerwiseRule, context: Context) -> None:
        super().__init__(rule, context)
        self._relays: list[_FeedbackLayer] = []
        self._stale = False
        layers = context.plan.relaying_layers(rule)
        tap_names = set(context.feedback)
        if rule.learns_feedback:
            _refuse_computed_weights(rule, layers)
        links: dict[Hashable, Feedback] = {}  # one for each weight, however often it is shared
        for layer in layers:
            name = f"{layer.name}.weight" if layer.name in tap_names else layer.name
            if (link := links.get(layer.weight_identity)) is None:
                link = context.draw(name, layer.weight.detach(), rule, layer)
                links[layer.weight_identity] = link
                rule.prepare(link.matrix.detach(), layer.weight.detach(), link)
                link.matrix.data.copy_(link.effective())
            context.feedback[name] = link
            self._relays.append(_FeedbackLayer(layer, self, link))
        refreshes = rule.defines("refresh", LayerwiseRule)
        changing = [link for link in links.values() if refreshes or "mask" in link.state]
        # A computed weight is known only once a pass has applied it.
        self._computed = [link for link in changing if link.layer and link.layer.computed]
        self._links = [link for link in changing if link not in self._computed]
        self._due: set[Feedback] = set()

    def install(self) -> list[Any]:
        return [handle for relay in self._relays for handle in relay.install()]

    def begin_pass(self) -> None:
        # A model in eval mode may still be trained, which only a backward pass shows.
        self._stale = True
        if self._computed:
            self._due = set(self._computed)
        if self.state.latest.is_training or torch.compiler.is_compiling():
            self.refresh_if_stale()

    def refresh_if_stale(self) -> None:
        if self._stale:
            self._stale = False
            for link in self._links:
                self.refresh(link)

    def refresh_if_due(self, link: Feedback) -> None:
        if self._computed and link in self._due:
            self._due.remove(link)
            self.refresh(link)

    @torch.no_grad()
    def refresh(self, link: Feedback) -> None:
        assert link.layer is not None
        if self.context.is_elsewhere(link):
            return
        self.rule.refresh(link.matrix.detach(), link.layer.weight.detach(), link)
        if "mask" in link.state:
            link.matrix.data.mul_(link.state["mask"])


def _refuse_computed_weights(rule: LayerwiseRule, layers: list[Layer]) -> None:
    if names := [layer.name for layer in layers if isinstance(layer, Adapted)]:
        raise SetupError(
            f"{rule.name} gives B the update of W, but under LoRA the W of {listing(names)} is "
            "frozen, and has none. Use another rule, such as FA or WM, or no LoRA."
        )
    if names := list(dict.fromkeys(layer.name for layer in layers if layer.computed)):
        advice = pasteable("layers", dict.fromkeys(names, "FA"))
        raise SetupError(
            f"{rule.name} gives B the update of W, but the weight of {listing(names)} is computed "
            "from other parameters, and has none.\n"
            f"Give those layers another rule, as in {advice}."
        )


class _ThroughFeedback(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: Tensor, inputs: Tensor, relay: "_FeedbackLayer", real: Tensor | None
    ) -> Tensor:
        ctx.relay = relay
        ctx.shape = inputs.shape
        ctx.real = real
        ctx.layer = relay.layer.as_last_called()
        return calls.alias(output)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor, Tensor, None, None]:
        relay = ctx.relay
        shape = ctx.shape
        refuse_second_derivative(relay.family.rule.name)
        if not torch.compiler.is_compiling():
            relay.family.refresh_if_stale()
            relay.family.refresh_if_due(relay.feedback)
        signal = relay.feedback.send(delta, lambda d, b: ctx.layer.input_gradient(d, shape, b))
        return delta, signal if ctx.real is None else signal * ctx.real, None, None


class _FeedbackLayer(Detacher):
    def __init__(self, layer: Layer, family: LayerwiseFamily, feedback: Feedback) -> None:
        super().__init__(layer, family.context)
        self.family = family
        self.feedback = feedback

    def _call(self, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        state = self._state
        inputs = self._live_input(args, kwargs)
        alone = state.is_stray_call
        if alone:
            self._begin_part()
        elif self.feedback.layer is self.layer and state.latest.is_training and state.active:
            self.family.refresh_if_due(self.feedback)
        first = next_serial_number() if alone and not torch.compiler.is_compiling() else None
        if inputs is None:
            output = forward(*args, **kwargs)
        else:
            output = calls.on_first_input(forward, inputs.detach(), args, kwargs)
            # δ is zero at padding, but noise would not be.
            noisy = self.feedback.limits.noisy
            real = self.family.context.real_rows(self.layer, inputs) if noisy else None
            output = _ThroughFeedback.apply(output, inputs, self, real)
        if first is not None:
            self._context.makers.add(first)
        return output

    def _begin_part(self) -> None:
        """Prepares B for a part of the model that is called alone, and so starts no pass."""
        rule = self.family.rule
        if rule.learns_feedback:
            raise RuntimeError(f"{rule.name} can learn only in a call of the whole model.")
        self._context.compiled |= torch.compiler.is_compiling()
        self.feedback.follow(self.layer.stored_weight)
        if self.family.context.model.training:
            self.family.refresh(self.feedback)
        else:
            self.family._stale = True
            self.family._due.add(self.feedback)
