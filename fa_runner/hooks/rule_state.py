"""All that an attached rule keeps from one step to the next: `rule.state`."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager

from torch import Tensor

from fa_runner.errors import SetupError, listing
from fa_runner.hooks.context import Context, Stateful
from fa_runner.hooks.families.registry import Families
from fa_runner.hooks.preserving import preserving
from fa_runner.hooks.snapshot import mentions
from fa_runner.layers.base import Layer
from fa_runner.rules.feedback import Channel
from fa_runner.store.migrations.format1 import migrated_rule_state

_STEPS = "step counter"


class RuleState:
    """The feedback, the heads, the random streams and the count of steps."""

    def __init__(self, context: Context, families: Families, weight_noise: Channel | None) -> None:
        self.steps = context.steps
        self.lr_scales = context.lr_scales
        self._context = context
        self._plan = context.plan
        self._families = families
        self._weight_noise = weight_noise
        self._may_read_step = any(mentions(rule, "step") for rule in families.by_rule)

    def tensors(self) -> list[Tensor]:
        """The feedback and the heads' tensors, as the very objects that a pass reads."""
        self._families.follow_model()
        found: list[Tensor] = []
        for link in self._families.links:
            found += [link.matrix, *link.state.values()]
        for family in self._families.by_rule.values():
            found += [*family.tensors(), *family.rule.tensors()]
        return found

    def channels(self) -> list[Channel]:
        """All that the rule draws its noise from."""
        parts = self._parts(with_stream=True, with_steps=False)
        return [part for part in parts.values() if isinstance(part, Channel)]

    def twins(self) -> dict[Tensor, Tensor]:
        """Each learned matrix that takes a weight's gradient, with that weight."""
        learned = (link for link in self._families.links if link.matrix.requires_grad)
        return {link.matrix: link.layer.weight for link in learned if link.layer}

    def originals(self) -> dict[Tensor, Tensor]:
        """Each parameter of a head that copies one of the model's, with that one.

        A frozen one is not copied but shared, and stands for itself.
        """
        families = self._families.by_rule.values()
        return {own: of_model for it in families for own, of_model in it.originals().items()}

    def weights_and_feedback(self) -> dict[Layer, tuple[Tensor, Tensor]]:
        """Each W beside the matrix that stands in its place in the backward pass."""
        return self._families.weights_and_feedback()

    def held_bytes(self) -> int:
        """Of the feedback, the heads, the inverses and the stored errors."""
        return self._families.state_bytes()

    def working_memory(self, samples: int) -> dict[str, int]:
        """The bytes that training on so many samples adds to `state_dict()`, by what they hold."""
        outputs = math.prod((self._plan.flow.output_shape or ())[1:])
        needs: dict[str, int] = {}
        for rule in self._families.by_rule:
            needs |= rule.working_memory(samples, outputs, self._plan.relaying_layers(rule))
        return needs

    def reserve(self, samples: int) -> None:
        """Makes room at once for what a rule keeps of each of so many training samples."""
        readout = self._plan.readout
        shape = self._plan.flow.output_shape
        if readout and shape:
            rows = readout.rows(self._context.reference.new_empty(1, *shape[1:]))
            for rule in self._families.by_rule:
                rule.reserve(samples, rows)

    def preserved(self) -> AbstractContextManager[None]:
        """Whatever happens inside, the rules are afterwards as they were."""
        parts = self._parts(with_stream=True, with_steps=True)
        return preserving(parts.values(), self._context, self._families)

    def state_dict(self) -> dict[str, Tensor]:
        parts = self._parts(
            with_stream=self._context.stream.draws > 0,
            with_steps=self._may_read_step or self.steps.reads > 0,
        )
        return _joined_states(parts)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        parts = self._parts(
            with_stream="generator/draws" in state,
            with_steps=f"{_STEPS}/taken" in state,
        )
        own = _joined_states(parts)
        state = migrated_rule_state(state, own)
        if differing := sorted(set(state) ^ set(own)):
            raise SetupError(
                f"The state is of another rule, model or taps=[...]: {listing(differing)} differ. "
                "Attach the rule as it was when the state was saved."
            )
        self._context.stream.draws = 0
        for name, part in parts.items():
            part.load_state_dict({key: state[f"{name}/{key}"] for key in part.state_dict()})

    def _parts(self, *, with_stream: bool, with_steps: bool) -> dict[str, Stateful]:
        parts = self._families.stateful()
        if with_stream:
            parts["generator"] = self._context.stream
        if self._weight_noise is not None:
            parts["weights"] = self._weight_noise
        if with_steps:
            parts[_STEPS] = self.steps
        return parts


def _joined_states(parts: Mapping[str, Stateful]) -> dict[str, Tensor]:
    return {
        f"{name}/{key}": value
        for name, part in parts.items()
        for key, value in part.state_dict().items()
    }
