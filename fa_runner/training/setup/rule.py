"""Attaching the rule and the preconditioner that the settings name."""

import contextlib
import dataclasses

import torch
from torch import Tensor, nn

from fa_runner.config import instantiate
from fa_runner.errors import SetupError
from fa_runner.hooks.attach import attach
from fa_runner.hooks.attached import AttachedRule
from fa_runner.hooks.in_place import MOST_WAITING_BYTES
from fa_runner.hooks.loss.reader import StandardLoss
from fa_runner.hooks.state import LoopPromises
from fa_runner.kfac.preconditioner import KFAC
from fa_runner.ranks import replicas
from fa_runner.rules.base import Rule
from fa_runner.schema import Settings
from fa_runner.training.setup.step_cost import StepCost
from fa_runner.training.tasks import Classification, Task

_PROMISES = LoopPromises(
    sees_only_logits=True,
    calls_backward=True,
    applies_lr_scales=True,
    checks_decay=True,  # in `check_decay`
    reviews_epochs=True,
    keeps_float32=True,  # bf16 products are permitted only on a CPU that was seen not to use them
)
# The optimizers that are known to step a weight without regard to the others.
_WEIGHT_BY_WEIGHT = {f"torch.optim.{name}" for name in ("SGD", "Adam", "AdamW", "RMSprop")}


def attach_rule(settings: Settings, model: nn.Module, example: Tensor, task: Task) -> AttachedRule:
    spec = settings.plain["mode"]
    mode = instantiate.locate("mode", spec)
    options = instantiate.accepted(mode, **_loss_name(task)) | instantiate.options_of(spec)
    options["seed"] = settings.seed if settings.mode.seed is None else settings.mode.seed
    if is_automatic := options.get("update_in_forward") == "auto":
        options["update_in_forward"] = False
    if isinstance(mode, type) and issubclass(mode, Rule):
        # The class passes these on itself, and may not take them a second time.
        for name, value in mode.values_for_ancestors().items():
            if isinstance(value, str | float | int | None) and options.get(name, ...) == value:
                del options[name]
    rule = attach(model, mode, example=example, **options)  # type: ignore[arg-type]
    # K-FAC needs the graph, and the others would be slower or would have to guess the loss.
    needs_graph = settings.plain["preconditioner"].get("_target_") or task.own_loss
    if is_automatic and not (needs_graph or settings.compile or replicas() > 1):
        rule.loop.update_in_forward_where_possible()
    is_built_in = instantiate.is_built_in(settings, "model", "mode")
    rule.loop.promise(dataclasses.replace(_PROMISES, has_fixed_code=is_built_in))
    rule.loss_scale = 1.0
    if not task.own_loss:
        rule.loop.declare_loss(StandardLoss(task.loss_name, task.smoothing))
    return rule


def choose_when_to_update(settings: Settings, early: StepCost) -> StepCost:
    """Under `update_in_forward=auto`, counts the step both ways and keeps the one that holds less.

    An early update frees a block's activations, but its gradients are then held for the rest of the
    pass. In a shallow or wide model those are larger.
    """
    loop = early.rule.loop
    if settings.plain["mode"].get("update_in_forward") != "auto" or not loop.updates_in_forward:
        return early
    with contextlib.suppress(Exception):  # if the pass is at fault, the first step says so
        step_bytes = early.step_bytes
        activation_bytes = early.activation_bytes
        loop.update_after_loss()
        late = dataclasses.replace(early)  # which is counted anew
        if late.step_bytes < step_bytes or late.activation_bytes < activation_bytes:
            return late
    loop.update_in_forward_where_possible()
    return early


def _loss_name(task: Task) -> dict[str, str]:
    """A user's own loss is read from each pass."""
    return {} if task.own_loss else {"loss": task.loss_name}


def build_kfac(settings: Settings, rule: AttachedRule, task: Task) -> KFAC | None:
    spec = settings.plain["preconditioner"]
    if not spec.get("_target_"):
        return None
    build = instantiate.locate("preconditioner", spec)
    given = instantiate.accepted(build, **_loss_name(task), seed=settings.seed)
    return instantiate.call("preconditioner", build, rule, **(given | instantiate.options_of(spec)))


def require_suitable(rule: AttachedRule, task: Task, settings: Settings) -> None:
    task.require_output(rule.plan.flow.output_shape)
    if rule.traits.needs_labels and not isinstance(task, Classification):
        raise SetupError(
            f"{rule.name} tells classes apart, and the task '{task.name}' has no one class a row."
        )
    after = rule.traits.freezes_after
    if after and 0 < settings.epochs <= after:
        raise SetupError(
            f"Under {rule.name} the output layer learns only after epoch {after}, so "
            f"epochs must be above that, not {settings.epochs}."
        )


def steps_in_place(settings: Settings, rule: AttachedRule) -> bool:
    """Whether each weight is stepped as soon as its gradient is known, which is then freed.

    A model whose gradients would all wait for one call of the optimizer gains nothing by it.
    """
    trained = sum(weight.nbytes for weight in rule.model.parameters() if weight.requires_grad)
    needs_all = settings.clip_norm or settings.plain["preconditioner"].get("_target_")
    is_separable = settings.plain["optimizer"]["_target_"] in _WEIGHT_BY_WEIGHT and not needs_all
    return rule.traits.steps_in_place and is_separable and trained > MOST_WAITING_BYTES


def check_decay(
    rule: AttachedRule, optimizer: torch.optim.Optimizer, settings: Settings
) -> list[str]:
    """Refuses KP without a decay, unless the user has asked for that. Returns notes for them."""
    if not rule.state.twins() or optimizer.defaults.get("weight_decay"):
        return []
    if settings.mode.name != "KP":  # whose own default is a decay, so that 0 was typed
        raise SetupError(
            "KP's feedback approaches the weights only through their decay. Set "
            "optimizer.weight_decay, as in optimizer=adamw optimizer.weight_decay=1."
        )
    return ["KP's feedback cannot approach the weights: optimizer.weight_decay is 0."]
