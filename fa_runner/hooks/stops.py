"""Stopping the gradient from above behind each tap, without losing a penalty.

Where the next module is a layer, its input is detached inside its `forward`, where nobody sees it.
Elsewhere, as at the start of a residual block, `gates.py` shuts autograd's edges one by one. That
cannot be done inside a compiled graph. So there the tensor is detached if nobody looks at it, and
otherwise the model runs uncompiled.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.hooks.gates import gate, spent_gate
from fa_runner.hooks.path import Board
from fa_runner.layers import calls
from fa_runner.layers.scope import Visit
from fa_runner.planning.cuts import TapCut, cut_behind
from fa_runner.planning.taps import Tap
from fa_runner.torch_compat import hooks


class Stops:
    """`at_cut` is told a tap's name and the tensor at its cut, even if the tap was skipped."""

    def __init__(
        self, taps: list[Tap], board: Board, at_cut: Callable[[str, Tensor], None]
    ) -> None:
        self._tell = at_cut
        self._model, self._state, plan = board.model, board.state, board.plan
        tapped = set(plan.tapped_nodes())
        self._cuts = {tap.name: cut_behind(tap, board.model, plan.flow, tapped) for tap in taps}
        self._unsealed = [cut for cut in self._cuts.values() if not cut.sealed]

    def install(self) -> list[Any]:
        cuts = self._cuts.items()
        visits = [
            Visit(c.module, partial(self._at_cut, k)) for k, c in cuts if c.module is not None
        ]
        return [*visits, Visit(self._model, self._at_model)] if self._unsealed else visits

    def before(self, tensor: Tensor) -> bool:
        """At a tap or the logits. False if no weight lies between this and the tap before."""
        gatekeeper = self._state.gatekeeper
        return gatekeeper.shut_from(tensor) if gatekeeper.is_watching else True

    def behind(self, tap: Tap, activity: Tensor, spent: bool) -> Tensor:
        """What goes on from the tap. With `spent`, the activity's graph has been freed."""
        cut, compiling = self._cuts[tap.name], torch.compiler.is_compiling()
        if not activity.requires_grad:
            return activity
        if compiling and cut.module is None:
            self._require_unseen(tap.name)
            return activity.detach()
        if spent:
            activity = spent_gate(activity)
        elif not (cut.untouched and (cut.sealed or compiling or self._state.in_runner)):
            activity = gate(activity)
        if self._state.open and not compiling:
            self._state.gatekeeper.watch(tap.name, activity)
        return activity

    def block_has_run(self, tap: Tap) -> bool:
        """The one before the tap."""
        before = self._cuts[tap.name].blocks[0]
        return not before or not before.isdisjoint(self._state.called)

    def require_skipped(self, tap: Tap) -> None:
        """A tap may be missed with a block next to it, as under LayerDrop."""
        if not torch.compiler.is_compiling() and not self._state.compiled:
            called = self._state.called
            if any(block and block.isdisjoint(called) for block in self._cuts[tap.name].blocks):
                return
        raise RuntimeError(
            f"Tap '{tap.name}' was not reached in this pass, as it was for the example. "
            "Name taps that every pass reaches, with taps=[...]."
        )

    def _at_cut(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        state, gatekeeper = self._state, self._state.gatekeeper
        inputs = calls.first_input(args, kwargs)
        if not state.active:
            return forward(*args, **kwargs)
        if not inputs.requires_grad:
            gatekeeper.release(name)
            return forward(*args, **kwargs)
        state.require_whole_model("The layer behind tap", name)
        self._tell(name, inputs)
        if not (self._cuts[name].sealed or state.in_runner):
            if not torch.compiler.is_compiling():
                if state.open and not gatekeeper.watches(name):  # the tap was skipped, or compiled
                    gatekeeper.watch(name, inputs := gate(inputs))
                return calls.on_first_input(forward, inputs, args, kwargs)
            self._require_unseen(name)
        gatekeeper.release(name)
        return calls.on_first_input(forward, inputs.detach(), args, kwargs)

    def _at_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        compiling = torch.compiler.is_compiling() and self._state.active
        if compiling and any([self._is_seen(cut) for cut in self._unsealed]):  # noqa: C419
            return _uncompiled(forward, args, kwargs)
        return forward(*args, **kwargs)

    def _is_seen(self, cut: TapCut) -> bool:
        if self._state.in_runner:
            return False
        return cut.kept or any([_has_users_hook(module) for module in cut.receivers])  # noqa: C419

    def _require_unseen(self, name: str) -> None:
        if self._is_seen(self._cuts[name]):
            _refuse_compiled(name)


def _has_users_hook(module: nn.Module) -> bool:
    functions = (getattr(hook, "func", hook) for hook in hooks(module))
    return any(not str(getattr(f, "__module__", "")).startswith("fa_runner.") for f in functions)


@torch.compiler.disable
def _uncompiled(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@torch.compiler.disable
def _refuse_compiled(name: str) -> None:
    raise RuntimeError(
        f"The model or a hook takes a tensor from behind tap '{name}', and inside a compiled part "
        "a penalty on it would be lost. Compile the whole model, or none of it."
    )
