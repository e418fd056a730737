"""Attaching a rule to a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError, require_choice
from fa_runner.graph.dry_run import dry_run
from fa_runner.hooks.attached import AttachedRule
from fa_runner.hooks.boundary import has_rule
from fa_runner.hooks.circuit import family_of
from fa_runner.hooks.guards import SHARDED
from fa_runner.layers.discovery import find_layers
from fa_runner.planning.assignment import Assignment, Mode, make_rule
from fa_runner.planning.plan import Plan, make_plan
from fa_runner.planning.tap_search import UnclearBatchAxis
from fa_runner.torch_compat import is_sharded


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
    for rule in assignment.rules():
        family_of(rule)
        rule.check()

    found, exposures = find_layers(model)
    for exposure in exposures:
        exposure.install()

    def plan_for(inputs: Any) -> Plan:
        flow, names = dry_run(model, found, inputs), None if taps is None else _names(taps)
        return make_plan(
            model, found, flow, assignment, output=output, taps=names, tap_position=tap_position
        )

    try:
        try:
            plan = plan_for(example)
        except UnclearBatchAxis as unclear:
            try:
                plan = plan_for(_resized(example))
            except SetupError:
                raise unclear from None
        return AttachedRule(
            model, plan, exposures, seed=seed, bias_fraction_bits=bias_fraction_bits
        )
    except BaseException:
        for exposure in exposures:
            exposure.remove()
        raise


def _resized(example: Any) -> Any:
    """With another length along the first axis, so that batch and time differ in size."""
    if isinstance(example, Mapping):
        return {key: _resized(value) for key, value in example.items()}
    if type(example) in (tuple, list):
        return tuple(map(_resized, example))
    if not isinstance(example, Tensor) or example.ndim == 0:
        return example
    return example[1:] if len(example) > 2 else torch.cat([example, example])


def _names(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]


def _require_attachable(model: nn.Module) -> None:
    parameters = list(model.parameters())
    if not parameters:
        raise SetupError("The model has no parameters.")
    if any(map(nn.parameter.is_lazy, parameters)):
        raise SetupError("The model has lazy layers. Call it once before attaching a rule.")
    if any(map(has_rule, model.modules())):
        raise SetupError(
            "The model already has a rule, or is a copy of one that had. Call rule.remove() first."
        )
    if any(map(is_sharded, model.modules())):
        raise SetupError(SHARDED)
