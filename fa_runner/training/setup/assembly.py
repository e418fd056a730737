"""Putting a model, its rule, its optimizer and its data together from the settings."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.config import instantiate
from fa_runner.config.settings import Settings
from fa_runner.cost import count_cost, distinct_batch_size
from fa_runner.data.splits import Data, Split, Splits
from fa_runner.data.transforms import Augmentation
from fa_runner.errors import SetupError
from fa_runner.hooks.attach import attach
from fa_runner.hooks.attached import AttachedRule
from fa_runner.hooks.loss.reader import StandardLoss
from fa_runner.kfac.preconditioner import KFAC
from fa_runner.models.published import Published, look_up
from fa_runner.ranks import world_size
from fa_runner.streams import global_streams_restored
from fa_runner.training.setup import memory
from fa_runner.training.setup.data import build_augmentation, settled
from fa_runner.training.setup.init_from import StartingPoint, load_scored_state
from fa_runner.training.setup.lineage import doubts_about
from fa_runner.training.setup.model import (
    build_model,
    build_optimizer,
    give_logits,
    weightless_model,
)
from fa_runner.training.tasks import Classification, Task, choose_task

_ACTIVATIONS = "the activations of batch_size samples"
# Angles hold backprop's graph and two δ for each layer, and the limit knows nothing of the process.
_ANGLES_OVER_BACKPROP = 6


@dataclass
class Assembly:
    model: nn.Module
    rule: AttachedRule
    kfac: KFAC | None
    optimizer: torch.optim.Optimizer
    schedule: Callable[[float], float]
    task: Task
    splits: Splits
    augmentation: Augmentation
    device: torch.device
    bf16: bool
    activations: memory.Activations
    own_bytes: float  # all that it needs but the data
    spare_bytes: float
    room_for_angles: float  # in samples
    recipe: dict[str, Any]  # what a checkpoint needs besides weights, to give a model that predicts
    frozen: list[str]  # the weights of a published model that never change
    notes: list[str] = field(default_factory=list)  # for the person who starts the run
    arguments: Callable[[Tensor], Any] = lambda inputs: inputs  # from a batch to the model's input

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if not self.bf16:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16)

    def stateful(self) -> dict[str, Any]:
        named = {"model": self.model, "rule": self.rule, "optimizer": self.optimizer}
        return named | ({"kfac": self.kfac} if self.kfac else {})

    def wiring(self) -> list[dict[str, str]]:
        wires = [dataclasses.asdict(wire) for wire in self.rule.wiring]
        if self.kfac:
            blocks = self.kfac.structure.items()
            for wire in wires:
                own = (v for k, v in blocks if wire["layer"] in (k, k.rpartition(".")[0]))
                wire["kfac"] = "; ".join(dict.fromkeys(own))
        return wires


def assemble(settings: Settings, data: Data, device: torch.device) -> Assembly:
    settings, published = settled(settings, data), look_up(settings.plain["model"])
    start, budget = StartingPoint.of(settings), memory.Budget(settings)
    data, notes = start.prepared(data, settings) if start else (data, [])
    task, recipe = choose_task(settings, data, device), _recipe(settings, data, start, published)
    if not budget.is_a_gpus:  # what does not fit there stays on the host
        budget.count("the data", data.held_bytes)
    weightless = weightless_model(settings, recipe)
    weights = memory.bytes_of(weightless.parameters()) if weightless else 0
    budget.count("the weights, with gradients and the optimizer's state", 4 * weights)

    splits = data.split(settings.seed, device)
    model = build_model(settings, recipe, published, on_gpu=device.type == "cuda")
    give_logits(model, settings, data.outputs)
    notes += splits.notes + (start.load_into(model, settings, data) if start else [])
    task.doubts = doubts_about(data, settings)
    notes += task.doubts
    # Batch and time are told apart by their lengths.
    example = splits.train.head(4 if data.per_position and data.input_shape[0] == 3 else 3)[0]
    model.to(device).train()
    activations = memory.measure_activations(model, example)
    # No rule holds less than its largest activation. The rest is counted once it is attached.
    batch_size = min(settings.batch_size, len(splits.train))
    budget.count(_ACTIVATIONS, batch_size * activations.largest)
    # If a matrix from the output to every unit might not fit, first see what the rule would draw.
    if weightless and 5 * (weights + data.outputs * activations.total) > budget.spare:
        budget.count("the feedback", _rehearsed_feedback(settings, weightless, example, task))

    rule = attach_rule(settings, model, example, task)
    rule.set_epoch(0)
    if published and published.weights:
        _keep_published_statistics(model)
    recipe["own_prediction"] = rule.has_own_prediction
    task.require_output(rule.output_shape)
    _require_suitable(rule, task, settings)
    if data.task == "regression" and rule.output_shape:
        splits = splits.with_amounts(rule.output_shape[1:])
    if start and not settings.epochs and rule.has_own_prediction:
        load_scored_state(rule, start.checkpoint)
    budget.count("the feedback", memory.feedback_bytes(rule))
    for what, size in rule.working_memory(len(splits.train)).items():
        budget.count(what, size)
    rule.reserve(len(splits.train))
    if task.own_metric:
        held_out = max(len(splits.test), len(splits.val or ()))
        budget.count("the outputs that metric gets", 8 * held_out * math.prod(task.shapes[0]))
    held = activations.total
    if batch_size * (held - activations.largest) > budget.spare:
        cost = count_on(rule, task, splits.train, len(example), device)
        held = min(held, cost["activation_bytes"])
    spare_for_angles = budget.spare + batch_size * activations.largest - 3 * weights
    budget.count(_ACTIVATIONS, batch_size * held)
    kfac = _build_kfac(settings, rule, task)
    optimizer = build_optimizer(settings, rule, device)
    if rule.twins() and not optimizer.defaults.get("weight_decay"):
        if settings.mode.name != "KP":  # whose own default is a decay, so that 0 was typed
            raise SetupError(
                "KP's feedback approaches the weights only through their decay. Set "
                "optimizer.weight_decay, as in optimizer=adamw optimizer.weight_decay=1."
            )
        notes.append("KP's feedback cannot approach the weights: optimizer.weight_decay is 0.")
    return Assembly(
        model,
        rule,
        kfac,
        optimizer,
        _build_schedule(settings),
        task,
        splits,
        build_augmentation(settings, data),
        device,
        bf16=settings.precision == "bf16",
        activations=activations,
        own_bytes=budget.total_but("the data"),
        spare_bytes=budget.spare,
        room_for_angles=spare_for_angles / (_ANGLES_OVER_BACKPROP * activations.total),
        recipe=recipe,
        frozen=_frozen_weights(model) if published else [],
        notes=notes,
    )


def _keep_published_statistics(model: nn.Module) -> None:
    """Pretrained features are far worse under a small batch's statistics than under their own."""
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            module.register_forward_pre_hook(lambda norm, _: setattr(norm, "training", False))


