"""Putting a model, its rule, its optimizer and its data together from a config."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.config import instantiate
from fa_runner.data.splits import Data, Splits
from fa_runner.data.transforms import Augmentation
from fa_runner.errors import SetupError
from fa_runner.hooks.attach import attach
from fa_runner.hooks.attached import AttachedRule
from fa_runner.kfac.preconditioner import KFAC
from fa_runner.streams import seed_global_streams
from fa_runner.training import datasets
from fa_runner.training.layout import choose_layout
from fa_runner.training.losses import LOSSES, Loss

Config = Mapping[str, Any]


@dataclass
class Assembly:
    model: nn.Module
    rule: AttachedRule
    kfac: KFAC | None
    optimizer: torch.optim.Optimizer
    schedule: Callable[[float], float]
    loss: Loss
    splits: Splits
    augmentation: Augmentation
    device: torch.device


def assemble(config: Config, data: Data, device: torch.device) -> Assembly:
    loss = loss_name(config, data)
    splits = data.split(config["val_fraction"], config["seed"], device)
    model = build_model(config, data.input_shape, data.outputs).to(device).train()
    rule = _attach_rule(config, model, splits.train.head(3)[0], loss)
    _require_output_shape(rule, data.outputs)
    scheduler = config["scheduler"]
    schedule = functools.partial(
        instantiate.locate("scheduler", scheduler), **instantiate.options_of(scheduler)
    )
    instantiate.call("scheduler", schedule.func, 0.0, **schedule.keywords)
    return Assembly(
        model,
        rule,
        _build_kfac(config, rule, loss),
        _build_optimizer(config, rule, device),
        schedule,
        LOSSES[loss],
        splits,
        datasets.augmentation(config, data),
        device,
    )


def loss_name(config: Config, data: Data) -> str:
    if config["loss"] == "ce" and not data.classes:
        raise SetupError("loss=ce needs classes, and this data has real targets. Use loss=mse.")
    if config["loss"] == "bce" and not data.targets_are_probabilities:
        raise SetupError("loss=bce needs classes, or targets from 0 to 1. Use loss=mse.")
    return config["loss"] if config["loss"] != "auto" else "ce" if data.classes else "mse"


def build_model(config: Config, input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    build = instantiate.locate("model", config["model"])

    def built() -> Any:
        sizes = instantiate.accepted(build, input_shape=input_shape, outputs=outputs)
        return instantiate.call("model", build, **(sizes | instantiate.options_of(config["model"])))

    count = 0
    # Counted with no memory behind it. A model that cannot be built so is not limited.
    with contextlib.suppress(Exception), torch.device("meta"):
        count = sum(parameter.numel() for parameter in built().parameters())
    if count > config["limits"]["parameters"]:
        raise SetupError(
            f"The model has {count:,} parameters. Make it smaller, or raise limits.parameters "
            f"from {config['limits']['parameters']:,.0f}."
        )
    seed_global_streams(config["seed"], "weights")
    model = built()
    if not isinstance(model, nn.Module):
        raise SetupError(f"model._target_ gave a {type(model).__name__}, not an nn.Module.")
    is_ours = str(config["model"]["_target_"]).startswith("fa_runner.")
    choose_layout(model, may_call_view=not is_ours)
    return model


def _attach_rule(config: Config, model: nn.Module, example: Tensor, loss: str) -> AttachedRule:
    mode = instantiate.locate("mode", config["mode"])
    options = instantiate.accepted(mode, loss=loss) | instantiate.options_of(config["mode"])
    if options["seed"] is None:
        options["seed"] = config["seed"]
    return attach(model, mode, example=example, **options)  # type: ignore[arg-type]


def _require_output_shape(rule: AttachedRule, outputs: int) -> None:
    shape = rule.plan.flow.output_shape
    if shape is None or shape[1:] != (outputs,):
        given = "no single tensor" if shape is None else f"the shape {shape}"
        raise SetupError(f"The model gives {given}, but the data needs (batch, {outputs}).")


def _build_kfac(config: Config, rule: AttachedRule, loss: str) -> KFAC | None:
    spec = config["preconditioner"]
    if not spec.get("_target_"):
        return None
    build = instantiate.locate("preconditioner", spec)
    given = instantiate.accepted(build, loss=loss, seed=config["seed"])
    return instantiate.call("preconditioner", build, rule, **(given | instantiate.options_of(spec)))


def _build_optimizer(
    config: Config, rule: AttachedRule, device: torch.device
) -> torch.optim.Optimizer:
    trained: list[Tensor] = [p for p in rule.model.parameters() if p.requires_grad]
    if not trained:
        raise SetupError("Every parameter is frozen, so there is nothing to train.")
    trained += rule.parameters()
    hidden = {ly.weight for ly in rule.plan.layers if ly.name not in rule.plan.output_layers}
    # A Kolen-Pollack matrix has to be treated exactly as its weight is.
    hidden |= {f.matrix for f in rule.circuit.links if f.layer and f.layer.weight in hidden}
    build = instantiate.locate("optimizer", config["optimizer"])
    groups: list[dict[str, Any]] = [{"params": trained}]
    if getattr(build, "orthogonalizes", False):
        groups = [
            {"params": [p for p in trained if (p in hidden) == it], "orthogonalize": it}
            for it in (True, False)
        ]
    fused = instantiate.accepted(build, fused=True) if device.type in ("cpu", "cuda") else {}
    options = fused | instantiate.options_of(config["optimizer"])
    try:
        return instantiate.call("optimizer", build, groups, lr=config["lr"], **options)
    except ValueError as error:
        raise SetupError(f"optimizer={config['optimizer']['name']}: {error}") from error
