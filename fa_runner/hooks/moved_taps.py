"""Loading a state from when taps could stand only at modules."""

from collections.abc import Mapping

from torch import Tensor

from fa_runner.errors import SetupError
from fa_runner.layers.advice import pasteable
from fa_runner.planning.plan import Plan


def with_moved_taps(
    saved: Mapping[str, Tensor], own: Mapping[str, Tensor], plan: Plan
) -> Mapping[str, Tensor]:
    """A tap that now stands after a function takes over its former B, where that fits."""
    moved = [t for t in plan.taps if t.port.call and any(k.startswith(f"{t.name}/") for k in own)]
    moved = [tap for tap in moved if not any(key.startswith(f"{tap.name}/") for key in saved)]
    former = [name for tap in plan.taps if (name := tap.formerly if tap.port.call else tap.name)]
    if not moved or not any(key.rpartition("/")[0] in former for key in saved):
        return saved
    names = {tap.formerly: tap.name for tap in moved}
    state = {}
    for key, value in saved.items():
        name, _, part = key.rpartition("/")
        key = f"{names.get(name, name)}/{part}"
        fits = name in names and key in own and own[key].numel() == value.numel()
        state[key] = value.reshape(own[key].shape) if fits else value
    if any(key not in state or state[key].shape != value.shape for key, value in own.items()):
        raise SetupError(
            f"The saved feedback does not fit tap '{moved[0].name}'. If it is from taps that stood "
            f"at modules, keep those with {pasteable('taps', former)}."
        )
    return state
