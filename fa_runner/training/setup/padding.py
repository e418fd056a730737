"""Whether a run's batches can do without the padding that none of their texts needs."""

import torch

from fa_runner.data.batches import Split, trimmed
from fa_runner.data.source import IGNORED
from fa_runner.hooks.attached import AttachedRule
from fa_runner.layers.calls import untouched
from fa_runner.schema import Settings
from fa_runner.torch_compat import BatchNorm

_LOOKED_AT = 64  # samples, of which the two shortest are tried
_ROUNDING = 1e-3


def can_trim(settings: Settings, rule: AttachedRule, train: Split) -> bool:
    """Only if the model is seen to give the same answer, so that no gradient changes.

    One that flattens its positions, or convolves along them, does not.
    """
    model = rule.model
    has_batch_statistics = any(isinstance(module, BatchNorm) for module in model.modules())
    tokens, targets = train.head(_LOOKED_AT)
    keeps_each_position = rule.traits.needs_indices and targets.shape == tokens.shape
    if settings.compile or has_batch_statistics or keeps_each_position or tokens.ndim != 2:
        return False
    shortest = (tokens != IGNORED).sum(1).argsort(stable=True)[:2]
    whole = tokens[shortest]
    cut = trimmed(whole, targets[shortest])[0]
    if cut.shape == whole.shape:
        return False
    model.eval()
    try:
        with torch.no_grad(), untouched(model), rule.paused():
            expected = model(whole)
            found = model(cut)
        if targets.shape == tokens.shape and expected.ndim == 3:  # a class at each position
            expected = expected[whole != IGNORED]
            found = found[cut != IGNORED]
        return bool((found - expected).norm() <= _ROUNDING * expected.norm())
    except Exception:  # it needs the length that it was built for
        return False
    finally:
        model.train()
