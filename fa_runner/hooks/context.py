"""What all hooks on one model share, and the base class of each family's hooks."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

from fa_runner.hooks import padding
from fa_runner.hooks.edges import EdgeBlocker
from fa_runner.hooks.features import FeatureGradient
from fa_runner.hooks.loss.loop_loss import Losses
from fa_runner.hooks.state import LateChecks, LoopPromises, Makers, PassState
from fa_runner.hooks.steps import StepCounter
from fa_runner.layers.base import Layer
from fa_runner.planning.plan import Plan
from fa_runner.planning.readout import Readout
from fa_runner.planning.wiring import SeenSignals
from fa_runner.rules.base import Rule
from fa_runner.rules.feedback import Channel, Feedback

if TYPE_CHECKING:
    from fa_runner.hooks.stage import Stage

Call = Callable[[Any], Any]  # of the model, on a tensor, a tuple or a dict
NO_LOGITS: Any = object()  # the output of a pipeline's stage that ends below them


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: dict[str, Tensor]) -> None: ...


class Context:
    """The model, the plan for it, and all that lasts from one pass to the next."""

    def __init__(self, model: nn.Module, plan: Plan, example: Any, seed: int) -> None:
        self.model = model
        self.plan = plan
        self.example = example
        self.seed = seed
        self.state = PassState()
        self.feedback: dict[str, Feedback] = {}
        reader = plan.feature_reader
        self.features = FeatureGradient(reader, self.state) if reader else None
        self.blocker = EdgeBlocker()
        self.makers = Makers()
        self.checks = LateChecks()
        self.stream = Channel("generator", plan.assignment.default.limits, seed)  # for a PassRule
        self.logged: dict[str, Tensor] = {}  # by that rule, in the latest step
        self.lr_scales: dict[Tensor, float] = {}  # of its own parameters
        self.seen = SeenSignals()
        self.steps = StepCounter(self.state)
        self.epoch: int | None = None  # how many are complete, if the loop has said
        self.promises = LoopPromises()
        self.compiled = False  # some pass has gone through torch.compile
        self.stage: Stage | None = None  # in a pipeline, the parts that this process computes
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

    def is_elsewhere(self, part: str | Tensor | Feedback) -> bool:
        """Whether this tap's name, weight or feedback belongs to another stage of a pipeline."""
        return self.stage is not None and part in self.stage.elsewhere

    def follow_model(self) -> None:
        for link in self.feedback.values():
            link.follow(link.layer.stored_weight if link.layer else self.reference)

    def real_rows(self, layer: Layer, tensor: Tensor) -> Tensor | None:
        """The padding mask, laid out for the input or the output of the layer's latest call."""
        mask = self.state.latest.given.mask
        if mask is None:
            return None
        call = self.state.latest.called[layer] - 1
        return padding.at_positions(layer, tensor.shape, mask, self.plan.samples, call)

    def draw(self, name: str, like: Tensor, rule: Rule, layer: Layer | None = None) -> Feedback:
        self.feedback[name] = Feedback(name, like, rule, self.seed, layer)
        return self.feedback[name]


class Family:
    """The hooks through which one rule acts. This base class has none, which gives backprop."""

    def __init__(self, rule: Rule, context: Context) -> None:
        self.rule: Any = rule
        self.context = context
        self.state = context.state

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

    def originals(self) -> dict[Tensor, Tensor]:
        """For each parameter of a head that copies the model: the model's own, or itself."""
        return {}

    def stateful(self) -> dict[str, Stateful]:
        return {}

    def train(self, call: Call, inputs: Any, begin: Callable[[], None]) -> tuple[Any, Tensor]:
        """One training pass, with the targets and the loss of the state's `next_targets`.

        `begin` does what a call of the model does first, for a rule that makes no such call.
        """
        targets = self.state.next_targets.targets
        loss_fn = self.state.next_targets.loss_fn
        assert loss_fn is not None and targets is not None
        output = call(inputs)
        if output is NO_LOGITS:
            return output, torch.tensor(torch.nan)
        loss = loss_fn(output, targets)
        self.state.backward([loss], [None])
        return output, loss

    def predict(self, call: Call, inputs: Any) -> Any:
        return call(inputs)
