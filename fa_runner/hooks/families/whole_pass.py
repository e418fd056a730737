"""The hooks of a `PassRule`."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import fmean
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner import streams
from fa_runner.errors import SetupError
from fa_runner.hooks.context import Call, Context
from fa_runner.hooks.dropout import WithoutDropout
from fa_runner.hooks.families.activities import (
    Activities,
    fused_recurrences,
    require_products,
)
from fa_runner.hooks.families.blocks import PULL_BACK, BlockCutter
from fa_runner.hooks.families.heads import HeadFamily
from fa_runner.hooks.families.network import RuleNetwork
from fa_runner.hooks.guards import refusing
from fa_runner.hooks.padding import attention_mask
from fa_runner.hooks.state import NOTHING, BatchInfo
from fa_runner.layers import calls
from fa_runner.rules.feedback import Feedback
from fa_runner.rules.pass_rule import PassRule

_STEPS_PER_REVIEW = 50


class WholePassFamily(HeadFamily):
    rule: PassRule

    def __init__(self, rule: PassRule, context: Context) -> None:
        super().__init__(rule, context)
        if stepped := [tap.name for tap in self.taps if tap.over_time]:
            raise SetupError(f"{rule.name} cannot serve '{stepped[0]}', a tap at every step.")
        inputs = [node for node in context.plan.flow.nodes if node.is_model_input]
        has_one = len(inputs) == 1 and not self.readout.per_position
        self.input_shape = inputs[0].shape[1:] if has_one else None
        self.fused = fused_recurrences(context.model, context.plan)
        self.activities = Activities(self)
        self._has_trained = False
        self.sites += self.activities.layer_sites()
        self._has_passed_review = False
        self._unreviewed: list[dict[str, Tensor]] = []  # what each step has logged
        self._is_training = False  # inside the rule's `train`
        self.weights = list(context.model.parameters())
        self.overwritten_weights: set[Tensor] | None = None  # found for `network.replacing`
        self._without_dropout = (
            None if rule.keeps_dropout else WithoutDropout(context.model, context.example)
        )
        self.cutter = BlockCutter(context, self.taps)
        network = RuleNetwork(self, calls.caller(context.model), context.example, NOTHING, None)
        with streams.separate_streams(context.reference.device, context.seed, "prepare"):
            if rule.needs_blocks:
                network.blocks  # noqa: B018
            rule.prepare(network)
        if rule.needs_products:
            require_products(rule.name, [t.layer for t in self.activities.layer_taps], context.plan)
        self._refuse_untrained()

    def install(self) -> list[Any]:
        kept = self.activities
        handles = [*kept.install_before(), *super().install(), *kept.install_after()]
        if self._without_dropout:
            handles += self._without_dropout.install()
        return handles

    def _require(self, given: BatchInfo) -> None:
        """Asks for targets only inside `train`, since no other pass can train under this rule."""
        if self._is_training:
            super()._require(given)

    def train(self, call: Call, inputs: Any, begin: Callable[[], None]) -> tuple[Any, Tensor]:
        given = self.state.next_targets
        targets = self.state.next_targets.targets
        assert targets is not None
        if given.mask is None:
            mask = attention_mask(calls.as_arguments(inputs)[1], self.context.checks)
            given = given._replace(mask=mask)
        self.context.follow_model()
        self.follow_model()
        network = RuleNetwork(self, call, inputs, given, begin)
        known = dict(vars(self.rule))
        outer = self._is_training
        self._is_training = True
        try:
            result = self.rule.train(network, inputs, targets)
        except RuntimeError as error:
            if self.rule.needs_labels:  # its loss may have failed before the targets were checked
                self._require(given)
            # A block detaches another block's output, so autograd finds no way there.
            if "not have been used in the graph" in str(error) and self.cutter.has_cut:
                error.add_note(f"No gradient passes from one block into another. {PULL_BACK}")
            raise
        finally:
            self._is_training = outer
        if result is None:
            raise SetupError(f"{self.rule.name}.train must return the output and the loss.")
        network.end_step()
        self._keep_log(network.logged)
        if not self._has_trained or any(known.get(k) is not v for k, v in vars(self.rule).items()):
            self._refuse_untrained()
        self._has_trained = True
        return result

    def _keep_log(self, logged: dict[str, Tensor]) -> None:
        """A review reads values, which stalls a GPU. So a loop may ask for one an epoch."""
        if not self.state.probing:
            self.context.logged.clear()
            self.context.logged.update(logged)
        if not self.rule.defines("review", PassRule) or self.context.reference.is_meta:
            return
        loop_reviews = self.context.promises.reviews_epochs
        if not (self._has_passed_review or (self.state.probing and loop_reviews)):
            self.rule.review(_means([logged]), 1)
            self._has_passed_review = True
        elif not (self.state.probing or loop_reviews):
            self._unreviewed.append(logged)
            if len(self._unreviewed) == _STEPS_PER_REVIEW:
                means = _means(self._unreviewed)
                self._unreviewed.clear()
                self.rule.review(means, _STEPS_PER_REVIEW)

    def predict(self, call: Call, inputs: Any) -> Any:
        self.context.follow_model()
        self.follow_model()
        return self.rule.predict(RuleNetwork(self, call, inputs, NOTHING, lambda: None), inputs)

    def _refuse_untrained(self) -> None:
        """Raises if the rule holds a parameter that no optimizer would step."""
        held = list(_held_by(self.rule, set()))
        groups = (
            g for it in held if isinstance(it, torch.optim.Optimizer) for g in it.param_groups
        )
        stepped = {*self.parameters().values(), *self.context.model.parameters()}
        stepped |= {parameter for group in groups for parameter in group["params"]}
        for name, value in vars(self.rule).items():
            found = (it for it in _held_by(value, set()) if isinstance(it, nn.Parameter))
            if any(it.requires_grad and it not in stepped for it in found):
                raise SetupError(
                    f"Nothing would train or save {self.rule.name}'s self.{name}. In prepare, pass "
                    "its module to network.own(name, module); or if it is meant to stay as it is, "
                    "call requires_grad_(False)."
                )

    def _at_readout(self, module: nn.Module, args: Any, output: Any) -> Any:
        is_plain = self._is_training or self.context.is_shallow
        if is_plain or not (self.state.in_forward and self.state.active):
            return super()._at_readout(module, args, output)
        message = (
            f"{self.rule.name} needs more than one pass. In place of loss.backward(), "
            "call rule.backward(loss_fn, x, y)."
        )
        return calls.map_first_output(output, partial(refusing, message=message))


def _means(logs: list[dict[str, Tensor]]) -> dict[str, float]:
    names = {name for log in logs for name in log}
    return {name: fmean(float(log[name]) for log in logs if name in log) for name in names}


def _held_by(value: Any, seen: set[int]) -> Iterator[Any]:
    """All that can be reached through containers and attributes, but for our own objects."""
    if id(value) in seen or isinstance(value, type | ModuleType | Feedback | RuleNetwork):
        return
    seen.add(id(value))
    yield value
    if isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _held_by(item, seen)
    elif not isinstance(value, Tensor):
        for item in getattr(value, "__dict__", {}).values():
            yield from _held_by(item, seen)
