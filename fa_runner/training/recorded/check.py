"""The check that a recording gives the results of the plain step.

It is made after each change to the recording: as it is taken, batched and compiled. A result may
be off by a small share of its norm, and by a multiple of what rounding can do to it. Some gradients
are all rounding, and one unit on the kink of a ReLU moves the others. So that effect is measured,
by running the recording on a state that is off by a rounding error.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fa_runner.streams import stream
from fa_runner.training.setup.assembly import Assembly

Program = Callable[..., Sequence[Tensor]]

_TIMES_ROUNDING = 5
_TRIALS = 8  # each moves a unit across its kink only by chance
_NEGLIGIBLE = 1e-9


class Unrecordable(Exception):
    """The message completes "…, because"."""


@contextlib.contextmanager
def preserved(state: Sequence[Tensor]) -> Iterator[None]:
    saved = [tensor.detach().clone() for tensor in state]
    try:
        yield
    finally:
        for tensor, value in zip(state, saved, strict=True):
            tensor.data.copy_(value)


@torch.no_grad()
def outcome(program: Program, state: Sequence[Tensor], rest: Sequence[Tensor]) -> list[Tensor]:
    """The results, and then the state that they leave, such as running statistics."""
    with preserved(state):
        results = program(*state, *map(Tensor.clone, rest))
        return [tensor.clone() for tensor in (*results, *state)]


@dataclass
class Check:
    """For the forms of one recording, which takes (*state, *rest)."""

    parts: Assembly
    recording: Program
    state: Sequence[Tensor]
    rest: Sequence[Tensor]
    unchecked: Sequence[int] = ()  # the places of results that may differ

    def outcome_of(self, program: Program) -> list[Tensor]:
        return outcome(program, self.state, self.rest)

    @torch.no_grad()
    def require_same(self, found: Sequence[Tensor], expected: Sequence[Tensor], cause: str) -> None:
        """Of two outcomes. Raises Unrecordable with that cause."""
        share = 2.0**-5 if self.parts.bf16 else 1e-3
        excess: dict[int, float] = {}
        for place, (mine, theirs) in enumerate(zip(found, expected, strict=True)):
            if place not in self.unchecked:
                allowed = share * float(_numbers(theirs).norm()) + _NEGLIGIBLE
                if (gap := _distance(mine, theirs)) > allowed:
                    excess[place] = gap - allowed
        if not excess:
            return
        exact = self.outcome_of(self.recording)
        for trial in range(_TRIALS):
            rounded = self._rounded_outcome(trial)
            for place in list(excess):
                if excess[place] <= _TIMES_ROUNDING * _distance(rounded[place], exact[place]):
                    del excess[place]
            if not excess:
                return
        raise Unrecordable(cause)

    def _rounded_outcome(self, trial: int) -> list[Tensor]:
        error = 2.0**-9 if self.parts.bf16 or self.parts.tf32 else 2.0**-21
        generator = stream(trial, "rounding", device=self.parts.device)
        with preserved(self.state):
            for tensor in filter(Tensor.is_floating_point, self.state):
                noise = torch.empty_like(tensor).uniform_(-error, error, generator=generator)
                tensor.mul_(1 + noise)
            return self.outcome_of(self.recording)


def _numbers(tensor: Tensor) -> Tensor:
    return tensor.detach().float().nan_to_num()


def _distance(first: Tensor, second: Tensor) -> float:
    return float((_numbers(first) - _numbers(second)).norm())
