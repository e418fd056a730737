"""Keeping the activities of the passes that a rule makes itself, and letting it change them."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_runner.graph.ports import hook_output, hook_port
from fa_runner.hooks.gates import gate
from fa_runner.hooks.heads import HeadPath
from fa_runner.hooks.padding import real_rows
from fa_runner.layers.base import Layer
from fa_runner.planning.layer_taps import LayerTap, layer_tap
from fa_runner.rules.pass_rule import AtTap


class Entry(NamedTuple):
    """Where a signal for an activity enters the graph."""

    tensor: Tensor
    real: Tensor | None = None  # which parts of it are no padding
    layer: Layer | None = None  # None at a tap


class Recorder:
    def __init__(self, path: HeadPath) -> None:
        self._path, self._model = path, path.board.model
        self.start(None, on=False)

    def start(self, at_tap: AtTap | None, on: bool = True) -> None:
        self._on, self._at_tap = on, at_tap
        self.logits: Tensor | None = None
        self.activities: dict[str, Tensor] = {}
        self.entries: dict[str, Entry] = {}

    def install_before(self) -> list[Any]:
        path, plan = self._path, self._path.board.plan
        handles = [hook_port(self._model, t.port, partial(self._keep, t.name)) for t in path.taps]
        for layer in plan.flow.called if path.rule.per_layer else ():
            if layer.name not in plan.output_layers and plan.assignment[layer.name] is path.rule:
                handles += self._hook_layer(layer_tap(plan.flow, layer))
        return handles

    def install_after(self) -> list[Any]:
        taps, last = self._path.taps, self._model.get_submodule(self._path.readout.module)
        handles = [hook_port(self._model, t.port, partial(self._change, t.name)) for t in taps]
        return [*handles, hook_output(last, self._keep_logits)]

    def _hook_layer(self, tap: LayerTap) -> list[Any]:
        return [
            hook_port(self._model, port, partial(change, tap))
            if port
            else hook_output(tap.layer.module, partial(change, tap))
            for port, change in ((tap.entry, self._enter), (tap.reading, self._read))
        ]

    def _keep(self, name: str, activity: Tensor) -> Tensor:
        if self._on:
            self.activities[name], self.entries[name] = activity, Entry(activity)
        return activity

    def _change(self, name: str, activity: Tensor) -> Tensor:
        return self._at_tap(name, activity) if self._on and self._at_tap else activity

    def _keep_logits(self, logits: Tensor) -> Tensor:
        self.logits = logits if self._on else None
        return logits

    @torch.compiler.disable
    def _enter(self, tap: LayerTap, tensor: Tensor) -> Tensor:
        self._path.state.require_whole_model("Layer", tap.layer.name)
        if not self._on:
            return tensor
        real = real_rows(tap.layer, tensor, self._path.board)
        name, state = _next_key(tap.layer.name, self.entries), self._path.state
        self.entries[name] = Entry(tensor, real, tap.layer)
        if state.in_runner or not (state.active and tensor.requires_grad):
            return tensor.detach()
        state.gatekeeper.watch(name, gated := gate(tensor))  # so that a penalty gets through
        return gated

    def _read(self, tap: LayerTap, tensor: Tensor) -> Tensor:
        if not self._on:
            return tensor
        name = _next_key(tap.layer.name, self.activities)
        self.activities[name] = tensor.detach().clone()
        return self._change(name, tensor)


def _next_key(name: str, used: Mapping[str, Any]) -> str:
    """A layer that is called again, as in a recurrence, has an activity for each call."""
    return f"{name}#{len(used)}" if name in used else name
