"""What a family of rules brings to a model: its hooks, its parameters and its state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from fa_runner.hooks.loss.loop_loss import Losses
from fa_runner.hooks.passes import PassState
from fa_runner.layers.base import Layer
from fa_runner.planning.plan import Plan
from fa_runner.planning.readout import Readout
from fa_runner.rules.base import Rule
from fa_runner.rules.feedback import Feedback


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: dict[str, Tensor]) -> None: ...


@dataclass
class Board:
    """What the paths on one model share."""

    model: nn.Module
    plan: Plan
    state: PassState
    seed: int
    feedback: dict[str, Feedback] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # All that belongs to no layer takes this parameter's device and type.
        self.reference = next(p for p in self.model.parameters() if p.is_floating_point())
        # Where the logits are not known, no rule is allowed that would ask about the loss.
        readout = self.plan.readout or Readout("", 0, per_position=False)
        self.losses = Losses(readout, self.state.checks)

    def follow_model(self) -> None:
        for link in self.feedback.values():
            link.follow(link.layer.weight if link.layer else self.reference)

    def draw(
        self,
        name: str,
        like: Tensor,
        rule: Rule,
        layer: Layer | None = None,
    ) -> Feedback:
        self.feedback[name] = Feedback(
            name,
            like,
            rule.distribution,
            rule.limits,
            seed=self.seed,
            layer=layer,
            learned=rule.learns_feedback,
        )
        return self.feedback[name]


class Path:
    """One rule's part of a model. As it stands it leaves autograd alone."""

    def __init__(self, rule: Rule, board: Board) -> None:
        self.rule: Any = rule
        self.board, self.state = board, board.state

    def install(self) -> list[Any]:
        """Place the hooks. Each of the results has `remove()`."""
        return []

    def begin_pass(self) -> None:
        pass

    def follow_model(self) -> None:
        """Go to the model's device and type."""

    def parameters(self) -> dict[str, nn.Parameter]:
        """What an optimizer has to step, besides the feedback on the board."""
        return {}

    def tensors(self) -> list[Tensor]:
        """Those parameters, and whatever else of its own a pass reads."""
        return []

    def stateful(self) -> dict[str, Stateful]:
        return {}

    def train(self, call: Callable[[Any], Any], inputs: Any) -> tuple[Any, Tensor]:
        """One training pass, with the targets and the loss that the state has been offered."""
        targets, _, _, loss_fn = self.state.offered
        assert loss_fn is not None and targets is not None
        output = call(inputs)
        loss = loss_fn(output, targets)
        self.state.backward([loss], [None])
        return output, loss

    def predict(self, call: Callable[[Any], Any], inputs: Any) -> Any:
        return call(inputs)
