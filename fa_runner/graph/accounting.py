"""Telling which of the parameters that are used outside any layer act as weights.

A weight mixes features, so its backward pass sends a signal through its transpose. A scale, a
shift or an embedding does not.
"""

import math

from fa_runner.graph.dataflow import Node, downstream
from fa_runner.graph.operations import CUSTOM, JOINING, MIXING, NORMALISING, SHIFTING, SUMMING

_HARMLESS = JOINING | NORMALISING


def account_for_parameters(nodes: list[Node], vectors: set[str]) -> None:
    """Follows each parameter to where it meets the data, and fills in that node's lists."""
    carried: dict[Node, list[str]] = {}  # for each node that depends on parameters alone
    looked_up: dict[Node, list[str]] = {}  # and for each that depends on embeddings too
    for node in nodes:
        if node.parameter:
            carried[node] = [node.parameter]
            continue
        names, tables = _gather(node, carried), _gather(node, looked_up)
        data = [source for source in node.inputs if source not in carried]
        mixing = not node.layer and node.operation in MIXING
        if node.inputs and not (data or mixing or node.weighted):
            carried[node] = names
            continue
        node.reads = names
        if node.is_embedding:
            looked_up[node] = names
        elif tables and not node.layer and all(source in looked_up for source in data):
            looked_up[node] = tables
            tables = []
        if mixing:
            matrices = [name for name in names if name not in vectors]
            node.hidden_weights = [*(matrices or names), *tables]
        elif names and not node.weighted and node.operation not in _HARMLESS:
            node.hidden_weights = _weights_in_disguise(node, data, vectors)


def _gather(node: Node, names: dict[Node, list[str]]) -> list[str]:
    return list(dict.fromkeys(name for source in node.inputs for name in names.get(source, [])))


def _weights_in_disguise(node: Node, data: list[Node], vectors: set[str]) -> list[str]:
    """A product or a distance may be written as a broadcast and a sum."""
    matrices = [name for name in node.reads if name not in vectors]
    if node.operation in SHIFTING:
        spreads_data = all(math.prod(source.shape) < math.prod(node.shape) for source in data)
        return matrices if spreads_data else []
    sums_features = any(
        user.operation in SUMMING
        and user.shape in (node.shape[:-1], (*node.shape[:-1], 1))
        and user.shape[-1:] != node.shape[-1:]
        for user in downstream([node], lambda n: not (n.port and n.port.call))
    )
    # Nothing is known of a custom function. With a vector it may be a scale, if it keeps the shape.
    reshapes = node.operation.startswith(CUSTOM) and all(n.shape != node.shape for n in data)
    return matrices or (node.reads if sums_features or reshapes else [])
