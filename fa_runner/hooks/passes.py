"""The state that all of an attached rule's hooks share."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_runner.hooks.gates import Gatekeeper
from fa_runner.layers.base import Layer
from fa_runner.torch_compat import in_transform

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


@dataclass
class PassState:
    paused: bool = False
    observing: bool = False  # a rule's own look at the network, which no backward pass follows
    probing: bool = False  # a measurement is under way, from which nothing may be learned
    probe: Probe | None = None
    open: bool = False  # inside a call of the whole model
    training: bool = False
    loss_scale: float | Tensor = 1.0
    offered: Given = NOTHING  # by `set_targets`, until a pass takes it
    taken: Given = NOTHING
    driven: bool = False  # the rule itself is making the passes
    unwatched: bool = False  # the last pass was compiled, or of a part of the model
    witnessed: bool = False  # the rule has had a part in the backward pass under way
    called: Counter[Layer] = field(default_factory=Counter)  # how often in this pass, so far
    gatekeeper: Gatekeeper = field(default_factory=Gatekeeper)
    dropped: tuple[Tensor, ...] = ()  # inputs of this pass that want a gradient and get none

    @property
    def active(self) -> bool:
        return not self.paused and torch.is_grad_enabled() and not in_transform()

    def witness(self, _: object = None) -> None:
        if not torch.compiler.is_compiling():
            self.witnessed = True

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
