"""Telling which of the parameters that are used outside any layer act as weights.

A weight mixes features, so its backward pass sends a signal through its transpose. A scale, a
shift or an embedding does not.
"""

import math
import re

from fa_runner.graph.dataflow import Node
from fa_runner.graph.operations import mixes_features

# These match autograd's names for the operations.
_JOINING = re.compile(r"^(Cat|Stack|IndexPut|CopySlices)(Backward|$)|Norm")
_SHIFTING = re.compile(r"^(Add|Sub|Where)Backward")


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
        mixing = not node.layer and mixes_features(node.operation)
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
        elif names and not node.weighted and not _JOINING.search(node.operation):
            node.hidden_weights = _weights_in_disguise(node, data, vectors)


def _gather(node: Node, names: dict[Node, list[str]]) -> list[str]:
    return list(dict.fromkeys(name for source in node.inputs for name in names.get(source, [])))


def _weights_in_disguise(node: Node, data: list[Node], vectors: set[str]) -> list[str]:
    """A product or a distance may be written as a broadcast and a sum."""
    matrices = [name for name in node.reads if name not in vectors]
    if _SHIFTING.search(node.operation):
        spreads_data = all(math.prod(source.shape) < math.prod(node.shape) for source in data)
        return matrices if spreads_data else []
    sums_features = any(
        user.operation.startswith(("Sum", "Mean"))
        and user.shape in (node.shape[:-1], (*node.shape[:-1], 1))
        and user.shape[-1:] != node.shape[-1:]
        for user in node.users
    )
    return matrices or (node.reads if sums_features else [])
