"""Cutting an assembled model into the stages of a pipeline, if its rule and settings allow that."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fa_runner.cost import PassCost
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
from fa_runner.training.pipeline.link import MOST_UNDER_WAY
from fa_runner.training.setup.memory import bytes_of
from fa_runner.training.setup.model import optimizer_for
from fa_runner.training.setup.step_cost import StepCost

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


def counted_without_gradients(cost: StepCost) -> PassCost:
    """The whole model's pass. Each gradient shrinks to its sum at once, so they never pile up."""

    def shrunk(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.is_sparse:
            return None
        return gradient.sum().expand_as(gradient)

    with ExitStack() as hooks:
        for weight in (*cost.rule.model.parameters(), *cost.rule.parameters()):
            if weight.requires_grad:
                hooks.enter_context(weight.register_hook(shrunk))
        return cost.counted


def require_no_waiting(rule: AttachedRule, waits_for: str) -> None:
    longest = waits_for.partition(",")[0]
    if longest in _WAITS and not rule.traits.is_backprop:
        raise SetupError(
            f"{rule.name} waits for {_WAITS[longest]}, so it cannot run in a pipeline. That serves "
            "BP, and rules that wait for nothing, such as DRTP, local and AugLocal."
        )


def cuts_for(rule: AttachedRule, settings: Settings) -> list[Port]:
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


def stages_of(rule: AttachedRule, cuts: list[Port], example: Tensor) -> list[Stage]:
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
    return [rule.new_stage(division, share) for share in ranges]


@dataclass
class StageCost(StepCost):
    """The bytes are those of this rank. The rest is as for the `whole` model."""

    stage: Stage = field(kw_only=True)
    whole: PassCost = field(kw_only=True)

    @classmethod
    def of(cls, cost: StepCost, whole: PassCost, stage: Stage) -> "StageCost":
        fields = {it.name: getattr(cost, it.name) for it in dataclasses.fields(cost)}
        return cls(**fields, stage=stage, whole=whole)

    def as_result(self) -> dict[str, Any]:
        return super().as_result() | {
            "flops": self.whole.flops,
            "activation_bytes": self.activation_bytes // self.batch_size,
            "waits_for": self.whole.waits_for,
        }

    @property
    def gradient_bytes(self) -> int:
        trained = (it for it in self.rule.model.parameters() if it.requires_grad)
        return bytes_of(it for it in trained if it not in self.stage.untrained)

    @property
    def activation_bytes(self) -> int:
        """With the messages that wait on either side."""
        incoming, outgoing = (self.batch_size * size for size in self._message_bytes)
        if self._is_backprop:
            return self._samples_at_once * self.counted.activation_bytes + incoming + outgoing
        return super().activation_bytes + incoming + MOST_UNDER_WAY * outgoing

    @property
    def _peak_bytes(self) -> int:
        if self._is_backprop:  # the gradients of earlier micro-batches are there throughout
            return bytes_of(self.counted.reached) + self.activation_bytes
        return super()._peak_bytes + self.activation_bytes - super().activation_bytes

    @property
    def _is_backprop(self) -> bool:
        return self.rule.traits.is_backprop

    @property
    def _samples_at_once(self) -> int:
        count = self.settings.micro_batches if self._is_backprop else None
        return -(-self.batch_size // (count or 1))

    @functools.cached_property
    def _message_bytes(self) -> tuple[int, int]:
        """For one sample: what the stage receives, and what it sends."""
        received: list[Tensor] = []
        with self.stage.exchanging(functools.partial(_imagined, received)) as sent:
            self._rehearse(super()._pass_on(2))
        return bytes_of(received) // 2, bytes_of(sent) // 2

    def _pass_on(self, samples: int) -> Callable[[], object]:
        plain = super()._pass_on(samples)

        def train() -> None:
            with self.stage.exchanging(functools.partial(_imagined, [])):
                plain()

        self._rehearse(train)  # the first pass with a shape still computes the lower stages
        return functools.partial(self._micro_batches, samples) if self._is_backprop else train

    def _rehearse(self, train: Callable[[], object]) -> None:
        trained: list[Tensor] = [it for it in self.rule.model.parameters() if it.requires_grad]
        with self.rule.passes.probing(trained):
            train()

    def _micro_batches(self, samples: int) -> None:
        """Under 1F1B a rank has one under way for itself, and one for each rank above it."""
        x, y = self._batch(self._longest(samples))
        stage = self.stage

        def receive(like: Tensor) -> Tensor:
            return torch.zeros_like(like).requires_grad_().clone()

        def forward(inputs: Tensor) -> Tensor:
            output = stage(inputs)
            end = self.task.loss(output, y) if stage.is_last else sent[-1].sum()
            return end if end.requires_grad else end.requires_grad_()

        with self._autocast(), stage.exchanging(receive) as sent:
            for _ in range(world_size() - rank() - 1):
                forward(x)
            self.rule.backward(lambda end, _: end, x, y, through=forward)


def _imagined(received: list[Tensor], like: Tensor) -> Tensor:
    received.append(torch.zeros_like(like))
    return received[-1]
