"""For a rule that gives each layer a signal of its own: where h is read, and where δ enters."""

from dataclasses import dataclass
from itertools import groupby

from fa_runner.graph.dataflow import Dataflow, Node, Port
from fa_runner.graph.operations import is_passive
from fa_runner.layers.base import Layer


@dataclass(frozen=True)
class LayerTap:
    """A port of None is the layer's own output. Both places have the same shape."""

    layer: Layer
    entry: Port | None = None  # before the activation, so that no factor f′ applies
    reading: Port | None = None  # after the activation and any dropout


def layer_tap(flow: Dataflow, layer: Layer) -> LayerTap:
    """Pooling before the activation is the only thing that lies between `entry` and the layer."""
    calls = [node for node in flow.nodes if node.layer is layer]
    found = LayerTap(layer)
    stretches = groupby(_chain_from(calls[0]), lambda node: node.shape) if len(calls) == 1 else ()
    for _, stretch in stretches:
        first, *nodes = stretch
        ports = [n.port for n in nodes if n.port and flow.stands_alone(n)]
        activates = any(not is_passive(node.operation, len(node.inputs)) for node in nodes)
        if ports and (first.layer or activates):
            found = LayerTap(layer, None if first.layer else ports[0], ports[-1])
        if activates:
            break
    return found


def _chain_from(node: Node) -> list[Node]:
    chain = [node]
    while len(node.users) == 1 and not node.users[0].weighted:
        chain.append(node := node.users[0])
    return chain
