"""Cutting an assembled model into the stages of a pipeline, if its rule and settings allow that."""

import dataclasses
import gc
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from fa_runner.data.splits import Data
from fa_runner.errors import SetupError, listing
from fa_runner.graph.dataflow import Port
from fa_runner.hooks.attached import AttachedRule
from fa_runner.hooks.division import Division
from fa_runner.hooks.stage import Stage
from fa_runner.planning.parts import cuts_in_order, taps_between_parts
from fa_runner.planning.readout import find_readout
from fa_runner.planning.tap_search import TapSearch
from fa_runner.ranks import rank, world_size
from fa_runner.schema import Settings
from fa_runner.training.setup.estimate import Estimate
from fa_runner.training.setup.memory import return_freed_memory
from fa_runner.training.setup.model import build_optimizer, optimizer_for
from fa_runner.training.setup.part_streams import PartStreams
from fa_runner.training.setup.stage_check import check_stages
from fa_runner.training.setup.stage_cost import StageCost, counted_without_gradients
from fa_runner.training.tasks import choose_task

if TYPE_CHECKING:
    from fa_runner.training.setup.assembly import Assembly

_WAITS = {
    "backward": "a backward sweep",
    "output": "the output",
    "later layers": "later layers",
}


def require_settings_suit_pipeline(settings: Settings) -> None:
    mode = settings.mode
    causes = {
        "clip_norm": (settings.clip_norm, "needs the gradients of all ranks before any may step"),
        "K-FAC": (settings.plain["preconditioner"].get("_target_"), "makes whole backward passes"),
        "compile": (settings.compile, "records the whole model's step"),
        "mode.checkpoint": (settings.plain["mode"].get("checkpoint"), "runs blocks across a cut"),
        "mode.weight_bits": (mode.weight_bits, "rewrites all of the model's weights"),
        "mode.weight_noise": (mode.weight_noise, "rewrites all of the model's weights"),
    }
    for name, (is_set, cause) in causes.items():
        if is_set:
            raise SetupError(f"A pipeline cannot have {name}, which {cause}. Use one of them.")
    if settings.micro_batches and settings.micro_batches < world_size():
        raise SetupError(f"micro_batches must be at least the number of ranks, {world_size()}.")
    if not settings.plain["optimizer"]["_target_"].startswith(("fa_runner.", "torch.")):
        _require_weight_by_weight(settings)


def divide(parts: "Assembly", settings: Settings, example: Tensor, estimate: Estimate) -> None:
    """Leaves only this rank's stage. Each rank checks all stages, so all come to one answer."""
    rule = parts.rule
    whole = counted_without_gradients(parts.cost)
    _require_no_waiting(rule, whole.waits_for)
    cuts = _cuts_for(rule, settings)
    stages = _stages_of(rule, cuts, example)
    parts.streams = PartStreams(rule, cuts, settings.seed)
    check_stages(parts, stages)
    parts.stage = stages[rank()]
    parts.stage.enter()
    gc.collect()  # the graph of a trial pass may still hold a view of a weight
    return_freed_memory()
    parts.cost = StageCost.of(parts.cost, whole, parts.stage)
    estimate.after_dividing(rule, parts.splits.train)
    estimate.before_counting(parts.cost)
    estimate.before_training(parts.cost, parts.splits)
    parts.own_bytes = estimate.own_bytes
    parts.spare_bytes = estimate.budget.spare


def move_stage(parts: "Assembly", settings: Settings, data: Data, device: torch.device) -> None:
    if device == parts.device:
        return
    assert parts.stage is not None
    parts.cost.as_result()  # which is counted on the host
    train = parts.splits.train
    parts.stage.move_to(device)
    parts.rule.state.reserve(len(train))
    parts.optimizer = build_optimizer(settings, parts.rule, device)
    parts.task = dataclasses.replace(choose_task(settings, data, device), doubts=parts.task.doubts)
    splits = data.split(settings.seed, device)
    parts.splits = splits.changed(amounts=train.amounts, trims=train.trims)
    parts.device = device


def _require_weight_by_weight(settings: Settings) -> None:
    """Steps a matrix alone, and beside one with far larger gradients."""

    def stepped(others: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        first, *gradients = torch.randn(9, 4, 4, generator=generator)
        weights = [first.clone().requires_grad_() for _ in range(1 + others)]
        optimizer = optimizer_for(settings, [{"params": weights}], first.device)
        for gradient in gradients:
            for place, weight in enumerate(weights):
                weight.grad = gradient.flip(0).abs() * 1e3 if place else gradient.clone()
            optimizer.step()
        return weights[0].detach() - first

    alone = stepped(0)
    if (stepped(1) - alone).norm() > 1e-3 * alone.norm():
        raise SetupError(
            f"Under optimizer={settings.optimizer.name} a weight's step depends on other weights, "
            "which a pipeline has on other ranks. Use another optimizer."
        )


def _require_no_waiting(rule: AttachedRule, waits_for: str) -> None:
    longest = waits_for.partition(",")[0]
    if longest in _WAITS and not rule.traits.is_backprop:
        names = " with ".join(it.name for it in rule.plan.assignment.rules())
        raise SetupError(
            f"{names} waits for {_WAITS[longest]}, so it cannot run in a pipeline. That serves "
            "BP, and rules that wait for nothing, such as DRTP, local and AugLocal."
        )


def _cuts_for(rule: AttachedRule, settings: Settings) -> list[Port]:
    """The taps, or for a rule without any, the inputs of the layers that would follow its taps."""
    plan = rule.plan
    assert settings.mode.parts is not None
    if plan.flow.may_skip:
        raise SetupError("A pipeline cannot cut a model that skips layers. Turn LayerDrop off.")
    taps = list(plan.taps)
    if not plan.assignment.parts:
        found = find_readout(rule.model, plan.flow, settings.mode.output)
        places = TapSearch(plan.flow, *found, flattens=False).automatic("input") if found else []
        once = [tap for tap in places if not tap.over_time]
        taps = taps_between_parts(once, settings.mode.parts, plan.flow)
    on_trunk = {node.port for node in plan.flow.bottlenecks(plan.flow.outputs[0])}
    for tap in taps:
        if tap.over_time or tap.port not in on_trunk:
            raise SetupError(
                f"A pipeline cannot be cut at tap '{tap.name}', which lies in a branch or is "
                "reached at every step of a sequence. Name others with mode.taps=[...]."
            )
    return cuts_in_order(taps, plan.flow)


def _stages_of(rule: AttachedRule, cuts: list[Port], example: Tensor) -> list[Stage]:
    """One for each rank."""
    division = Division(rule.model, cuts, example)
    shares = np.array_split(np.arange(len(cuts) + 1), world_size())
    ranges = [range(share[0], share[-1] + 1) for share in shares]
    names: dict[nn.Parameter, list[str]] = {}
    for name, weight in rule.model.named_parameters(remove_duplicate=False):
        names.setdefault(weight, []).append(name)
    for weight, own in names.items():
        parts = division.parts_of(own[0])
        if weight.requires_grad and not any(parts <= set(share) for share in ranges):
            raise SetupError(
                f"The weight {listing(own)} is tied across ranks, and its gradient would have to "
                "come down. Untie it, or freeze it as model.lora does."
            )
    for maker, reader in sorted(division.bypasses):
        if not any(maker in share and reader in share for share in ranges):
            raise SetupError(
                f"Something that the weights before '{cuts[maker].name}' compute goes round that "
                "cut, and only one tensor passes between two ranks. Try other mode.taps."
            )
    return [rule.new_stage(division, share) for share in ranges]
