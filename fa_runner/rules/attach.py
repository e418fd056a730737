"""Attaching a rule to a model."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from fa_runner.errors import SetupError, require_choice
from fa_runner.layers.discovery import find_layers
from fa_runner.layers.dry_run import dry_run
from fa_runner.rules.assignment import Assignment, Mode, make_rule
from fa_runner.rules.attached import AttachedRule
from fa_runner.rules.plan import make_plan


def attach(
    model: nn.Module,
    mode: Mode,
    *,
    example: Any,
    seed: int = 0,
    output: str | None = None,
    taps: Sequence[str] | None = None,
    tap_position: str = "activation",
    inner: Mode = "FA",
    layers: Mapping[str, Mode] | None = None,
    backprop: Sequence[str] = (),
    bias_fraction_bits: int | None = None,
    **options: Any,
) -> AttachedRule:
    """Make `loss.backward()` give the gradients of `mode` in place of backprop's.

    `example` is one batch: a tensor, a tuple or a dict of keyword arguments. A dry run on it
    accounts for every weight; one that the rule cannot reach is an error, unless `backprop` names
    it. `layers` gives parts of the model other rules. A direct rule sends its signal to `taps`,
    found by default after each activation (or, with `tap_position="input"`, at the next layer's
    input) and at the outputs of residual blocks, inside which `inner` applies. `output` names the
    module that gives the logits. `options` go to the rule.
    """
    _require_attachable(model)
    require_choice("tap_position", tap_position, ("activation", "input"))
    patterns = {**(layers or {}), **dict.fromkeys(_names(backprop), "BP")}
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    names += [name for name, _ in model.named_modules() if name]
    assignment = Assignment(make_rule(mode, options), patterns, inner, names)

    found, exposures = find_layers(model)
    for exposure in exposures:
        exposure.install()
    try:
        plan = make_plan(
            model,
            found,
            dry_run(model, found, example),
            assignment,
            output=output,
            taps=None if taps is None else _names(taps),
            tap_position=tap_position,
        )
        return AttachedRule(
            model, plan, exposures, seed=seed, bias_fraction_bits=bias_fraction_bits
        )
    except BaseException:
        for exposure in exposures:
            exposure.remove()
        raise


def _names(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]


def _require_attachable(model: nn.Module) -> None:
    parameters = list(model.parameters())
    if not parameters:
        raise SetupError("The model has no parameters.")
    if any(map(nn.parameter.is_lazy, parameters)):
        raise SetupError("The model has lazy layers. Call it once before attaching a rule.")
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(getattr(hook, "__self__", None), AttachedRule):
                raise SetupError(
                    "The model already has a rule, or is a copy of one that had. "
                    "Call rule.remove() first."
                )
