import torch
from torch import Tensor

from fa_runner.errors import SetupError
from fa_runner.rules.tap_rule import Site, TapRule, Visit

_LEAST_REACH = 10.0  # of a logit; under tanh or sigmoid, h² alone stays below 1


class CwComp(TapRule):
    """Channel-wise competition (Papachristodoulou et al. 2024): a tap's channels form one group for
    each class. A class's logit is its group's mean h², and h receives the cross-entropy's gradient.

    The published rule has ReLU. So that any activation will do, h is taken from the sample's lowest
    activity, and logits that could not reach 10 are stretched by up to that factor.
    """

    ignores = TapRule.ignores | {"seed"}
    needs_labels = True
    needs_error = False

    def head(self, site: Site) -> None:
        if site.shape[0] < site.outputs:
            raise SetupError(
                f"CwComp needs a channel for each of the {site.outputs} classes, and tap "
                f"'{site.name}' has {site.shape[0]}. Widen it, or choose other taps."
            )

    def objective(self, visit: Visit) -> Tensor:
        h = visit.activity
        targets = visit.batch.targets
        assert targets is not None
        maps = h.flatten(2) if h.ndim > 2 else h[..., None]
        squares = (maps - maps.detach().amin((1, 2), keepdim=True)).square()
        reach = squares.detach().amax((1, 2))[:, None]
        groups = squares.mean(2).tensor_split(targets.shape[1], 1)
        logits = torch.stack([group.mean(1) for group in groups], 1)
        logits = logits * (_LEAST_REACH / reach.clamp(1, _LEAST_REACH))
        surprises = -(targets * logits.log_softmax(1)).sum(1)
        if not isinstance(weights := visit.batch.weights, Tensor):
            return surprises.mean()
        total = weights.sum()
        return surprises @ weights.flatten().to(h.dtype) / torch.where(total == 0, 1, total)
