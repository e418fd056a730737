"""Where a training step stands. All the hooks of one attached rule read this state."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_runner import torch_compat
from fa_runner.graph.replay import Replay
from fa_runner.hooks.in_place import InPlaceStep
from fa_runner.layers.base import Layer

LossFunction = Callable[[Any, Tensor], Tensor]


# The calls through which a loop tells of a batch, each with advice on how it takes one more thing.
SET_TARGETS = "Call rule.set_targets(y, {0}=...) before the forward pass."
BACKWARD = "Call rule.backward(loss_fn, x, y, {0}=...)."
ALIGNMENT = "Call alignment(rule, loss_fn, x, y, {0}=...)."
LIGHTNING = "Give LightningCallback a function of the batch, as in {0}=lambda batch: batch[2]."
TRAINER = (
    "HuggingFaceCallback cannot pass that. Use a loop of your own, with "
    "rule.backward(loss_fn, x, y, {0}=...)."
)


class BatchInfo(NamedTuple):
    """What the loop has said about one pass."""

    targets: Tensor | None = None
    indices: Tensor | None = None
    mask: Tensor | None = None  # (batch, positions), false at padding
    loss_fn: LossFunction | None = None
    replay: Replay | None = None  # not from the loop: the blocks, for heads that copy them
    advice: str = SET_TARGETS  # for the call that this came through


NOTHING = BatchInfo()


@dataclass(frozen=True)
class LoopPromises:
    """What a loop takes upon itself. Each promise spares the hooks some work."""

    sees_only_logits: bool = False  # its loss has no penalty on anything inside the model
    calls_backward: bool = False  # each training pass goes through `rule.backward`
    applies_lr_scales: bool = False  # its optimizer has the factors of `network.own`
    checks_decay: bool = False  # it has seen to the decay that KP needs
    reviews_epochs: bool = False  # it calls `review` after each epoch
    keeps_float32: bool = False  # it has seen that the CPU rounds no float32 product
    has_fixed_code: bool = False  # the model's Python does the same for all inputs of one shape


@dataclass
class Probe:
    """Receives the gradients of `inputs`, in place of their `.grad`."""

    inputs: list[Tensor]
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)
    use_up: Callable[[Tensor, Tensor], None] | None = None  # gets each, and then none is kept

    def add(self, tensor: Tensor, gradient: Tensor) -> None:
        if self.use_up:
            self.use_up(tensor, gradient)
            return
        earlier = self.gradients.get(tensor)
        self.gradients[tensor] = gradient if earlier is None else earlier + gradient


class Phase(Enum):
    """What the model's code is running for, which tells each hook whether to act."""

    IDLE = auto()  # no call of the model is under way, though a backward pass may be
    FORWARD = auto()  # a call of the whole model, under the rule
    BLOCK = auto()  # one of `network.blocks`: the inner rule acts, and the taps do not
    OBSERVING = auto()  # a pass that a rule only looks at: no hook changes a gradient
    PAUSED = auto()  # `rule.paused()`: every layer gets backprop's gradient


_FORWARD = Phase.FORWARD  # every hook asks for it, and an enum is slow to give its members
_WITHOUT_HOOKS = (Phase.OBSERVING, Phase.PAUSED)


@dataclass
class Pass:
    """A call of the model. Its backward pass reads this too."""

    given: BatchInfo = NOTHING
    is_training: bool = False
    called: Counter[Layer] = field(default_factory=Counter)  # how often, so far
    dropped: tuple[Tensor, ...] = ()  # model inputs that require a gradient and will get none


