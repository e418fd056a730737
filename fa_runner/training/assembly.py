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
from fa_runner.config.settings import Settings
from fa_runner.data.splits import Data, Splits
from fa_runner.data.transforms import Augmentation
from fa_runner.errors import SetupError
from fa_runner.hooks.attach import attach
from fa_runner.hooks.attached import AttachedRule
from fa_runner.kfac.preconditioner import KFAC
from fa_runner.streams import seed_global_streams
from fa_runner.training import datasets
from fa_runner.training.layout import choose_layout
from fa_runner.training.tasks import Task, choose_task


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
    recipe: dict[str, Any]  # what a checkpoint needs besides weights, to give a model that predicts
    notes: list[str] = field(default_factory=list)  # for the person who starts the run
    skipped: int = 0  # the model's first children, whose features the batches already hold

    def arguments(self, inputs: Tensor) -> Any:
        return (inputs, self.skipped) if self.skipped else inputs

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
    task = choose_task(settings, data)
    splits = data.split(settings.val_fraction, settings.seed, device)
    model = build_model(settings, data.input_shape, data.outputs).to(device).train()
    rule = _attach_rule(settings, model, splits.train.head(3)[0], task)
    task.require_output(rule.output_shape)
    return Assembly(
        model,
        rule,
        _build_kfac(settings, rule, task),
        _build_optimizer(settings, rule, device),
        _build_schedule(settings),
        task,
        splits,
        datasets.augmentation(settings, data),
        device,
        bf16=settings.precision == "bf16",
        recipe={
            "config": settings.plain,
            "input_shape": data.input_shape,
            "outputs": data.outputs,
            "classes": data.classes,
            "input_factor": data.scaling.factor,
            "input_offset": data.scaling.offset,
        },
    )


def build_model(settings: Settings, input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    spec, limit = settings.plain["model"], settings.limits.parameters
    build = instantiate.locate("model", spec)

    def built() -> Any:
        sizes = instantiate.accepted(build, input_shape=input_shape, outputs=outputs)
        return instantiate.call("model", build, **(sizes | instantiate.options_of(spec)))

    count = 0
    # Counted with no memory behind it. A model that cannot be built so is not limited.
    with contextlib.suppress(Exception), torch.device("meta"):
        count = sum(parameter.numel() for parameter in built().parameters())
    if count > limit:
        raise SetupError(
            f"The model has {count:,} parameters. Make it smaller, or raise limits.parameters "
            f"from {limit:,.0f}."
        )
    seed_global_streams(settings.seed, "weights")
    model = built()
    if not isinstance(model, nn.Module):
        raise SetupError(f"model._target_ gave a {type(model).__name__}, not an nn.Module.")
    choose_layout(model, may_call_view=not str(spec["_target_"]).startswith("fa_runner."))
    return model


def _attach_rule(settings: Settings, model: nn.Module, example: Tensor, task: Task) -> AttachedRule:
    spec = settings.plain["mode"]
    mode = instantiate.locate("mode", spec)
    options = instantiate.accepted(mode, loss=task.loss_name) | instantiate.options_of(spec)
    options["seed"] = settings.seed if settings.mode.seed is None else settings.mode.seed
    # A rule of a user's may name each option that the first release passed it, and no more.
    for name in ("share_feedback", "error_at"):
        if options.get(name) == type(settings.mode).model_fields[name].default:
            del options[name]
    return attach(model, mode, example=example, **options)  # type: ignore[arg-type]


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
    given = instantiate.accepted(build, loss=task.loss_name, seed=settings.seed)
    return instantiate.call("preconditioner", build, rule, **(given | instantiate.options_of(spec)))


def _build_optimizer(
    settings: Settings, rule: AttachedRule, device: torch.device
) -> torch.optim.Optimizer:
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
    fused = instantiate.accepted(build, fused=True) if device.type in ("cpu", "cuda") else {}
    options = fused | instantiate.options_of(spec)
    try:
        return instantiate.call("optimizer", build, groups, lr=settings.lr, **options)
    except ValueError as error:
        raise SetupError(f"optimizer={settings.optimizer.name}: {error}") from error
