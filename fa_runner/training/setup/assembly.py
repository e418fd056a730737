"""Putting a model, its rule, its optimizer and its data together from the settings."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.config import instantiate
from fa_runner.config.rates import spoils_pretrained
from fa_runner.data.batches import Split, Splits
from fa_runner.data.splits import Data
from fa_runner.data.transforms import Augmentation
from fa_runner.hooks.attached import AttachedRule
from fa_runner.hooks.stage import Stage
from fa_runner.kfac.preconditioner import KFAC
from fa_runner.models.published import heads, look_up
from fa_runner.schema import Settings, is_untrained
from fa_runner.training.setup import memory
from fa_runner.training.setup.adapters import add_adapters
from fa_runner.training.setup.data import build_augmentation, settled
from fa_runner.training.setup.estimate import Estimate
from fa_runner.training.setup.init_from import StartingPoint, load_scored_state
from fa_runner.training.setup.lineage import doubts_about
from fa_runner.training.setup.model import (
    build_model,
    build_optimizer,
    give_logits,
)
from fa_runner.training.setup.padding import can_trim, skip_padding_in_layers
from fa_runner.training.setup.part_streams import PartStreams, needs_part_streams
from fa_runner.training.setup.recipe import frozen_weights, recipe_of
from fa_runner.training.setup.rule import (
    attach_rule,
    build_kfac,
    check_decay,
    choose_when_to_update,
    require_suitable,
    steps_in_place,
)
from fa_runner.training.setup.stages import divide, move_stage, require_settings_suit_pipeline
from fa_runner.training.setup.step_cost import StepCost
from fa_runner.training.tasks import Task, choose_task


@dataclass
class Assembly:
    model: nn.Module
    rule: AttachedRule
    kfac: KFAC | None
    optimizer: torch.optim.Optimizer
    steps_in_place: bool  # the rule calls the optimizer, weight by weight
    schedule: Callable[[float], float]
    task: Task
    splits: Splits
    augmentation: Augmentation
    device: torch.device
    bf16: bool
    tf32: bool
    activations: memory.Activations
    cost: StepCost
    own_bytes: float  # all that it needs but the data
    spare_bytes: float
    warnings: list[str]  # which also stand below the run's table
    recipe: dict[str, Any]  # what a checkpoint needs besides weights, to give a model that predicts
    frozen: list[str]  # the weights of a published model that never change
    notes: list[str] = field(default_factory=list)  # for the person who starts the run
    arguments: Callable[[Tensor], Any] = lambda inputs: inputs  # from a batch to the model's input
    streams: PartStreams | None = None  # if the model is cut into parts, and draws
    stage: Stage | None = None  # in a pipeline

    @functools.cached_property
    def step_bytes(self) -> int:
        """The most that one step holds, with the weights; or a rough figure if its pass fails."""
        try:
            return self.cost.step_bytes
        except Exception:  # if the pass itself is at fault, the first step will say so
            return round(self.own_bytes)

    @property
    def is_untrained(self) -> bool:
        return is_untrained(self.recipe["config"])

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if not self.bf16:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16)

    def stateful(self) -> dict[str, Any]:
        named = {"model": self.model, "rule": self.rule, "optimizer": self.optimizer}
        return named | ({"kfac": self.kfac} if self.kfac else {})

    def wiring(self) -> list[dict[str, str]]:
        wires = [dataclasses.asdict(wire) for wire in self.rule.wiring]
        if self.is_untrained:
            return [wire | {"signal": "untrained"} for wire in wires]
        if self.kfac:
            blocks = self.kfac.structure.items()
            for wire in wires:
                own = (v for k, v in blocks if wire["layer"] in _owners_of(k))
                wire["kfac"] = "; ".join(dict.fromkeys(own))
        return wires


def assemble(settings: Settings, data: Data, device: torch.device) -> Assembly:
    """Builds the parts in their order, each once the estimate has found room for it."""
    published = look_up(settings.plain["model"])
    settings = settled(settings, data)
    destination = device
    if settings.is_pipeline:  # only this rank's stage goes to the device
        require_settings_suit_pipeline(settings)
        device = torch.device("cpu")
    start = StartingPoint.of(settings)
    data, notes = start.prepared(data, settings) if start else (data, [])
    task = choose_task(settings, data, device)
    recipe = recipe_of(settings, data, start, published)
    estimate = Estimate(settings, data, task, device)

    estimate.before_building(recipe)
    splits = data.split(settings.seed, device)
    notes += splits.notes
    model = build_model(settings, recipe, published, on_gpu=destination.type == "cuda")
    give_logits(model, settings, data.outputs)
    if start:
        notes += start.load_into(model, settings, data)
    recipe["adapters"], about_adapters = add_adapters(model, settings, data, published, start)
    notes += about_adapters
    task.doubts = doubts_about(data, settings)
    notes += task.doubts
    example = _example(splits.train, data)
    model.to(device).train()

    estimate.before_attaching(model, example, splits.train)
    rule = attach_rule(settings, model, example, task)
    rule.set_epoch(0)
    require_suitable(rule, task, settings)
    if published and published.weights:
        _keep_published_statistics(model)
    output_shape = rule.plan.flow.output_shape
    if data.task == "regression" and output_shape:
        splits = splits.changed(amounts=output_shape[1:])
    if data.padded and can_trim(settings, rule, splits.train):
        splits = splits.changed(trims=True)
        if destination.type == "cpu":  # a GPU would have to wait for the number of rows
            skip_padding_in_layers(rule, splits.train)
    recipe["own_prediction"] = rule.traits.has_own_prediction
    if start and settings.only_rescores and rule.traits.has_own_prediction:
        load_scored_state(rule, start.checkpoint)

    estimate.before_reserving(rule, splits.train)
    rule.state.reserve(len(splits.train))

    kfac = build_kfac(settings, rule, task)
    optimizer = build_optimizer(settings, rule, device)
    notes += check_decay(rule, optimizer, settings)
    in_place = steps_in_place(settings, rule)
    cost = StepCost(
        settings, rule, task, splits.train, estimate.activations, kfac, optimizer, in_place, device
    )
    if not settings.is_pipeline:
        estimate.before_counting(cost)
        cost = choose_when_to_update(settings, cost)
        estimate.before_training(cost, splits)
    parts = Assembly(
        model,
        rule,
        kfac,
        optimizer,
        in_place,
        _build_schedule(settings),
        task,
        splits,
        build_augmentation(settings, data),
        device,
        bf16=settings.precision == "bf16",
        tf32=settings.precision == "tf32",
        activations=estimate.activations,
        cost=cost,
        own_bytes=estimate.own_bytes,
        spare_bytes=estimate.budget.spare,
        recipe=recipe,
        frozen=frozen_weights(model) if published or recipe["adapters"] else [],
        notes=notes,
        warnings=_about_low_rate(settings, model) if published and published.weights else [],
    )
    if settings.is_pipeline:
        divide(parts, settings, example, estimate)
        move_stage(parts, settings, data, destination)
    elif needs_part_streams(rule, task, splits.train):
        parts.streams = PartStreams(rule, [tap.port for tap in rule.plan.taps], settings.seed)
    return parts


def _about_low_rate(settings: Settings, model: nn.Module) -> list[str]:
    """Without it, a reader would credit the rule with what the output layer has learned."""
    if settings.lr_source != "borrowed" or not spoils_pretrained(settings.plain["mode"]):
        return []
    output = heads.output_layers(model).values()
    learns = any(weight.requires_grad for layer in output for weight in layer.parameters())
    score = "the score of shallow" if learns else "the untrained score, as LoRA freezes the rest"
    return [
        "The default rate hardly moves pretrained layers, since this rule can spoil "
        f"them. So expect {score}. lr=search tries other rates."
    ]


def _owners_of(name: str) -> tuple[str, ...]:
    """The rows of the wiring that a layer, a parameter or an adapter's factor may belong to."""
    return name, name.rpartition(".")[0], name.partition(".lora_")[0]


def _keep_published_statistics(model: nn.Module) -> None:
    """Pretrained features are far worse under a small batch's statistics than under their own."""
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            module.register_forward_pre_hook(lambda norm, _: setattr(norm, "training", False))


def _example(train: Split, data: Data) -> Tensor:
    """Batch and time are told apart by their lengths."""
    samples = 4 if data.per_position and data.input_shape[0] == 3 else 3
    return train.head(samples)[0]


def _build_schedule(settings: Settings) -> Callable[[float], float]:
    spec = settings.plain["scheduler"]
    factor = instantiate.locate("scheduler", spec)
    options = instantiate.accepted(factor, epochs=settings.epochs) | instantiate.options_of(spec)
    instantiate.call("scheduler", factor, 0.0, **options)
    return functools.partial(factor, **options)
