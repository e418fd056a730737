"""Attaching a rule to a model."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.errors import RefusedLimit, SetupError, require_choice
from fa_runner.graph.dataflow import Dataflow
from fa_runner.graph.dry_run import dry_run
from fa_runner.hooks.attached import AttachedRule
from fa_runner.hooks.families.registry import family_of
from fa_runner.hooks.float32 import require_float32_layers, require_float32_weights
from fa_runner.hooks.guards import SHARDED
from fa_runner.hooks.own_prediction import drop_own_prediction
from fa_runner.hooks.padding import attention_mask
from fa_runner.hooks.pass_hooks import has_rule
from fa_runner.hooks.state import LateChecks
from fa_runner.layers.calls import tensors_in, without_autocast
from fa_runner.layers.discovery import find_layers
from fa_runner.layers.misfits import kind_of
from fa_runner.planning.assignment import Assignment, Mode, make_rule
from fa_runner.planning.plan import Plan, make_plan
from fa_runner.planning.tap_search import UnclearBatchAxis
from fa_runner.planning.wiring import inner_note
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
    parts: int | None = None,
    inner: Mode | None = None,
    layers: Mapping[str, Mode] | None = None,
    backprop: Sequence[str] = (),
    bias_fraction_bits: int | None = None,
    weight_bits: int | None = None,
    weight_noise: float = 0.0,
    **options: Any,
) -> AttachedRule:
    """Make `loss.backward()` give the gradients of `mode` in place of backprop's.

    `example` is one batch: a tensor, a tuple or a dict of keyword arguments. A dry run on it
    accounts for every weight; one that the rule cannot reach is an error, unless `backprop` names
    it. `layers` gives parts of the model other rules. A direct rule sends its signal to `taps`,
    found by default after each activation (or, with `tap_position="input"`, at the next layer's
    input) and at the outputs of residual blocks. `parts` keeps only the taps that cut the model
    into so many parts of equal work. Between two taps `inner` applies: by default BP in parts and
    where the rule is defined so, and otherwise FA, with a warning. `output` names the module that
    gives the logits. `options` go to the rule.
    """
    _require_module(model)
    drop_own_prediction(model)
    _require_attachable(model)
    require_choice("tap_position", tap_position, ("activation", "input"))
    if parts is not None and (not isinstance(parts, Integral) or parts < 2):
        raise SetupError(f"parts must be a whole number of 2 or more, not {parts!r}.")
    patterns = {**(layers or {}), **dict.fromkeys(_names(backprop), "BP")}
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    names += [name for name, _ in model.named_modules() if name]
    assignment = Assignment(make_rule(mode, options), patterns, inner, names, parts)
    for rule in assignment.rules():
        family_of(rule)
        rule.check()
    others = [assignment[pattern] for pattern in layers or {}]
    if assignment.default.steps_in_place and any(rule.is_layerwise for rule in others):
        raise SetupError(
            f"{assignment.default.name} gives each trained weight its gradient itself, so layers "
            "can only freeze a part, with shallow."
        )
    for rule, limit in assignment.refused_limits():
        raise RefusedLimit(rule.name, limit)
    if exact := assignment.float32_rule:
        require_float32_weights(exact, model.named_parameters())

    # What may use backprop needs no hooks, and keeps PyTorch's own kernels.
    left = {
        name
        for name in names
        if assignment.is_named(name) and assignment[name].uses_transposed_weights
    }
    found, unfused_modules = find_layers(model, left)
    installed: list[Any] = list(unfused_modules)
    for unfused in unfused_modules:
        unfused.install()

    def flow_for(inputs: Any) -> Dataflow:
        if not exact:
            return dry_run(model, found, inputs, left)
        with without_autocast(next(model.parameters())):
            flow = dry_run(model, found, inputs, left)
        require_float32_layers(exact, flow)
        return flow

    def plan_for(inputs: Any) -> Plan:
        flow = flow_for(inputs)
        names = None if taps is None else _names(taps)
        plan = make_plan(
            model, found, flow, assignment, output=output, taps=names, tap_position=tap_position
        )
        plan.samples = plan.samples or _samples(inputs, flow)
        return plan

    try:
        plan, example = _plan_with_clear_batch(plan_for, example)
        _tell_batch_from_time(plan, example, flow_for)
        is_meant = inner or parts or taps is not None or assignment.default.default_inner
        if not is_meant and (note := inner_note(plan)):
            advice = f"Say inner='{assignment.inner.name}' if that is meant, or name the taps."
            warnings.warn(f"{note} {advice}", stacklevel=2)
        installed.insert(0, plan.flow.interception)
        plan.flow.interception.install()
        return AttachedRule(
            model,
            plan,
            example,
            installed,
            seed=seed,
            bias_fraction_bits=bias_fraction_bits,
            weight_bits=weight_bits,
            weight_noise=weight_noise,
        )
    except BaseException:
        for handle in installed:
            handle.remove()
        raise


def _plan_with_clear_batch(plan_for: Callable[[Any], Plan], example: Any) -> tuple[Plan, Any]:
    try:
        return plan_for(example), example
    except UnclearBatchAxis:
        # The first new size may equal that of another axis.
        for resized in (_resized(example), _resized(_resized(example))):
            with suppress(SetupError):
                return plan_for(resized), resized
        raise


def _samples(example: Any, flow: Dataflow) -> int | None:
    mask = attention_mask(example, LateChecks()) if isinstance(example, Mapping) else None
    shapes = [*([] if mask is None else [mask.shape]), *flow.returned]
    shapes += [tensor.shape for tensor in tensors_in(example)]
    return next((shape[0] for shape in shapes if shape), None)


def _tell_batch_from_time(plan: Plan, example: Any, run: Callable[[Any], Dataflow]) -> None:
    """If the example's batch size equals its length, takes the layers' shapes from another size."""
    layers = plan.flow.called
    readout = plan.readout
    shapes = [layer.input_shape or () for layer in layers]
    if not any(len(shape) == 3 and shape[0] == shape[1] == plan.samples for shape in shapes):
        return
    with suppress(SetupError):
        flow = run(resized := _resized(example))
        if [layer.name for layer in flow.called] == [layer.name for layer in layers]:
            shapes = [layer.input_shape or () for layer in flow.called]
            logits = flow.visits(readout.module) if readout else []
            plan.samples = logits[0].shape[0] if logits else _samples(resized, flow)
    for layer, shape in zip(layers, shapes, strict=True):
        layer.input_shape = shape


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


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        kind = "a class" if isinstance(model, type) else kind_of(model)
        raise SetupError(
            f"attach takes an nn.Module first, and this is {kind}. "
            'Build the model, and call attach(model, "DFA", example=x).'
        )


def _require_attachable(model: nn.Module) -> None:
    parameters = list(model.parameters())
    if not parameters:
        raise SetupError(
            "The model has no parameters. Keep its layers as attributes or in an nn.ModuleList, "
            "since a plain list hides them."
        )
    if any(map(nn.parameter.is_lazy, parameters)):
        raise SetupError("The model has lazy layers. Call it once before attaching a rule.")
    if any(map(has_rule, model.modules())):
        raise SetupError(
            "The model already has a rule, or is a copy of one that had. Call rule.remove() first."
        )
    if any(map(is_sharded, model.modules())):
        raise SetupError(SHARDED)
