"""What a training loop or a trainer's callback can tell the hooks: `rule.loop`."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fa_runner.errors import SetupError
from fa_runner.hooks.context import Context
from fa_runner.hooks.guards import UnseenPassGuard
from fa_runner.hooks.loss.reader import StandardLoss
from fa_runner.hooks.state import LIGHTNING, NOTHING, SET_TARGETS, BatchInfo, LoopPromises
from fa_runner.layers.misfits import kind_of
from fa_runner.rules.pass_rule import PassRule

Indices = Tensor | Sequence[int] | None


class LoopLink:
    def __init__(self, context: Context, unseen_passes: UnseenPassGuard) -> None:
        self._context = context
        self._state = context.state
        self._as_given: object = None  # the latest targets, before they were made a tensor
        self._rule = context.plan.assignment.default
        self._unseen_passes = unseen_passes

    def promise(self, promises: LoopPromises) -> None:
        """Once, before the first pass. Hooks that the promises make needless are taken off."""
        self._context.promises = promises
        if promises.calls_backward:
            self._context.steps.remove()
            if promises.sees_only_logits and not self._rule.owns_pass:
                self._unseen_passes.remove()

    def declare_loss(self, loss: StandardLoss) -> None:
        """It then need not be read from each error."""
        self._context.losses.reader.declared = loss

    def update_in_forward_where_possible(self) -> None:
        """For a loop whose loss sees the logits alone. A user's rule has to say that it can."""
        rule = self._rule
        plan = self._context.plan
        kind = type(rule)
        is_known = kind.__module__.startswith("fa_runner.") or "needs_error" in vars(kind)
        is_possible = not (rule.needs_error or rule.owns_pass or plan.flow.has_checkpoints)
        if is_known and is_possible and not any(tap.over_time for tap in plan.taps):
            rule.update_in_forward = True

    def update_after_loss(self) -> None:
        self._rule.update_in_forward = False

    @property
    def updates_in_forward(self) -> bool:
        return self._rule.update_in_forward

    @property
    def is_shallow(self) -> bool:
        """Whether the rule's own epochs are over, so that only the output layer learns."""
        return self._context.is_shallow

    def review(self, logged: Mapping[str, float], steps: int) -> None:
        """Shows a `PassRule` an epoch's means of what it has logged. It may raise SetupError."""
        if logged and isinstance(self._rule, PassRule):
            self._rule.review(logged, steps)

    def set_trainer_scale(self, scale: float | Tensor) -> None:
        """The factor that a callback's trainer puts on the loss, on top of `loss_scale`."""
        self._context.losses.reader.trainer_scale = scale

    def set_targets(
        self, targets: Tensor, indices: Indices, mask: Tensor | None, advice: str = SET_TARGETS
    ) -> None:
        self._as_given = targets
        try:
            targets = torch.as_tensor(targets)
        except (TypeError, ValueError, RuntimeError, KeyError) as error:
            raise SetupError(_about_targets(targets)) from error
        rows = None if indices is None else torch.as_tensor(indices)
        if rows is not None and len(rows) != len(targets):
            raise ValueError(
                f"There are {len(targets)} targets, but {len(rows)} indices. "
                "Give one index for each sample of this batch."
            )
        if mask is not None:
            mask = torch.as_tensor(mask, device=self._context.reference.device).bool()
            if mask.ndim != 2 or len(mask) != len(targets):
                raise ValueError(
                    f"The mask must have the shape ({len(targets)}, positions), "
                    f"not {tuple(mask.shape)}."
                )
        self._state.next_targets = BatchInfo(targets, rows, mask, None, None, advice)

    def awaits(self, targets: object) -> bool:
        """Whether the next pass has been given this very object, which may be an array."""
        waiting = self._state.next_targets.targets
        return waiting is targets or (waiting is not None and self._as_given is targets)

    def keep_targets(self, targets: Tensor, indices: Indices, mask: Tensor | None) -> None:
        """As `set_targets`, for every pass that is given none, until `drop_targets`."""
        self.set_targets(targets, indices, mask, LIGHTNING)
        self._state.default_targets = self._state.next_targets

    def drop_targets(self) -> None:
        self._state.default_targets = NOTHING
        self._state.next_targets = NOTHING
        self.set_trainer_scale(1.0)


def _about_targets(targets: object) -> str:
    cause = f"The targets y are {kind_of(targets)}, which cannot be made a tensor."
    if callable(targets):
        return f"{cause} The loss comes before the data, as in rule.backward(loss_fn, x, y)."
    if hasattr(targets, "to_numpy"):
        return f"{cause} Give y.to_numpy(), with a number for each class."
    return f"{cause} Give a tensor of amounts, or of classes that are numbered from 0."
