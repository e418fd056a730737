"""What all hooks on one model share, and the base class of each family's hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fa_runner.hooks import padding
from fa_runner.hooks.edges import EdgeBlocker
from fa_runner.hooks.loss.loop_loss import LoopLoss, Losses, at_error
from fa_runner.hooks.state import NOTHING, Given, LateChecks, Makers, PassState, Phase, Probe
from fa_runner.hooks.steps import StepCounter
from fa_runner.layers.base import Layer
from fa_runner.planning.plan import Plan
from fa_runner.planning.readout import Readout
from fa_runner.planning.wiring import SeenSignals
from fa_runner.rules.base import Rule
from fa_runner.rules.feedback import Channel, Feedback

Call = Callable[[Any], Any]  # of the model, on a tensor, a tuple or a dict


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: dict[str, Tensor]) -> None: ...


class Context:
    """The model, the plan for it, and all that lasts from one pass to the next."""

    def __init__(self, model: nn.Module, plan: Plan, example: Any, seed: int) -> None:
        self.model, self.plan, self.example, self.seed = model, plan, example, seed
        self.state, self.feedback = PassState(), dict[str, Feedback]()
        self.blocker, self.makers, self.checks = EdgeBlocker(), Makers(), LateChecks()
        self.stream = Channel("generator", plan.assignment.default.limits, seed)  # for a PassRule
        self.logged: dict[str, Tensor] = {}  # by that rule, in the latest step
        self.lr_scales: dict[Tensor, float] = {}  # of its own parameters
        self.seen = SeenSignals()
        self.steps = StepCounter(self.state)
        self.epoch: int | None = None  # how many are complete, if the loop has said
        self.in_runner = False  # the loop is fa-run's, whose loss sees the logits and nothing else
        self.compiled = False  # some pass has gone through torch.compile
        # All that belongs to no layer takes this parameter's device and type.
        self.reference = next(p for p in self.model.parameters() if p.is_floating_point())
        # Where the logits are not known, no rule is allowed that would ask about the loss.
        readout = self.plan.readout or Readout("", 0, per_position=False)
        self.losses = Losses(readout, self.checks)

    @property
    def is_shallow(self) -> bool:
        """Whether the rule's epochs are over, so that only the output layer learns."""
        after = self.plan.assignment.default.freezes_after
        return after is not None and self.epoch is not None and self.epoch >= after

    def follow_model(self) -> None:
        for link in self.feedback.values():
            link.follow(link.layer.weight if link.layer else self.reference)

    def real_rows(self, layer: Layer, tensor: Tensor) -> Tensor | None:
        """The padding mask, laid out for the input or the output of the layer's latest call."""
        mask, call = self.state.latest.given.mask, self.state.latest.called[layer] - 1
        example = self.plan.samples
        return (
            None if mask is None else padding.at_positions(layer, tensor.shape, mask, example, call)
        )

    def draw(self, name: str, like: Tensor, rule: Rule, layer: Layer | None = None) -> Feedback:
        self.feedback[name] = Feedback(name, like, rule, self.seed, layer)
        return self.feedback[name]


class Family:
    """The hooks through which one rule acts. This base class has none, which gives backprop."""

    def __init__(self, rule: Rule, context: Context) -> None:
        self.rule: Any = rule
        self.context, self.state = context, context.state

    def install(self) -> list[Any]:
        """Place the hooks. Each of the results has `remove()`."""
        return []

    def begin_pass(self) -> None:
        pass

    def follow_model(self) -> None:
        """Go to the model's device and type."""

    def parameters(self) -> dict[str, nn.Parameter]:
        """What an optimizer has to step, besides the feedback."""
        return {}

    def tensors(self) -> list[Tensor]:
        """Its parameters and buffers."""
        return []

    def stateful(self) -> dict[str, Stateful]:
        return {}

    def train(self, call: Call, inputs: Any, begin: Callable[[], None]) -> tuple[Any, Tensor]:
        """One training pass, with the targets and the loss that the state has been offered.

        `begin` does what a call of the model does first, for a rule that makes no such call.
        """
        targets, _, _, loss_fn = self.state.offered
        assert loss_fn is not None and targets is not None
        output = call(inputs)
        loss = loss_fn(output, targets)
        self.state.backward([loss], [None])
        return output, loss

    def predict(self, call: Call, inputs: Any) -> Any:
        return call(inputs)


class PassObserver:
    """What code that measures the passes, such as K-FAC and the angles, may know of them."""

    def __init__(self, context: Context) -> None:
        self._context, self._state, self._example = context, context.state, context.plan.samples

    @property
    def is_training(self) -> bool:
        """Whether the layers that run now are part of a pass that trains."""
        state = self._state
        is_whole = state.active and state.phase is not Phase.BLOCK
        return is_whole and state.latest.is_training and not state.probing

    @property
    def is_measuring(self) -> bool:
        return self._state.probing

    @property
    def is_looking(self) -> bool:
        """Whether a rule is making a pass that no gradient will go through."""
        return self._state.phase is Phase.OBSERVING

    @property
    def is_cutting(self) -> bool:
        """Whether the pass that runs now is our way to get blocks, and no part of the rule."""
        return self._state.is_cutting

    def given_with(self, targets: Tensor) -> Given:
        """The indices and the mask that the loop has passed along with these targets."""
        known = self._state.offered, self._state.latest.given
        return next((given for given in known if given.targets is targets), NOTHING)

    def on_error(self, logits: Tensor, listener: Callable[[LoopLoss], None]) -> Tensor:
        """The same logits. When their error arrives, `listener` gets the loss."""
        return at_error(logits, self._context.losses, self._state.latest.given, listener)

    @contextmanager
    def own_backward(self, loss: LoopLoss) -> Iterator[None]:
        """For backward passes of other errors than the loop's. The rule learns nothing in them."""
        with self._state.having(probe=Probe([])), self._context.losses.fixed(loss):
            yield

    def at_samples(self, layer: Layer, shape: torch.Size, values: Tensor) -> Tensor | None:
        return padding.at_samples(layer, shape, values, self._example)

    def at_positions(
        self, layer: Layer, shape: torch.Size, values: Tensor, call: int
    ) -> Tensor | None:
        return padding.at_positions(layer, shape, values, self._example, call)
