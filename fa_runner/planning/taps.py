"""Taps: the places that receive a rule's signal, its layout there, and the cut behind each."""

import math
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor, nn

from fa_runner.graph.dataflow import Dataflow, Node, Port, downstream, is_passive, upstream
from fa_runner.layers.base import Layer


@dataclass(frozen=True)
class Tap:
    port: Port
    units: tuple[int, ...]  # B has the shape (outputs, *units)
    over_time: bool = False  # reached once per step; the steps are stacked as axis 1
    sequence: bool = False  # one B serves every position
    aligned: bool = False  # each position has an error of its own
    batch_axis: int = 0  # the tap's axis that matches the error's first
    flattened: bool = False  # each step has a conv map, which becomes one row of units
    name: str = field(init=False)
    width: int = field(init=False)

    def __post_init__(self) -> None:
        """Every pass reads these several times."""
        vars(self).update(name=self.port.name, width=math.prod(self.units))

    def joined(self, visits: list[Tensor]) -> Tensor:
        """The tapped tensor, from all that a pass has brought here."""
        if not self.over_time:
            return visits[-1]
        steps = torch.stack(visits, 1)
        return steps.flatten(2) if self.flattened else steps

    def fold(self, vector: Tensor) -> Tensor:
        """Sums the vector over the output's positions, if the tap does not have them."""
        return vector if self.aligned or vector.ndim == 2 else vector.flatten(1, -2).sum(1)

    def project(self, vector: Tensor, matrix: Tensor, shape: torch.Size) -> Tensor:
        """vector · B, in the tapped tensor's shape."""
        if len(shape) == 2:
            return vector @ matrix
        if self.port.channels_last and not self.sequence:
            # Same numbers; the backward kernels are far slower on mixed layouts.
            matrix = matrix.movedim(1, -1)
            return (vector @ matrix.flatten(1)).unflatten(1, matrix.shape[1:]).movedim(-1, 1)
        signal = vector @ matrix.flatten(1)
        if not self.sequence:
            return signal.view(shape)
        if not self.aligned:
            signal = signal.view(len(signal), *[1] * (len(shape) - 2), -1)
        return signal.movedim(0, self.batch_axis).expand(shape)

    def correlate(self, vector: Tensor, activity: Tensor) -> Tensor:
        """vectorᵀ · activity, in B's shape."""
        if self.sequence:
            activity = self.fold(activity.movedim(self.batch_axis, 0))
        rows = vector.flatten(0, -2)
        return (rows.T @ activity.reshape(len(rows), -1).to(rows.dtype)).view(-1, *self.units)

    def check(self, activity: Tensor) -> None:
        units = tuple(activity.shape)[-1 if self.sequence else 1 :]
        if self.flattened:
            units = (math.prod(activity.shape[1:]),)
        if units != self.units:
            raise RuntimeError(
                f"Tap '{self.name}' has the shape {tuple(activity.shape)}, but its feedback was "
                f"made for {self.units} units. Keep to the input size of the example."
            )


@dataclass(frozen=True)
class LayerTap:
    """Where a per-layer rule reads h and where its δ enters. None is the layer's own output."""

    layer: Layer
    entry: Port | None = None  # before the activation, so that no factor f′ applies
    reading: Port | None = None  # after the activation and any dropout


def layer_tap(flow: Dataflow, layer: Layer) -> LayerTap:
    """Finds both places. Only a pooling may lie between the layer and `entry`."""
    calls = [node for node in flow.nodes if node.layer is layer]
    found = LayerTap(layer)
    stretches = (
        groupby(_way_to_next_weight(calls[0]), lambda node: node.shape) if len(calls) == 1 else ()
    )
    for _, stretch in stretches:
        first, *nodes = stretch
        ports = [n.port for n in nodes if n.port and flow.stands_alone(n)]
        activates = any(not is_passive(node.operation, len(node.inputs)) for node in nodes)
        if ports and (first.layer or activates):
            found = LayerTap(layer, None if first.layer else ports[0], ports[-1])
        if activates:
            break
    return found


def _way_to_next_weight(node: Node) -> list[Node]:
    chain = [node]
    while len(node.users) == 1 and not node.users[0].weighted:
        chain.append(node := node.users[0])
    return chain


@dataclass(frozen=True)
class TapCut:
    """Where the true gradient stops behind a tap, and whose code could see that tensor."""

    module: nn.Module | None  # the last whose input is the only way on from the tap
    untouched: bool  # no operation, which might work in place, lies between the two
    sealed: bool  # that module is a layer, whose code takes no penalty
    kept: bool  # in the dry run, the model used a tensor behind the cut for more than its logits
    receivers: tuple[nn.Module, ...]  # the modules whose hooks see such a tensor
    blocks: tuple[frozenset[Layer], ...]  # the layers before the tap, and those after it


def cut_behind(tap: Tap, model: nn.Module, flow: Dataflow, tapped: set[Node]) -> TapCut:
    visits = flow.visits(tap.name)
    chain = visits[:1] if tap.over_time else _chain_from(visits[0], flow)
    ends = [
        n for n in chain[1:] if n.port and n.port.at_input and len(flow.visits(n.port.name)) == 1
    ]
    cut = ends[-1] if ends else visits[0] if tap.port.at_input else None
    module = model.get_submodule(cut.port.module) if cut and cut.port else None
    behind = _without_weights([cut] if cut in ends and cut else visits, flow)
    ports = [node.port for node in behind if node.port and not node.port.call]
    around = (walk(visits, tapped.__contains__) for walk in (upstream, downstream))
    return TapCut(
        module,
        untouched=cut is not None and all(node.port for node in chain[: chain.index(cut)]),
        sealed=module is not None and _is_layer(module, flow),
        kept=not behind.isdisjoint(flow.kept),
        receivers=tuple(
            model.get_submodule(port.module) for port in ports if cut is None or port != cut.port
        ),
        blocks=tuple(frozenset(node.layer for node in side if node.layer) for side in around),
    )


def _chain_from(node: Node, flow: Dataflow) -> list[Node]:
    chain = [node]
    while len(node.users) == 1 and node not in flow.outputs:
        (node,) = node.users
        if node.weighted or node.reads or len(node.inputs) > 1:
            break
        chain.append(node)
    return chain


def _without_weights(starts: list[Node], flow: Dataflow) -> set[Node]:
    """The starts, and all that is computed from them alone."""
    found = set(starts)
    for node in flow.nodes:
        if node.inputs and not node.weighted and found.issuperset(node.inputs):
            found.add(node)
    return found


def _is_layer(module: nn.Module, flow: Dataflow) -> bool:
    pytorchs = type(module).__module__.startswith("torch.nn.modules.")
    has_weights = next(module.parameters(recurse=False), None) is not None
    return (pytorchs and has_weights) or any(layer.module is module for layer in flow.called)
