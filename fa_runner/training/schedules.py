"""The factor on the learning rate, as a function of the share of training that is done."""

import math
from collections.abc import Sequence


def _warmed(progress: float, warmup: float) -> float:
    return min(1.0, 0.01 + 0.99 * progress / warmup) if warmup else 1.0


def constant(progress: float, warmup: float = 0.0) -> float:
    return _warmed(progress, warmup)


def linear(progress: float, warmup: float = 0.0) -> float:
    return _warmed(progress, warmup) * (1 - progress)


def cosine(progress: float, warmup: float = 0.0) -> float:
    return _warmed(progress, warmup) * (1 + math.cos(math.pi * progress)) / 2


def multistep(
    progress: float, milestones: Sequence[float], gamma: float, warmup: float = 0.0
) -> float:
    return _warmed(progress, warmup) * gamma ** sum(progress >= at for at in milestones)


def stepwise(
    progress: float, epochs: int, after: Sequence[int] | None, gamma: float, warmup: float = 0.0
) -> float:
    """Times `gamma` after each of these epochs, or after every one, however long the run is."""
    done = math.floor(progress * epochs + 1e-9)
    return _warmed(progress, warmup) * gamma ** (
        done if after is None else sum(done >= at for at in after)
    )
