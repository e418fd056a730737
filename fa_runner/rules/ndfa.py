from functools import partial
from typing import Any

from torch import Tensor, nn

from fa_runner.options import Count
from fa_runner.rules.tap_rule import Pooled, Site, TapRule, Visit


class NDFA(TapRule):
    """Nonlinear DFA (Lin et al.): h receives e, pulled back through G(h) = M₂ relu(M₁ h).

    G learns from the task's loss on its own output, or with `fixed_head` stays random.
    """

    refuses = frozenset({"feedback_bits", "sparsity"})

    def __init__(
        self,
        *,
        fixed_head: bool = False,
        head_width: Count = 128,
        head_inputs: Count = 2048,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.fixed_head = fixed_head
        self.head_width = head_width
        self.head_inputs = head_inputs

    def head(self, site: Site) -> nn.Module:
        pooled = Pooled(site, self.head_inputs)
        first = nn.Linear(pooled.width, self.head_width, bias=False)
        second = nn.Linear(self.head_width, site.outputs, bias=False)
        return nn.Sequential(pooled, first, nn.ReLU(), second).requires_grad_(not self.fixed_head)

    def objective(self, visit: Visit) -> Tensor | None:
        return None if self.fixed_head else visit.task_loss(visit.prediction)

    def signal(self, visit: Visit) -> Tensor:
        return visit.channel.carry(visit.error, partial(visit.pull_back, visit.prediction))