@dataclass
class PassState:
    phase: Phase = Phase.IDLE
    latest: Pass = field(default_factory=Pass)
    probe: Probe | None = None  # set during a measurement, from which nothing may be learned
    in_place: InPlaceStep | None = None  # set while a rule may step each weight at once
    is_cutting: bool = False  # the model runs only to be cut into blocks, or to check them
    next_targets: BatchInfo = NOTHING  # by `set_targets`, for the next training pass
    default_targets: BatchInfo = NOTHING  # what `next_targets` goes back to after each pass

    @property
    def paused(self) -> bool:
        return self.phase in _WITHOUT_HOOKS

    @property
    def in_forward(self) -> bool:
        return self.phase is _FORWARD

    @property
    def probing(self) -> bool:
        return self.probe is not None

    @property
    def active(self) -> bool:
        """Whether autograd is building a graph whose gradients the rule has to give."""
        if self.phase in _WITHOUT_HOOKS or not torch.is_grad_enabled():
            return False
        # A call of the model that is being exported never comes to the phase FORWARD.
        is_exported = self.phase is not _FORWARD and torch_compat.in_export()
        return not (is_exported or torch_compat.in_transform())

    @property
    def is_stray_call(self) -> bool:
        """Whether the user has called a part of the model on its own, as in `model.encoder(x)`."""
        return self.phase is Phase.IDLE and self.active and not torch_compat.in_backward()

    def require_whole_model(self, kind: str, name: str) -> None:
        if self.is_stray_call:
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
        """Adds to each `.grad` or, during a measurement, to the probe."""
        device = roots[0].device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                self.backward(roots, signals)
        elif self.probe is None:
            torch.autograd.backward(roots, signals)
        else:
            found = torch.autograd.grad(roots, self.probe.inputs, signals, allow_unused=True)
            for tensor, gradient in zip(self.probe.inputs, found, strict=True):
                if gradient is not None:
                    self.probe.add(tensor, gradient)


class Maker(Enum):
    """What made a node of autograd's graph. The guard against unseen passes asks for it."""

    MODEL = auto()  # a call of the model, or anything under `rule.paused()`
    MODEL_AND_RULE = auto()  # one in which a whole-pass rule changed the activities
    BLOCK = auto()  # one of `network.blocks`
    OBSERVATION = auto()  # `network.observe`


class Makers:
    """Who made each node of autograd's graph, known by the range of its serial number."""

    def __init__(self) -> None:
        self._ranges: deque[tuple[int, int, Maker]] = deque(maxlen=1024)

    def add(self, first: int, maker: Maker = Maker.MODEL) -> None:
        """Of the nodes from the serial number `first` to the latest."""
        self._ranges.append((first, torch_compat.next_serial_number(), maker))

    def of(self, node: Any) -> Maker | None:
        number = torch_compat.serial_number(node)
        for first, end, maker in reversed(self._ranges):
            if number >= first:
                return maker if number < end else None
        return Maker.MODEL if len(self._ranges) == self._ranges.maxlen else None


class LateChecks:
    """Checks on values that lie on a GPU, without waiting for it in every step.

    The first check with a message waits. Later ones copy their result to the host in the
    background, and a failure is raised at the start of a later pass.
    """

    def __init__(self) -> None:
        self._flags: dict[str, tuple[Tensor, Tensor]] = {}  # on the device, and on the host

    def require(self, holds: bool | Tensor, message: str) -> None:
        if isinstance(holds, Tensor) and not holds.is_cpu:
            if holds.is_meta:
                return
            if message in self._flags and self._flags[message][0].device == holds.device:
                so_far, reported = self._flags[message]
                reported.copy_(so_far.logical_and_(holds), non_blocking=True)
                return
            # A copy that does not block goes into pinned memory, which the later ones need.
            reported = holds.to("cpu", non_blocking=True)
            if holds:
                self._flags[message] = holds.clone(), reported
        if not holds:
            raise RuntimeError(message)

    def raise_failures(self) -> None:
        """Of earlier steps."""
        if self._flags and not torch.compiler.is_compiling():
            for message, (_, reported) in self._flags.items():
                if not reported:
                    del self._flags[message]
                    raise RuntimeError(f"In an earlier step: {message}")
