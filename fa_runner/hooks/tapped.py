"""The hooks of all rules whose signals arrive at taps.

The graph is cut behind each tap, so no true gradient is computed below the output layer. At the
output, one autograd node takes all the tapped tensors and in backward hands each its signal.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fa_runner.graph.ports import hook_port
from fa_runner.hooks.gates import gate, spent_gate
from fa_runner.hooks.passes import NOTHING, Given
from fa_runner.hooks.path import Board, Path, Stateful
from fa_runner.hooks.refusals import refuse_second_derivative
from fa_runner.layers import calls
from fa_runner.planning.taps import Tap
from fa_runner.rules.base import Batch, Rule
from fa_runner.torch_compat import in_backward, version


class Arrival(NamedTuple):
    tap: Tap
    shape: torch.Size
    activity: Tensor | None  # only for a path that `reads_activities`


class TappedPath(Path):
    reads_activities = False

    def __init__(self, rule: Rule, board: Board) -> None:
        super().__init__(rule, board)
        assert board.plan.readout is not None
        self.readout = board.plan.readout
        self.taps = [tap for tap, owner in board.plan.taps.items() if owner is rule]
        self._reached: dict[str, list[Tensor]] = {}
        self._early_gradient: tuple[nn.Parameter, int] | None = None

    def gradients(self, error: Tensor, given: Given, arrivals: Sequence[Arrival]) -> list[Any]:
        """Each tap's signal, and then the gradients of what each has `learned_at` it."""
        raise NotImplementedError

    def learned_at(self, tap: Tap) -> list[Tensor]:
        return []

    def install(self) -> list[Any]:
        model, plan, handles = self.board.model, self.board.plan, []
        detaching = {layer.module for layer in plan.cut_layers()}
        for tap in self.taps:
            cut = plan.cut_port(tap)
            bare = cut is not None and plan.is_untouched_until(tap, cut)
            handles.append(hook_port(model, tap.port, partial(self._at_tap, tap, cut, bare)))
            if (
                cut
                and cut != tap.port
                and (cut.call or model.get_submodule(cut.module) not in detaching)
            ):
                handles.append(hook_port(model, cut, self._at_cut))
        last = model.get_submodule(self.readout.module)
        return [*handles, last.register_forward_hook(self._at_readout)]

    def begin_pass(self) -> None:
        self._reached = {}
        if self.state.training and self.taps:
            self._require(self.state.taken)

    def stateful(self) -> dict[str, Stateful]:
        order = list(dict.fromkeys([*self.board.plan.taps.values(), self.rule]))
        return {f"rule {order.index(self.rule)}": self.rule}

    def batch(self, error: Tensor, given: Given) -> Batch:
        self._require(given)
        readout, rule, state = self.readout, self.rule, self.state
        leading = readout.rows(error).shape[:-1]
        dtype = torch.promote_types(error.dtype, torch.float32)
        counted = readout.real_rows(leading, given.mask)
        targets, has_labels = None, False
        if given.targets is not None:
            offered = given.targets
            if offered.device != error.device:
                offered = offered.to(error.device)
            has_labels = readout.is_labels(offered)
            if rule.needs_targets:
                targets = readout.target_rows(offered, error.shape, dtype)
                targets = targets if counted is None else targets * counted[..., None]
            if has_labels and rule.needs_size and offered.shape == leading:
                counted = offered >= 0 if counted is None else (offered >= 0) & counted
        size = leading.numel() if counted is None else counted.sum(dtype=dtype).clamp(min=1)
        return Batch(size, targets, has_labels, given.indices, state.loss_scale, state.probing)

    def require_whole_model(self, place: str) -> None:
        if self.state.active and not self.state.open and not in_backward():
            raise RuntimeError(
                f"{place} was reached outside a call of the model, where it can get no "
                "signal. Call model(x), or run this part under torch.no_grad() or rule.paused()."
            )

    def _require(self, given: Given) -> None:
        if self.rule.needs_targets and given.targets is None:
            raise RuntimeError(
                f"{self.rule.name} has no targets for this pass. Call rule.set_targets(y) before "
                "every forward pass that trains; evaluate under torch.no_grad()."
            )
        if self.rule.needs_indices and given.indices is None:
            raise RuntimeError(
                f"{self.rule.name} needs each sample's place in the training set. "
                "Pass indices=... to rule.set_targets and to alignment."
            )

    def _at_tap(self, tap: Tap, cut: Any, bare: bool, activity: Tensor) -> Tensor:
        state = self.state
        if not state.active:
            return activity
        self.require_whole_model(f"Tap '{tap.name}'")
        if state.open:
            self._visit(tap, activity)
        if cut is tap.port or (cut is None and torch.compiler.is_compiling()):
            return activity.detach()
        if not activity.requires_grad or (bare and not self._updates_now):
            return activity
        gated = spent_gate(activity) if self._updates_now else gate(activity)
        if cut is None and state.open:
            state.gatekeeper.watch(gated)
        return gated

    def _at_cut(self, tensor: Tensor) -> Tensor:
        return tensor.detach() if self.state.active else tensor

    @property
    def _updates_now(self) -> bool:
        return self.rule.update_in_forward and self.state.training and not self.state.probing

    def _visit(self, tap: Tap, activity: Tensor) -> None:
        name = tap.name
        if name in self._reached and not tap.over_time:
            raise RuntimeError(f"Tap '{name}' was reached twice in one pass.")
        tap.check(activity)
        visits = self._reached.setdefault(name, [])
        if not torch.compiler.is_compiling():
            self.state.gatekeeper.shut_from(activity)
        if activity.requires_grad and self._updates_now:
            self._update_now(tap, activity)
        elif activity.requires_grad:
            visits.append(activity)

    def _update_now(self, tap: Tap, activity: Tensor) -> None:
        given = self.state.taken
        assert given.targets is not None
        # The rule ignores the error, which is not known yet, but for its shape.
        error = activity.new_zeros(()).expand(self.readout.shape_for(given.targets))
        with calls.without_autocast(activity):
            found = self.gradients(error, given, [Arrival(tap, activity.shape, activity.detach())])
            pairs = zip([activity, *self.learned_at(tap)], found, strict=True)
            torch.autograd.backward(*zip(*(p for p in pairs if p[1] is not None), strict=True))

    def _at_readout(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not self.state.open or not self.state.active:
            return output
        return calls.map_first_output(output, self._join)

    def _join(self, output: Tensor) -> Tensor:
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
        if not torch.compiler.is_compiling():
            self.state.gatekeeper.shut_from(output)
        if not taps:
            return self._guard_early_gradients(output)
        tensors += [tensor for tap in taps for tensor in self.learned_at(tap)]
        join: Callable[..., Tensor] = _Junction.apply
        return join(output, self, taps, self.state.taken, *tensors)

    def _guard_early_gradients(self, output: Tensor) -> Tensor:
        if self._updates_now and output.requires_grad:
            parameters = self.board.model.parameters()
            filled = ((p, version(p.grad)) for p in parameters if p.grad is not None)
            self._early_gradient = next(filled, None)
            output.register_hook(self._require_early_gradients)
        return output

    def _require_early_gradients(self, error: Tensor) -> None:
        if self._early_gradient is not None:
            parameter, seen = self._early_gradient
            if parameter.grad is None or version(parameter.grad) != seen:
                raise RuntimeError(
                    "The gradients from the forward pass were erased. With update_in_forward, "
                    "call zero_grad() before model(x), not after it."
                )


class _Junction(torch.autograd.Function):
    """`tensors` are the tapped ones, and then all that is learned at their taps."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, path: TappedPath, taps: list[Tap], given: Given, *tensors: Tensor
    ) -> Tensor:
        ctx.path, ctx.taps, ctx.given = path, taps, given
        ctx.shapes = [tensor.shape for tensor in tensors[: len(taps)]]
        if path.reads_activities:
            ctx.save_for_backward(*tensors[: len(taps)])
        return calls.alias(output)

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        path, state = ctx.path, ctx.path.state
        refuse_second_derivative(path.rule.name)
        state.witness()
        if not (torch.compiler.is_compiling() or state.training or state.probing):
            state.offered = NOTHING  # a pass in eval mode has trained after all
        kept = ctx.saved_tensors if path.reads_activities else [None] * len(ctx.taps)
        arrivals = [Arrival(tap, ctx.shapes[i], kept[i]) for i, tap in enumerate(ctx.taps)]
        return error, None, None, None, *path.gradients(error, ctx.given, arrivals)
