from typing import Any

from torch import Tensor, nn

from fa_runner.options import Count
from fa_runner.rules.tap_rule import Pooled, Site, TapRule, Visit


class Local(TapRule):
    """Local losses (Nøkland and Eidnes 2019): h receives the gradient of the task's loss on a
    linear head of h. The head learns from zero, or with `fixed_head` stays random (Mostafa 2018).
    """

    name = "local"
    needs_error = False

    def __init__(
        self, *, fixed_head: bool = False, head_inputs: Count = 2048, **options: Any
    ) -> None:
        super().__init__(**options)
        self.fixed_head = fixed_head
        self.head_inputs = head_inputs

    def head(self, site: Site) -> nn.Module:
        pooled = Pooled(site, self.head_inputs)
        linear = nn.Linear(pooled.width, site.outputs).requires_grad_(not self.fixed_head)
        nn.init.zeros_(linear.bias)
        if not self.fixed_head:
            nn.init.zeros_(linear.weight)
        return nn.Sequential(pooled, linear)

    def objective(self, visit: Visit) -> Tensor:
        return visit.task_loss(visit.prediction)
