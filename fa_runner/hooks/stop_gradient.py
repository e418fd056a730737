"""Stopping the true gradient behind each tap, without losing a penalty on the tapped tensor.

Usually the next module is a layer. Its input is then detached inside its `forward`, where no code
of the user's can see the detached tensor. Elsewhere, as at the start of a residual block,
`edges.py` blocks autograd's edges one by one. That cannot be done in a compiled graph. There the
tensor is detached if the user's code does not read it, and otherwise the model runs uncompiled.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fa_runner.hooks.context import Context
from fa_runner.hooks.edges import boundary, freed_boundary
from fa_runner.hooks.state import Phase
from fa_runner.layers import calls
from fa_runner.layers.calls import ForwardWrap
from fa_runner.planning.taps import Tap, TapCut, cut_behind


class StopGradient:
    """The cuts behind some taps. `at_cut` gets each cut's tap name and tensor, as it is reached."""

    def __init__(
        self, taps: list[Tap], context: Context, at_cut: Callable[[str, Tensor], None]
    ) -> None:
        self._tell = at_cut
        self._context = context
        self._model = context.model
        self._state = context.state
        plan = context.plan
        tapped = set(plan.tapped_nodes())
        self._cuts = {tap.name: cut_behind(tap, context.model, plan.flow, tapped) for tap in taps}
        self._unsealed = [cut for cut in self._cuts.values() if not cut.sealed]

    def install(self) -> list[Any]:
        cuts = self._cuts.items()
        visits = [
            ForwardWrap(c.module, partial(self._at_cut, k)) for k, c in cuts if c.module is not None
        ]
        return [*visits, ForwardWrap(self._model, self._at_model)] if self._unsealed else visits

    def before(self, tensor: Tensor) -> bool:
        """Stops this tensor's gradient at the tap before it. False if no weight lies between."""
        blocker = self._context.blocker
        return blocker.block_from(tensor) if blocker.is_watching else True

    def behind(self, tap: Tap, activity: Tensor, freed: bool) -> Tensor:
        """The tensor that the model goes on with. With `freed`, the activity's graph is gone."""
        if not activity.requires_grad:
            return activity
        cut = self._cuts[tap.name]
        compiling = torch.compiler.is_compiling()
        if compiling and cut.module is None:
            self._require_unseen(tap.name)
            return activity.detach()
        if freed:
            activity = freed_boundary(activity)
        elif not (cut.untouched and (compiling or self._takes_no_penalty(cut))):
            activity = boundary(activity)
        if self._state.in_forward and not compiling:
            self._context.blocker.watch(tap.name, activity)
        return activity

    def block_has_run(self, tap: Tap) -> bool:
        """Whether the layers before this tap have run in the present pass."""
        before = self._cuts[tap.name].blocks[0]
        return not before or not before.isdisjoint(self._state.latest.called)

    def require_skipped(self, tap: Tap) -> None:
        """Raises for a tap that was missed, unless LayerDrop has skipped a block beside it."""
        if not torch.compiler.is_compiling() and not self._context.compiled:
            called = self._state.latest.called
            if any(block and block.isdisjoint(called) for block in self._cuts[tap.name].blocks):
                return
        raise RuntimeError(
            f"Tap '{tap.name}' was not reached in this pass, as it was for the example. "
            "Name taps that every pass reaches, with taps=[...]."
        )

    def _at_cut(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        in_forward = state.in_forward
        if not state.active or (not in_forward and state.phase is Phase.BLOCK):
            return forward(*args, **kwargs)
        blocker = self._context.blocker
        inputs = calls.first_input(args, kwargs)
        if not inputs.requires_grad:
            blocker.release(name)
            return forward(*args, **kwargs)
        if not in_forward:
            state.require_whole_model("The layer behind tap", name)
        self._tell(name, inputs)
        if not self._takes_no_penalty(self._cuts[name]):
            if not torch.compiler.is_compiling():
                # The tap was skipped, or compiled.
                if in_forward and not blocker.watches(name):
                    inputs = boundary(inputs)
                    blocker.watch(name, inputs)
                return calls.on_first_input(forward, inputs, args, kwargs)
            self._require_unseen(name)
        blocker.release(name)
        return calls.on_first_input(forward, inputs.detach(), args, kwargs)

    def _at_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        compiling = torch.compiler.is_compiling() and self._state.active
        if compiling and any([self._is_seen(cut) for cut in self._unsealed]):  # noqa: C419
            return _uncompiled(forward, args, kwargs)
        return forward(*args, **kwargs)

    def _takes_no_penalty(self, cut: TapCut) -> bool:
        return cut.sealed or self._context.promises.sees_only_logits

    def _is_seen(self, cut: TapCut) -> bool:
        if self._context.promises.sees_only_logits:
            return False
        return cut.kept or any([calls.has_users_hook(module) for module in cut.receivers])  # noqa: C419

    def _require_unseen(self, name: str) -> None:
        if self._is_seen(self._cuts[name]):
            _refuse_compiled(name)


@torch.compiler.disable
def _uncompiled(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@torch.compiler.disable
def _refuse_compiled(name: str) -> None:
    raise RuntimeError(
        f"The model or a hook takes a tensor from behind tap '{name}', and inside a compiled part "
        "a penalty on it would be lost. Compile the whole model, or none of it."
    )
