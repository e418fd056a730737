"""The feedback matrices and the paths that a plan calls for."""

from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.hooks.direct import DirectPath
from fa_runner.hooks.layerwise import Cut, LayerwisePath
from fa_runner.hooks.passes import PassState
from fa_runner.layers.base import Layer
from fa_runner.planning.plan import Plan
from fa_runner.planning.taps import Tap
from fa_runner.rules.base import LayerwiseRule, Rule
from fa_runner.rules.feedback import Feedback


class Circuit:
    def __init__(self, model: nn.Module, plan: Plan, state: PassState, seed: int) -> None:
        self._reference = next(p for p in model.parameters() if p.is_floating_point())
        self._seed = seed
        self.feedback: dict[str, Feedback] = {}
        self.direct: list[DirectPath] = []
        self.layerwise: list[LayerwisePath] = []
        self.cuts: list[Cut] = []
        self._owners: list[LayerwisePath] = []  # one path for each weight, however often shared

        for rule in dict.fromkeys(plan.taps.values()):
            assert plan.readout is not None
            taps = [tap for tap in plan.taps if plan.taps[tap] is rule]
            for tap in taps:
                like = self._tap_matrix(tap, plan.readout.outputs)
                self.feedback[tap.name] = self._draw(tap.name, like, rule, None)
            self.direct.append(DirectPath(rule, taps, self.feedback, plan.readout, state))

        passing = plan.passing_layers()
        only_freezing = all(rule.freezes for rule in plan.assignment.rules())
        for layer in plan.layers:
            assigned, passed_by = plan.assignment[layer.name], plan.assignment.passing(layer.name)
            if assigned is not passed_by and (only_freezing or layer not in passing):
                self.cuts.append(Cut(layer, state))
            elif isinstance(passed_by, LayerwiseRule):
                self._add_layerwise(layer, passed_by, state)
        self.links = list(dict.fromkeys(self.feedback.values()))

    def install(self, model: nn.Module) -> list[Any]:
        # Taps first: a tap on a layer's input has to see the tensor before the layer detaches it.
        handles = [handle for path in self.direct for handle in path.install(model)]
        return handles + [h for path in (*self.cuts, *self.layerwise) for h in path.install()]

    def begin_pass(self) -> None:
        self.follow_model()
        for owner in self._owners:
            owner.refresh()
        for path in self.direct:
            path.begin()

    def follow_model(self) -> None:
        for link in self.links:
            link.follow(link.layer.weight if link.layer else self._reference)

    def _add_layerwise(self, layer: Layer, rule: LayerwiseRule, state: PassState) -> None:
        name = f"{layer.name}.weight" if layer.name in self.feedback else layer.name
        owner = next(
            (p for p in self._owners if p.layer.weight is layer.weight and p.rule is rule), None
        )
        link = owner.feedback if owner else self._draw(name, layer.weight.detach(), rule, layer)
        self.feedback[name] = link
        self.layerwise.append(LayerwisePath(layer, state, rule, link))
        if not owner:
            self._owners.append(self.layerwise[-1])
            rule.prepare(link.matrix.detach(), layer.weight.detach(), link)
            link.matrix.data.copy_(link.effective())

    def _tap_matrix(self, tap: Tap, outputs: int) -> Tensor:
        like = self._reference.new_empty(outputs, *tap.units)
        if tap.port.channels_last and not tap.sequence:
            return like.contiguous(memory_format=torch.channels_last)
        return like

    def _draw(self, name: str, like: Tensor, rule: Rule, layer: Layer | None) -> Feedback:
        return Feedback(
            name,
            like,
            rule.distribution,
            rule.limits,
            seed=self._seed,
            layer=layer,
            learned=rule.learns_feedback,
        )
