"""Undoing what a measurement or a trial step has done to the rules."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from fa_runner.hooks.context import Context, Stateful
from fa_runner.hooks.families.registry import Families
from fa_runner.hooks.snapshot import Snapshot, is_users
from fa_runner.torch_compat import map_tensors, unrecorded


@contextmanager
def preserving(parts: Iterable[Stateful], context: Context, families: Families) -> Iterator[None]:
    """Restores each part's `state_dict`, and all else that a user's rules keep."""
    users = [rule for rule in families.by_rule if is_users(rule)]
    undo = ExitStack()
    try:
        with unrecorded():
            for part in parts:
                if part not in users:
                    undo.callback(part.load_state_dict, _copy_of_state(part))
            if users:
                families.follow_model()
                undo.callback(Snapshot(users, _within_reach(context, families)).restore)
            # These are loaded first, since they may put copies in the place of their tensors.
            for rule in users:
                undo.callback(rule.load_state_dict, _copy_of_state(rule))
        yield
    finally:
        with unrecorded():
            undo.close()


def _copy_of_state(part: Stateful) -> dict[str, Tensor]:
    return map_tensors(Tensor.clone, part.state_dict())


def _within_reach(context: Context, families: Families) -> list[Any]:
    """What the hooks hand to a user's rule, and it need not keep."""
    found: list[Any] = [it for at, it in families.modules().items() if not context.is_elsewhere(at)]
    found += [link.state for link in families.links if not context.is_elsewhere(link)]
    if any(is_users(rule) and (rule.owns_pass or rule.is_layerwise) for rule in families.by_rule):
        trained = (weight for weight in context.model.parameters() if weight.requires_grad)
        found += [weight for weight in trained if not context.is_elsewhere(weight)]
    return found
