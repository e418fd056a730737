"""What the rules on one model need and allow, taken together: `rule.traits`."""

from collections.abc import Iterable

from fa_runner.hooks.snapshot import is_users
from fa_runner.planning.plan import Plan, name_the_output
from fa_runner.rules.base import Rule


class Traits:
    def __init__(
        self, plan: Plan, rules: Iterable[Rule], *, limits_weights: bool, sums_biases_exactly: bool
    ) -> None:
        main = plan.assignment.default
        self._plan = plan
        self._rules = list(rules)
        self.is_backprop = plan.assignment.is_backprop
        self.recomputes_blocks = main.checkpoint
        self.copies_blocks = any(rule.copies_blocks for rule in self._rules)
        self.owns_pass = main.owns_pass
        self.freezes_after = main.freezes_after
        self.needs_labels = main.needs_labels
        self.needs_indices = any(rule.needs_indices for rule in self._rules)
        self.reads_loss = main.owns_pass or any(r.tapped and r.reads_loss for r in self._rules)
        self.has_users_rule = any(map(is_users, self._rules))
        self.has_own_prediction = main.has_own_prediction() or limits_weights
        self.has_unreached_layers = plan.flow.may_skip or len(plan.layers) > len(plan.flow.called)
        self.limits_weights = limits_weights
        self.steps_in_place = main.steps_in_place and not limits_weights
        self.sums_biases_exactly = sums_biases_exactly

    @property
    def suits_wrappers(self) -> bool:
        """Whether it makes one backward pass, as DistributedDataParallel and the like expect."""
        return not any(rule.owns_pass or rule.update_in_forward for rule in self._rules)

    def kfac_obstacle(self) -> str | None:
        """Why K-FAC cannot precondition these gradients, if it cannot."""
        if self._plan.readout is None:
            return f"K-FAC needs the logits, from attach. {name_the_output(self._plan.flow)}"
        obstacles = (rule.kfac_obstacle() for rule in self._plan.assignment.rules())
        return next(filter(None, obstacles), None)
