"""Which of the ports between two layers is the tap, however the model is spelled."""

from collections.abc import Callable
from itertools import pairwise

from fa_runner.graph.dataflow import Node, upstream
from fa_runner.graph.operations import (
    ARITHMETIC,
    REARRANGING,
    SCALING,
    THINNING_FUNCTIONS,
    is_passive,
)


def after_activation(ports: list[Node]) -> Node:
    """The earliest port from which only pooling, dropout and rearranging lead to the last."""
    *earlier, chosen = ports
    while earlier and _is_passive_between(earlier[-1], chosen):
        chosen = earlier.pop()
    return chosen


def choose_port(
    ports: list[Node], merges: set[Node], position: str, alike: Callable[[Node, Node], bool]
) -> Node | None:
    """`merges` are the nodes at which a branch with weights joins.

    `alike` says whether taps at two ports would lay out B in the same way.
    """
    following = dict(pairwise(ports))
    places = [node for node in ports if _is_place(node, following.get(node), merges)]
    if not places:
        return None
    chosen = after_activation(places) if position == "activation" else places[-1]
    named = next((node for node in places[places.index(chosen) :] if at_module(node)), None)
    if named is None or named is chosen:
        return chosen
    # A module's port gives the tap its name, and so its B, wherever it is the same place.
    assert chosen.port and chosen.port.call and named.port
    between = _between(chosen, named)
    if any(map(_thins, between)):
        return chosen
    if not named.port.at_input and named.port.module in chosen.port.call.entered:
        return named  # an activation module, whatever it is made of
    rearranged = all(node.operation in REARRANGING for node in between)
    return named if rearranged and (not named.port.at_input or alike(chosen, named)) else chosen


def at_module(node: Node) -> bool:
    return bool(node.port and not node.port.call)


def _is_place(node: Node, following: Node | None, merges: set[Node]) -> bool:
    """Whether a module would stand here, had the model been written with modules."""
    assert node.port is not None
    if node.port.call is None:
        return True
    if node.port.call.stepwise:
        return False
    (made,) = node.inputs
    if made.operation not in ARITHMETIC or _thins(node):
        return True
    # x · sigmoid(x) is an activation, and the b of x @ w + b belongs to the layer.
    gates = made.operation in SCALING and len(made.inputs) > 1 and not made.reads
    shifts = made.reads and any(n.port and n.port.call and n.inputs[0].layer for n in made.inputs)
    thinned = following and _thins(following) and _is_passive_between(node, following)
    return bool((gates and made not in merges) or shifts or thinned)


def _thins(node: Node) -> bool:
    return bool(node.port and node.port.call and node.port.call.function in THINNING_FUNCTIONS)


def _between(first: Node, last: Node) -> set[Node]:
    return upstream([last], lambda node: node is first) - {first}


def _is_passive_between(first: Node, last: Node) -> bool:
    return all(is_passive(node.operation, len(node.inputs)) for node in _between(first, last))
