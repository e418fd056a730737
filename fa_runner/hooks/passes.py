"""The state that all of an attached rule's hooks share."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_runner.hooks.gates import Gatekeeper
from fa_runner.hooks.late_checks import LateChecks
from fa_runner.layers.base import Layer
from fa_runner.torch_compat import (
    in_backward,
    in_export,
    in_transform,
    next_serial_number,
    serial_number,
)

LossFunction = Callable[[Any, Tensor], Tensor]


class Given(NamedTuple):
    """What the loop has said about one pass."""

    targets: Tensor | None = None
    indices: Tensor | None = None
    mask: Tensor | None = None  # (batch, positions), false at padding
    loss_fn: LossFunction | None = None


NOTHING = Given()


@dataclass
class Probe:
    """Receives the gradients of `inputs`, in place of their `.grad`."""

    inputs: list[Tensor]
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)


class Maker(Enum):
    MODEL = auto()  # a call of the model, or anything under `rule.paused()`
    MODEL_AND_RULE = auto()  # one in which a whole-pass rule changed the activities
    OBSERVATION = auto()  # `network.observe`


class Makers:
    """Who made each node of autograd's graph, known by the range of its serial number."""

    def __init__(self) -> None:
        self._ranges: deque[tuple[int, int, Maker]] = deque(maxlen=1024)

    def add(self, first: int, maker: Maker = Maker.MODEL) -> None:
        """Of the nodes from the serial number `first` to the latest."""
        self._ranges.append((first, next_serial_number(), maker))

    def of(self, node: Any) -> Maker | None:
        number = serial_number(node)
        for first, end, maker in reversed(self._ranges):
            if number >= first:
                return maker if number < end else None
        return Maker.MODEL if len(self._ranges) == self._ranges.maxlen else None


@dataclass
class PassState:
    in_runner: bool = False  # the loop is fa-run's, whose loss sees the logits and nothing else
    paused: bool = False
    observing: bool = False  # a rule's own look at the network, which no backward pass follows
    probing: bool = False  # a measurement is under way, from which nothing may be learned
    probe: Probe | None = None
    open: bool = False  # inside a call of the whole model
    training: bool = False
    offered: Given = NOTHING  # by `set_targets`, until a pass takes it
    standing: Given = NOTHING  # what is offered again after each pass
    taken: Given = NOTHING
    driven: bool = False  # the rule itself is making the passes
    compiled: bool = False  # some pass has gone through torch.compile
    called: Counter[Layer] = field(default_factory=Counter)  # how often in this pass, so far
    gatekeeper: Gatekeeper = field(default_factory=Gatekeeper)
    makers: Makers = field(default_factory=Makers)
    checks: LateChecks = field(default_factory=LateChecks)
    dropped: tuple[Tensor, ...] = ()  # inputs of this pass that want a gradient and get none

    @property
    def active(self) -> bool:
        return not self.paused and torch.is_grad_enabled() and not (in_transform() or in_export())

    def require_whole_model(self, kind: str, name: str) -> None:
        if not self.open and self.active and not in_backward():
            raise RuntimeError(
                f"{kind} '{name}' was reached outside a call of the model, where no signal passes "
                "it. Call model(x), or run this part under torch.no_grad() or rule.paused()."
            )

    @contextmanager
    def having(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    def backward(self, roots: list[Tensor], signals: list[Tensor | None]) -> None:
        """Where the gradients of `rule.backward` come from."""
        device = roots[0].device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                self.backward(roots, signals)
        elif self.probe is None:
            torch.autograd.backward(roots, signals)
        else:
            inputs, sums = self.probe.inputs, self.probe.gradients
            found = torch.autograd.grad(roots, inputs, signals, allow_unused=True)
            for tensor, gradient in zip(inputs, found, strict=True):
                if gradient is not None:
                    sums[tensor] = sums[tensor] + gradient if tensor in sums else gradient
