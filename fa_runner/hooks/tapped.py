"""The hooks of all rules whose signals arrive at taps.

The graph is cut behind each tap, so no true gradient is computed below the output layer. At the
output, one autograd node takes all the tapped tensors and in backward hands each its signal.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fa_runner.graph.ports import hook_port
from fa_runner.hooks.early_updates import EarlyUpdates
from fa_runner.hooks.loss.loop_loss import LoopLoss
from fa_runner.hooks.padding import require_mask_fits
from fa_runner.hooks.passes import Given
from fa_runner.hooks.path import Board, Path, Stateful
from fa_runner.hooks.refusals import refuse_second_derivative
from fa_runner.hooks.stops import Stops
from fa_runner.layers import calls
from fa_runner.planning.taps import Tap
from fa_runner.rules.base import Batch, Rule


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
        self._stops, self._early = Stops(self.taps, board, self._at_cut), EarlyUpdates(board)

    def gradients(self, error: Tensor, loss: LoopLoss, arrivals: Sequence[Arrival]) -> list[Any]:
        """Each tap's signal, and then the gradients of what each has `learned_at` it."""
        raise NotImplementedError

    def learned_at(self, tap: Tap) -> list[Tensor]:
        return []

    def install(self) -> list[Any]:
        model = self.board.model
        return [
            *(hook_port(model, tap.port, partial(self._at_tap, tap)) for tap in self.taps),
            *self._stops.install(),
            model.get_submodule(self.readout.module).register_forward_hook(self._at_readout),
        ]

    def begin_pass(self) -> None:
        self._reached = {}
        if self.state.training and self.taps:
            self._require(self.state.taken)
        if self.rule.update_in_forward:
            self._early.begin_pass()

    def stateful(self) -> dict[str, Stateful]:
        order = list(dict.fromkeys([*self.board.plan.taps.values(), self.rule]))
        return {f"rule {order.index(self.rule)}": self.rule}

    def batch(self, loss: LoopLoss) -> Batch:
        given, readout, targets = loss.given, self.readout, None
        self._require(given)
        if self.rule.needs_targets and given.targets is not None:
            targets = loss.given_rows()
            if (real := readout.real_rows(targets.shape[:-1], given.mask)) is not None:
                targets = targets * real[..., None]
        has_labels = given.targets is not None and readout.is_labels(given.targets)
        return Batch(loss, targets, has_labels, given.indices, self.state.probing)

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

    def _at_tap(self, tap: Tap, activity: Tensor) -> Tensor:
        if not self.state.active:
            return activity
        self.state.require_whole_model("Tap", tap.name)
        if self.state.open:
            self._visit(tap, activity)
        return self._stops.behind(tap, activity, spent=self._updates_now)

    def _at_cut(self, name: str, tensor: Tensor) -> None:
        """A tap at the input of a block that was skipped is served at the next block that runs."""
        if name in self._reached or not self.state.open or torch.compiler.is_compiling():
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
        return self.rule.update_in_forward and self.state.training and not self.state.probing

    def _visit(self, tap: Tap, activity: Tensor) -> None:
        name = tap.name
        if name in self._reached and not tap.over_time:
            raise RuntimeError(f"Tap '{name}' was reached twice in one pass.")
        tap.check(activity)
        visits = self._reached.setdefault(name, [])
        if not (activity.requires_grad and self._stops.before(activity)):
            return
        if self._updates_now:
            self._update_now(tap, activity)
        else:
            visits.append(activity)

    def _update_now(self, tap: Tap, activity: Tensor) -> None:
        require_mask_fits(tap, activity, self.state.taken.mask, self.state.checks)
        with calls.without_autocast(activity):
            loss = self._early.assumed_loss(activity)
            # The rule ignores the error, which is not known yet, but for its shape.
            found = self.gradients(
                loss.like, loss, [Arrival(tap, activity.shape, activity.detach())]
            )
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
                self._stops.require_skipped(tap)
            elif visits := reached[tap.name]:
                taps.append(tap)
                tensors.append(torch.stack(visits, 1) if tap.over_time else visits[0])
                require_mask_fits(tap, tensors[-1], self.state.taken.mask, self.state.checks)
        self._stops.before(output)
        if not taps:
            return self._early.checked(output) if self._updates_now else output
        tensors += [tensor for tap in taps for tensor in self.learned_at(tap)]
        join: Callable[..., Tensor] = _Junction.apply
        output = join(output, self, taps, self.state.taken, *tensors)
        self.state.gatekeeper.leave_open(output)
        return output


class _Junction(torch.autograd.Function):
    """`tensors` are the tapped ones, and then all that is learned at their taps."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, path: TappedPath, taps: list[Tap], given: Given, *tensors: Tensor
    ) -> Tensor:
        ctx.path, ctx.taps, ctx.given = path, taps, given
        ctx.shapes = [tensor.shape for tensor in tensors[: len(taps)]]
        activities = tensors[: len(taps)] if path.reads_activities else ()
        # A copy, since the loop may go on to change its logits in place.
        reads = path.rule.reads_loss and not path.board.losses.reader.declared
        ctx.save_for_backward(*activities, *([output.clone()] if reads else []))
        ctx.reads = reads
        return calls.alias(output)

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        path, state, saved = ctx.path, ctx.path.state, ctx.saved_tensors
        refuse_second_derivative(path.rule.name)
        if not (torch.compiler.is_compiling() or state.training or state.probing):
            state.offered = state.standing  # a pass in eval mode has trained after all
        kept = saved if path.reads_activities else [None] * len(ctx.taps)
        arrivals = [Arrival(tap, ctx.shapes[i], kept[i]) for i, tap in enumerate(ctx.taps)]
        node = None if torch.compiler.is_compiling() else ctx
        loss = path.board.losses.at(ctx.given, saved[-1] if ctx.reads else None, error, node)
        return error, None, None, None, *path.gradients(error, loss, arrivals)
