"""Cutting a model into a few parts of about equal work, by leaving out most of its taps."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from fa_runner.errors import SetupError
from fa_runner.graph.dataflow import Dataflow, Node, Port, upstream
from fa_runner.layers.kinds import ConvTranspose
from fa_runner.planning.taps import Tap


def taps_between_parts(taps: Sequence[Tap], parts: int, flow: Dataflow) -> list[Tap]:
    """The `parts` − 1 of these that share the layers' FLOPs most evenly."""
    if parts > len(taps) + 1:
        raise SetupError(
            f"parts={parts} needs {parts - 1} taps, and this model has {len(taps)}. "
            + (f"Use parts={len(taps) + 1} or fewer." if taps else "Leave parts out.")
        )
    work = {node: _multiplications(node) for node in flow.nodes if node.layer}
    below = {
        tap: sum(work.get(node, 0) for node in upstream(flow.visits(tap.name))) for tap in taps
    }
    ordered = sorted(taps, key=below.__getitem__)
    places = most_even_cuts([below[tap] for tap in ordered], sum(work.values()), parts)
    return [ordered[place] for place in places]


def cuts_in_order(taps: Iterable[Tap], flow: Dataflow) -> list[Port]:
    """Their ports, as a pass reaches them."""
    ports = {tap.name: tap.port for tap in taps}
    reached = dict.fromkeys(node.port.name for node in flow.nodes if node.port)
    return [ports[name] for name in reached if name in ports]


def most_even_cuts(offsets: Sequence[float], total: float, parts: int) -> list[int]:
    """Which of these ascending offsets cut `total` into parts with the least sum of squares."""
    ends = np.array([0, *offsets, total], dtype=float)
    squares = (ends[None, :] - ends[:, None]) ** 2  # of a part, by its start and its end
    squares[np.tril_indices(len(ends))] = np.inf
    least = squares[0]  # by the end of the parts so far
    starts = []  # of each further part, by its end
    for _ in range(parts - 1):
        sums = least[:, None] + squares
        starts.append(sums.argmin(0))
        least = sums.min(0)
    end = len(ends) - 1
    cuts = []
    for by_end in reversed(starts):
        end = int(by_end[end])
        cuts.append(end - 1)
    return cuts[::-1]


def _multiplications(call: Node) -> int:
    """A layer applies its whole weight once for each row or position."""
    layer = call.layer
    assert layer is not None
    shape = layer.input_shape if isinstance(layer, ConvTranspose) else call.shape
    rows = math.prod(shape) // max(1, shape[layer.channel_axis]) if shape else 1
    return rows * layer.stored_weight.numel()