def _frozen_weights(model: nn.Module) -> list[str]:
    named = model.named_parameters(remove_duplicate=False)
    return [name for name, weight in named if not weight.requires_grad]


def count_on(
    rule: AttachedRule, task: Task, train: Split, samples: int, device: torch.device
) -> dict[str, Any]:
    """The cost of a pass on about so many samples."""
    samples = distinct_batch_size(rule, min(samples, len(train)), len(train))
    indices = torch.arange(samples)
    with global_streams_restored(device):
        x, y = next(train.batches([indices]))
        step = functools.partial(rule.backward, task.loss, x, y, indices, mask=task.mask(x, y))
        return count_cost(rule, step, samples)


def _require_suitable(rule: AttachedRule, task: Task, settings: Settings) -> None:
    if rule.needs_labels and not isinstance(task, Classification):
        raise SetupError(
            f"{rule.name} tells classes apart, and the task '{task.name}' has no one class a row."
        )
    if rule.freezes_after and 0 < settings.epochs <= rule.freezes_after:
        raise SetupError(
            f"Under {rule.name} the output layer learns only after epoch {rule.freezes_after}, so "
            f"epochs must be above that, not {settings.epochs}."
        )


def _recipe(
    settings: Settings, data: Data, start: StartingPoint | None, published: Published | None
) -> dict[str, Any]:
    described = ("input_shape", "outputs", "classes", "vocabulary", "target_shape", "task")
    holdout = dataclasses.asdict(data.holdout) | {"seed": data.split_seed(settings.seed)}
    del holdout["subset"]
    return {
        "config": settings.plain,
        **{key: getattr(data, key) for key in (*described, "encoding", "stored_as", "fingerprint")},
        "per_position": data.per_position,
        "padded": data.padded,
        "blueprint": published and published.blueprint,
        "holdout": holdout,
        "split": data.split_digest,
        "trained_on": data.trace(settings.seed) if settings.epochs else None,
        "lineage": list(data.lineage),
        "origin": start.origin if start else None,
        **data.scaling.for_checkpoint(),
    }


def _rehearsed_feedback(settings: Settings, model: nn.Module, example: Tensor, task: Task) -> int:
    """The feedback's size, from attaching to a model without memory. 0 if that cannot run."""
    with contextlib.suppress(Exception), global_streams_restored(example.device):
        with memory.NothingAllocated():
            rule = attach_rule(settings, model, example.to("meta"), task)
        size = memory.feedback_bytes(rule)
        rule.remove()
        return size
    return 0


def attach_rule(settings: Settings, model: nn.Module, example: Tensor, task: Task) -> AttachedRule:
    spec = settings.plain["mode"]
    mode = instantiate.locate("mode", spec)
    options = instantiate.accepted(mode, **_loss_name(task)) | instantiate.options_of(spec)
    options["seed"] = settings.seed if settings.mode.seed is None else settings.mode.seed
    if is_automatic := options.get("update_in_forward") == "auto":
        options["update_in_forward"] = False
    rule = attach(model, mode, example=example, **options)  # type: ignore[arg-type]
    # K-FAC needs the graph, and the others would be slower or would have to guess the loss.
    needs_graph = settings.plain["preconditioner"].get("_target_") or task.own_loss
    if is_automatic and not (needs_graph or settings.compile or world_size() > 1):
        rule.update_in_forward_where_possible()
    rule.serve_runner(None if task.own_loss else StandardLoss(task.loss_name, task.smoothing))
    return rule


def _loss_name(task: Task) -> dict[str, str]:
    """A user's own loss is read from each pass."""
    return {} if task.own_loss else {"loss": task.loss_name}


def _build_schedule(settings: Settings) -> Callable[[float], float]:
    spec = settings.plain["scheduler"]
    factor = instantiate.locate("scheduler", spec)
    options = instantiate.accepted(factor, epochs=settings.epochs) | instantiate.options_of(spec)
    instantiate.call("scheduler", factor, 0.0, **options)
    return functools.partial(factor, **options)


def _build_kfac(settings: Settings, rule: AttachedRule, task: Task) -> KFAC | None:
    spec = settings.plain["preconditioner"]
    if not spec.get("_target_"):
        return None
    build = instantiate.locate("preconditioner", spec)
    given = instantiate.accepted(build, **_loss_name(task), seed=settings.seed)
    return instantiate.call("preconditioner", build, rule, **(given | instantiate.options_of(spec)))
