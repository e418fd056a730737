import torch
from torch import Tensor

from fa_runner.errors import SetupError
from fa_runner.rules.tap_rule import Site, TapRule, Visit


class CwComp(TapRule):
    """Channel-wise competition (Papachristodoulou et al. 2024): a tap's channels form one group for
    each class. A class's logit is its group's mean h², and h receives the cross-entropy's gradient.
    """

    ignores = TapRule.ignores | {"seed"}
    needs_labels, needs_error = True, False

    def head(self, site: Site) -> None:
        if site.shape[0] < site.outputs:
            raise SetupError(
                f"CwComp needs a channel for each of the {site.outputs} classes, and tap "
                f"'{site.name}' has {site.shape[0]}. Widen it, or choose other taps."
            )

    def objective(self, visit: Visit) -> Tensor:
        h, targets = visit.activity, visit.batch.targets
        assert targets is not None
        squares = h.square().flatten(2).mean(2) if h.ndim > 2 else h.square()
        groups = squares.tensor_split(targets.shape[1], 1)
        logits = torch.stack([group.mean(1) for group in groups], 1)
        surprises = -(targets * logits.log_softmax(1)).sum(1)
        if not isinstance(weights := visit.batch.weights, Tensor):
            return surprises.mean()
        total = weights.sum()
        return surprises @ weights.flatten().to(h.dtype) / torch.where(total == 0, 1, total)
