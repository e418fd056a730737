"""The optimizer, and the groups of parameters that it treats alike."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from fa_runner.config import instantiate
from fa_runner.config.settings import Settings
from fa_runner.errors import SetupError, suggestion
from fa_runner.hooks.attached import AttachedRule
from fa_runner.store.format import flatten


def build_optimizer(
    settings: Settings, rule: AttachedRule, device: torch.device
) -> torch.optim.Optimizer:
    """A group's "lr_scale", where it has one, is its factor on each step's rate."""
    trained: list[Tensor] = [p for p in rule.model.parameters() if p.requires_grad]
    if not trained:
        raise SetupError("Every parameter is frozen, so there is nothing to train.")
    trained += rule.parameters()
    spec = settings.plain["optimizer"]
    build = instantiate.locate("optimizer", spec)
    groups: list[dict[str, Any]] = [{"params": trained}]
    if getattr(build, "orthogonalizes", False):
        hidden = rule.hidden_weights()
        groups = [
            {"params": [p for p in trained if (p in hidden) == it], "orthogonalize": it}
            for it in (True, False)
        ]
    if factors := _factors(flatten(settings.lr_scale or {}), rule) | rule.lr_scales:
        groups = [
            group | {"params": members, "lr_scale": factor}
            for group in groups
            for factor in sorted({1.0, *factors.values()})
            if (members := [p for p in group["params"] if factors.get(p, 1.0) == factor])
        ]
    fused = instantiate.accepted(build, fused=True) if device.type in ("cpu", "cuda") else {}
    options = fused | instantiate.options_of(spec)
    try:
        return instantiate.call("optimizer", build, groups, lr=settings.lr, **options)
    except ValueError as error:
        raise SetupError(f"optimizer={settings.optimizer.name}: {error}") from error


def lay_out_state_as_weights(optimizer: torch.optim.Optimizer) -> None:
    """The fused kernels pair numbers by their place in memory, and only CUDA's check the strides.

    A state from a stack, or from a checkpoint of another device, may lie otherwise than its weight.
    """
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            alike = isinstance(value, Tensor) and value.shape == parameter.shape
            if alike and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _factors(scales: Mapping[str, float], rule: AttachedRule) -> dict[Tensor, float]:
    """Of the patterns that match, the longest wins, as in `mode.layers`."""
    named = dict(rule.model.named_parameters(remove_duplicate=False))
    factors: dict[Tensor, float] = {}
    for pattern in sorted(scales, key=len):
        matching = [n for n in named if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not matching:
            known = dict.fromkeys(name.rpartition(".")[0] or name for name in named)
            raise SetupError(
                f"lr_scale: '{pattern}' names no parameter. {suggestion(pattern, known)}"
            )
        factors |= {named[name]: float(scales[pattern]) for name in matching}
    # A Kolen-Pollack matrix has to move exactly as its weight does.
    return factors | {b: factors[w] for b, w in rule.twins().items() if w in factors}
