"""Whose code may be recorded.

A recorded step repeats the tensor operations of one real step, and none of its Python. A counter, a
NumPy attribute or a global would keep the value that it had in that step of that run, and no
inspection finds them all. So a user's code is recorded only if it says that it has no such state.
"""

from collections.abc import Sequence

from fa_runner.config import instantiate
from fa_runner.config.settings import Settings

_TRUSTED = ("fa_runner", "torch", "torchvision")


def impure_code(
    settings: Settings, groups: Sequence[str] = ("model", "mode", "loss")
) -> str | None:
    """Why the step must not be recorded, to follow "because". None if it may be."""
    for group in groups:
        for name in instantiate.targets_in(settings.plain[group]):
            if name.partition(".")[0] not in _TRUSTED:
                target = instantiate.locate(group, {"_target_": name})
                # Not inherited, since a subclass may add a state.
                if getattr(target, "__dict__", {}).get("pure") is not True:
                    return f"{name} may keep a state in Python, and does not say `pure = True`"
    return None
