"""Recognising the layers that are called once for each position of a sequence."""

from collections.abc import Mapping
from typing import Any

from fa_runner.graph.dataflow import Node, upstream
from fa_runner.graph.operations import UNBINDING
from fa_runner.layers import calls
from fa_runner.layers.base import Layer


def sequence_lengths(example: Any) -> set[int]:
    """Either of the first two axes may be time, in features or in tokens."""
    return {
        size
        for tensor in calls.tensors_in(example)
        if tensor.ndim > 1 + tensor.is_floating_point()
        for size in tensor.shape[:2]
    }


def mark_steps(nodes: list[Node], called: Mapping[Layer, int], lengths: set[int]) -> None:
    """`nodes` are in the order of their making, and `called` counts each layer's calls."""
    for layer, times in called.items():
        rows = layer.channel_axis == -1 and len(layer.input_shape or ()) == 2
        if not (layer.steps or layer.time_major) and rows and times > 1 and times in lengths:
            layer.steps = _direction([node for node in nodes if node.layer is layer], times)


def _direction(uses: list[Node], length: int) -> int:
    """From the position that the earliest call to read any has read."""
    for use in uses:
        before = upstream([use], _picks)
        read = {node.index for node in before if node.index is not None}
        for node in (node for node in (use, *before) if not _picks(node)):
            edges = zip(node.inputs, node.slots, strict=True)
            read |= {slot for source, slot in edges if source.operation in UNBINDING}
        if read:
            return 1 if 0 in read or not read & {-1, length - 1} else -1
    return 1


def _picks(node: Node) -> bool:
    return node.index is not None or node.operation in UNBINDING
