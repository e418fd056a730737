"""One stage of a pipeline: an unedited model that computes only some consecutive parts.

Every stage calls the whole model, so its Python runs as ever and makes masks and positions. The
weights of the other parts are NaN, and take no memory. Below the stage, a module that has given
only NaN for some shape of input is not run again for that shape. At the stage's first cut, the
tensor from the stage below takes the place of the NaN, and at its last the call ends. Whatever else
might come from another part is NaN too, which the check before training relies on.

A rule that owns its pass expects an activity from every layer. Under it the call goes on above the
stage as it does below, and only single layers are skipped.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.graph.ports import hook_port
from fa_runner.graph.steps import mapped
from fa_runner.hooks.context import NO_LOGITS, Context
from fa_runner.hooks.division import Division
from fa_runner.hooks.families.copied_blocks import SharedReadout
from fa_runner.hooks.families.heads import head_key
from fa_runner.hooks.families.registry import Families
from fa_runner.hooks.families.tapped import TappedFamily
from fa_runner.layers import calls
from fa_runner.torch_compat import leaves_of, map_tensors, unseen_by_modes

Receive = Callable[[Tensor], Tensor]  # from the NaN at a cut, to the tensor that belongs there


class _EndOfStage(Exception):
    pass


class Stage:
    def __init__(
        self, context: Context, families: Families, division: Division, parts: range
    ) -> None:
        self.parts = parts
        self.is_first = parts.start == 0
        self.is_last = parts.stop > len(division.cuts)
        self.cut_below = None if self.is_first else division.cuts[parts.start - 1]
        self.cut_above = None if self.is_last else division.cuts[parts.stop - 1]
        # A rule that owns its pass is given the inputs itself.
        self.needs_inputs = division.may_reread_inputs or context.plan.assignment.default.owns_pass
        self.passes_activities = False  # those of all lower layers go up too
        self._context = context
        self._families = families
        self._division = division
        self._owns_pass = context.plan.assignment.default.owns_pass
        self._exchange: tuple[Receive, list[Tensor]] | None = None
        self._position = 0  # of the running call: -1 below the stage, and 1 above it
        self._handles: list[Any] = []
        self._find_holdings()

    def owns(self, name: str) -> bool:
        """Whether this entry of the model's `state_dict` is the stage's to train and to save."""
        return min(self._division.parts_of(name)) in self.parts

    def shares(self, key: str) -> bool:
        """Whether all stages have this entry of the rule's `state_dict`."""
        return not key.startswith(_key_prefixes(self._placed))

    def lacks(self, key: str) -> bool:
        return key.startswith(_key_prefixes(self._placed & self.elsewhere))

    def move_to(self, device: torch.device) -> None:
        """`model.to` would fill in the weights that take no memory."""
        model = self._context.model
        tensors = [*model.parameters(), *model.buffers(), *self._rule_tensors()]
        tensors += [it for head in self._families.modules().values() for it in head.buffers()]
        for tensor in tensors:
            if tensor in self.absent:
                tensor.data = tensor.new_full((), torch.nan, device=device).expand(tensor.shape)
            else:
                tensor.data = tensor.data.to(device)

    def enter(self) -> None:
        """Frees all that belongs to the other stages."""
        for tensor in self.absent:
            tensor.data = tensor.new_full((), torch.nan).expand(tensor.shape)
        self._context.stage = self
        self._install()

    def remove(self) -> None:
        self._context.stage = None
        while self._handles:
            self._handles.pop().remove()

    @contextmanager
    def tried(self) -> Iterator[None]:
        """Enters it for a while, and keeps what it would free."""
        kept = [tensor.data for tensor in self.absent]
        self.enter()
        try:
            yield
        finally:
            self._leave(kept)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside, the model is whole again. The caller has to load the weights that it lacked."""
        self._leave(it.new_empty_strided(it.shape, strides) for it, strides in self.absent.items())
        try:
            yield
        finally:
            self.enter()

    @contextmanager
    def exchanging(self, receive: Receive) -> Iterator[list[Tensor]]:
        """For calls of the model. The list gets the tensors that the next stage has to receive."""
        self._exchange = receive, []
        try:
            yield self._exchange[1]
        finally:
            self._exchange = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the model. A stage that ends below the logits also gives its taps their signals."""
        try:
            output = self._context.model(*args, **kwargs)
        except _EndOfStage:
            self._teach_taps()
            return NO_LOGITS
        return NO_LOGITS if self._context.is_shallow and not self.is_last else output

    def passed_up(self, activity: Tensor) -> Tensor:
        """A layer's activity, for a rule that reads those of the layers below."""
        if not self.passes_activities or self._position > 0 or self._context.state.is_cutting:
            return activity
        if self._position < 0:
            activity = self._received(activity)
        if not self.is_last:
            self._send(activity.detach().clone())
        return activity

    def _find_holdings(self) -> None:
        own = set(self.parts)
        named = self._context.model.named_parameters()
        others: set[Tensor] = {it for name, it in named if not self._division.parts_of(name) & own}
        self.elsewhere: set[Any] = set(others)  # as `Context.is_elsewhere` asks
        self._placed: set[Any] = set()  # the names of taps, and the feedback, of any one stage
        borrowed: set[Tensor] = set()
        if not self._owns_pass:  # or else every stage has all that the rule keeps
            held = self._place_taps_and_feedback()
            borrowed = held & others
            others |= set(self._rule_tensors()) - held
        self.untrained = others  # by this stage
        # Those that take no memory here, each with the strides that it had.
        self.absent = {it: it.stride() for it in others - borrowed if it.is_floating_point()}

    def _rule_tensors(self) -> list[Tensor]:
        """Its feedback, and what its heads do not share with the model."""
        weights = set(self._context.model.parameters())
        links = (it for link in self._families.links for it in (link.matrix, *link.state.values()))
        heads = (it for head in self._families.modules().values() for it in head.parameters())
        return [tensor for tensor in (*links, *heads) if tensor not in weights]

    def _place_taps_and_feedback(self) -> set[Tensor]:
        """Notes those that are elsewhere, and gives the tensors of the others."""
        context = self._context
        cuts = self._division.cuts
        taps = {port.name for port in cuts[self.parts.start : self.parts.stop]}
        links = {
            link
            for name, link in context.feedback.items()
            if (self.elsewhere.isdisjoint(link.layer.parameters()) if link.layer else name in taps)
        }
        self._placed = {*(port.name for port in cuts), *self._families.links}
        self.elsewhere |= self._placed - taps - links
        held = {tensor for link in links for tensor in (link.matrix, *link.state.values())}
        for name, head in self._families.modules().items():
            if name in taps:
                held.update(head.parameters())
                for readout in (it for it in head.modules() if isinstance(it, SharedReadout)):
                    held.update([readout.layer.stored_weight, *readout.layer.parameters()])
        return held

    def _leave(self, values: Iterable[Tensor]) -> None:
        self.remove()
        for tensor, value in zip(self.absent, values, strict=True):
            tensor.data = value

    def _install(self) -> None:
        model = self._context.model
        self._handles = [
            model.register_forward_pre_hook(self._at_call),
            model.register_forward_hook(self._after_call, always_call=True),
        ]
        for port, change in ((self.cut_below, self._at_start), (self.cut_above, self._at_end)):
            if port:
                self._handles.append(hook_port(model, port, change, always=True))
        for module, parts in self._division.modules.items():
            if self._may_skip(module, parts):
                skip = partial(self._skip, module, {})
                self._handles.append(calls.ForwardWrap(module, skip))

    def _may_skip(self, module: nn.Module, parts: set[int]) -> bool:
        if parts <= set(self.parts) or module in self._division.cut_modules:
            return False
        is_layer = not list(module.children()) and bool(list(module.parameters()))
        return is_layer if self._owns_pass else min(parts) < self.parts.start

    def _at_call(self, *_: Any) -> None:
        self._position = 0 if self.is_first or self._context.state.is_cutting else -1

    def _after_call(self, model: nn.Module, args: Any, output: Any) -> None:
        position = self._position
        self._position = 0
        has_ended = position == 1 or (position == 0 and self.is_last)
        if output is not None and not (has_ended or self._context.state.is_cutting):
            missed = self.cut_below if position < 0 else self.cut_above
            assert missed is not None
            raise RuntimeError(
                f"This pass has not reached '{missed.name}', where the model is cut. Name taps "
                "that every pass reaches, with mode.taps=[...]."
            )

    def _at_start(self, tensor: Tensor) -> Tensor:
        if self._position >= 0:
            return tensor
        self._position = 0
        return self._received(tensor)

    def _at_end(self, tensor: Tensor) -> Tensor:
        if self._position or self._context.state.is_cutting:
            return tensor
        self._send(tensor)
        self._position = 1
        if self._owns_pass:
            return torch.full_like(tensor, torch.nan)
        raise _EndOfStage

    def _received(self, like: Tensor) -> Tensor:
        assert self._exchange is not None
        with unseen_by_modes():
            return self._exchange[0](like.detach())

    def _send(self, tensor: Tensor) -> None:
        assert self._exchange is not None
        self._exchange[1].append(tensor)

    def _skip(
        self,
        module: nn.Module,
        outputs: dict[Hashable, Any],
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """`outputs` has the form of its result for each kind of call, or None if it has to run."""
        if not self._position:
            return forward(*args, **kwargs)
        device = self._context.reference.device
        with unseen_by_modes():
            kind = repr(mapped(_kind_of, (args, kwargs))), module.training
            kind += calls.autocast_now(device)  # type: ignore[assignment]
            if (form := outputs.get(kind)) is not None:
                return map_tensors(lambda it: torch.full_like(it, torch.nan, device=device), form)
        with torch.no_grad():
            output = forward(*args, **kwargs)
        if kind not in outputs:
            with unseen_by_modes():
                outputs[kind] = _form_of(output)
        return output

    def _teach_taps(self) -> None:
        """The error is unknown, and NaN."""
        context = self._context
        state = context.state
        families = [it for it in self._families.by_rule.values() if isinstance(it, TappedFamily)]
        targets = state.latest.given.targets
        if not (families and state.active) or targets is None:
            return
        _, lower, is_autocast = calls.autocast_now(context.reference.device)
        unknown = context.reference.new_full((), torch.nan, dtype=lower if is_autocast else None)
        error = unknown.expand(context.losses.reader.readout.shape_for(targets))
        logits = error.detach()
        for family in families:
            logits = family.join(logits)
        if logits.requires_grad:
            state.backward([logits], [error])


def _key_prefixes(places: Iterable[Any]) -> tuple[str, ...]:
    return tuple(f"{head_key(it) if isinstance(it, str) else it.name}/" for it in places)


def _kind_of(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.shape, item.dtype
    return item if isinstance(item, str | float | int) else type(item)


def _form_of(output: Any) -> Any:
    """The same on the meta device, or None if it holds anything but NaN."""
    leaves = [leaf for leaf in leaves_of(output) if leaf is not None]
    if all(isinstance(leaf, Tensor) and leaf.numel() and leaf.isnan().all() for leaf in leaves):
        return map_tensors(lambda tensor: torch.empty_like(tensor, device="meta"), output)
    return None
