"""Choosing taps from the dry run's graph, and checking those that a user names.

A tap has to carry all that goes from the layers below it to those above, or a gradient would pass
round it. So the candidates are the tensors on every path from the input to the logits, which leaves
out the inside of a residual block. Of those between two layers, one is chosen: in
conv → norm → relu → pool → conv, the output of relu. The choice is the same whether the model is
written with modules or with functions.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise

from fa_runner.errors import SetupError, listing, suggestion
from fa_runner.graph.dataflow import (
    ARITHMETIC,
    REARRANGING,
    SCALING,
    THINNING_FUNCTIONS,
    Dataflow,
    Node,
    Port,
    downstream,
    is_passive,
    nearest_weights,
    upstream,
)
from fa_runner.planning.readout import Readout
from fa_runner.planning.taps import Tap


class UnclearBatchAxis(SetupError):
    pass


class TapSearch:
    """`end` is the logits' node. With `flattens`, a conv map and its flattened form are one tap."""

    def __init__(
        self, flow: Dataflow, readout: Readout, end: Node, shape: tuple[int, ...], flattens: bool
    ) -> None:
        self._flattens = flattens
        self._flow = flow
        self._readout = readout
        self._end = end
        self._leading = shape[:-1] if readout.per_position else shape[:1]
        self._position = {node: index for index, node in enumerate(flow.nodes)}
        self._visits: dict[str, list[Node]] = {}
        for node in flow.nodes:
            if node.port:
                self._visits.setdefault(node.port.name, []).append(node)

    def automatic(self, position: str) -> list[Tap]:
        """One tap between each two layers that no skip connection joins."""
        taps = list(self._on_trunk(position))
        if not taps or self._flow.thresholded:
            stepwise = list(self._at_every_step(position))
            if not taps:
                taps = stepwise
            elif any(self._has_fired(self._visits[tap.name]) for tap in stepwise):
                taps += stepwise
                taps.sort(key=lambda tap: self._position[self._visits[tap.name][-1]])
        kept = [tap for tap in taps if not self._is_served_later(tap, taps)]
        # A whole sequence that has a tap needs none at each of its steps.
        served = {self._feeders(tap) for tap in kept if not tap.over_time}
        return [tap for tap in kept if not (tap.over_time and self._feeders(tap) in served)]

    def _feeders(self, tap: Tap) -> frozenset[str]:
        return frozenset(node.name for node in nearest_weights(self._visits[tap.name][-1]))

    def _has_fired(self, nodes: list[Node]) -> bool:
        """Whether a threshold lies between these and the layers before them."""
        thresholded = self._flow.thresholded
        return bool(thresholded) and not thresholded.isdisjoint(upstream(nodes, _is_weighted))

    def _is_served_later(self, tap: Tap, taps: list[Tap]) -> bool:
        """Whether its tensor only goes on into a later tap or the output, with no layer between.

        A spiking layer's input current is such a tensor. A recurrent weight lies beside that way,
        and does not count. A signal that entered here would miss the slope of the spikes.
        """
        others = [self._visits[other.name] for other in taps if other is not tap]
        ends = [*others, [self._end]]
        later = {n for nodes in ends if tap.over_time or self._has_fired(nodes) for n in nodes}
        if not later:
            return False
        reached = downstream(self._visits[tap.name], lambda node: node.weighted or node in later)
        calls = sorted(filter(_is_weighted, reached), key=self._position.__getitem__)
        last_calls = {node.name: node for node in calls}
        return not reached.isdisjoint(later) and all(map(_is_recurrent, last_calls.values()))

    def block_ends(self, taps: Sequence[Tap]) -> list[Port]:
        """Where a copy of the model is cut: at these taps, and at those that it would have had.

        One more cut stands behind the last skip connection. What follows there, such as a
        transformer's final norm, prepares the output, and is no part of that residual block.
        """
        stretches, merges = self._stretches()
        given = {self._visits[tap.name][0] for tap in taps}
        on_trunk = {node for stretch in stretches for node in stretch}
        if beside := [node.port.name for node in given - on_trunk if node.port]:
            raise SetupError(
                f"A head cannot copy what follows tap '{min(beside)}', since it lies in a branch "
                "or is reached at every step. Use local."
            )
        ends = set(given)
        for stretch in stretches:
            chosen = choose_port(stretch, merges, "activation", self._alike)
            if chosen and given.isdisjoint(stretch):
                ends.add(chosen)
        joins = [node for node in merges if not node.weighted and len(node.inputs) > 1]
        if joins:
            last_join = max(map(self._position.__getitem__, joins))
            later = (node for node in on_trunk if self._position[node] > last_join)
            ends.update(sorted(filter(at_module, later), key=self._position.__getitem__)[:1])
        return [node.port for node in sorted(ends, key=self._position.__getitem__) if node.port]

    def _on_trunk(self, position: str) -> Iterator[Tap]:
        stretches, merges = self._stretches()
        for ports in stretches:
            if chosen := choose_port(ports, merges, position, self._alike):
                yield self._describe([chosen])

    def _stretches(self) -> tuple[list[list[Node]], set[Node]]:
        """The trunk's ports between each two layers, and the nodes at which weights join it."""
        seen: set[Node] = set()
        weights_before = {}
        total = 0
        merges = set()
        for node in self._flow.bottlenecks(self._end):
            added = ({node} | upstream([node], seen.__contains__)) - seen
            seen |= added
            weights_before[node] = total = total + sum(found.weighted for found in added)
            if any(found.weighted for found in added):
                merges.add(node)
        candidates = [
            node
            for node, weights in weights_before.items()
            if node.port
            and 0 < weights < total
            and len(self._visits[node.port.name]) == 1
            and self._leading[0] in node.port.shape[: max(1, min(2, len(node.port.shape) - 1))]
        ]
        return [list(ports) for _, ports in groupby(candidates, weights_before.get)], merges

    def _at_every_step(self, position: str) -> Iterator[Tap]:
        """For a loop over time that runs all layers in each step, as a spiking network's does."""
        groups: dict[frozenset[str], list[Node]] = {}
        for name, visits in self._visits.items():
            if len(visits) > 1 and at_module(visits[0]) and self._cuts_all_steps(name):
                feeders = frozenset(node.name for node in nearest_weights(visits[-1]))
                groups.setdefault(feeders, []).append(visits[-1])
        for ports in groups.values():
            ports.sort(key=self._position.__getitem__)
            chosen = after_activation(ports) if position == "activation" else ports[-1]
            assert chosen.port is not None
            yield self._describe(self._visits[chosen.port.name])

    def _cuts_all_steps(self, name: str) -> bool:
        try:
            visits = set(self._checked_visits(name))
        except SetupError:
            return False
        below = {node.name for visit in visits for node in nearest_weights(visit)}
        above = upstream([self._end], visits.__contains__) | {self._end}
        passed = any(node.weighted and node.name in below for node in above)
        return not passed and all(n.shape and n.shape[0] in self._leading[:2] for n in visits)

    def _alike(self, first: Node, second: Node) -> bool:
        try:
            one = self._describe([first])
            other = self._describe([second])
        except UnclearBatchAxis:
            raise
        except SetupError:
            return True
        return one.width == other.width if self._flattens else one.units == other.units

    def named(self, names: Sequence[str]) -> list[Tap]:
        taps = [self._describe(self._checked_visits(name)) for name in dict.fromkeys(names)]
        self._refuse_bypasses({node for tap in taps for node in self._visits[tap.name]})
        return taps

    def in_branches(self) -> list[str]:
        """Names for a model with no trunk: in each branch, a place just before an output layer."""
        last = [self._end] if self._end.weighted else nearest_weights(self._end)
        feeding = upstream(last, lambda node: node.weighted)
        found: dict[frozenset[Node], list[Node]] = {}
        for node in sorted(feeding, key=self._position.__getitem__):
            if node.port and len(self._visits[node.port.name]) == 1:
                found.setdefault(frozenset(nearest_weights(node)), []).append(node)
        ports = [after_activation(nodes).port for weights, nodes in found.items() if weights]
        names = [port.name for port in ports if port]
        try:
            self.named(names)
        except SetupError:
            return []
        return names

    def last_weight(self, tap: Tap) -> Node:
        return max(nearest_weights(self._visits[tap.name][0]), key=self._position.__getitem__)

    def _checked_visits(self, name: str) -> list[Node]:
        visits = self._visits.get(name)
        if not visits:
            raise SetupError(
                f"Tap '{name}' names no tensor that leads to the output. "
                + suggestion(name, self._visits)
            )
        each = [frozenset(n.name for n in nearest_weights(visit)) for visit in visits]
        # A recurrent weight may be left out in the first step, where there is no state yet.
        feeders = set(each[1:] if len(each) > 2 and each[0] < each[1] else each)
        if len(feeders) > 1:
            raise SetupError(
                f"Tap '{name}' is reached {len(visits)} times in a pass, after different layers. "
                "Tap the next layer's input, as in 'fc2:input', or the block's output."
            )
        if not any(feeders):
            raise SetupError(f"Tap '{name}' has no layer before it. Leave it out.")
        before_end = upstream([self._end]) | {self._end}
        if not any(node.weighted for node in downstream(visits) & before_end):
            raise SetupError(
                f"Tap '{name}' lies after the output layer, which always gets its true gradient. "
                "Leave it out."
            )
        return visits

    def _refuse_bypasses(self, tapped: set[Node]) -> None:
        receivers = {"the output": [self._end]}
        for node in tapped:
            assert node.port is not None
            receivers[f"tap '{node.port.name}'"] = self._visits[node.port.name]
        served_by: dict[Node, str] = {}
        for label, nodes in sorted(receivers.items()):
            for node in sorted(
                upstream(nodes, tapped.__contains__), key=self._position.__getitem__
            ):
                if node.layer and served_by.setdefault(node, label) != label:
                    raise SetupError(
                        f"A skip connection passes a tap: '{node.name}' would get the signals of "
                        f"{listing([served_by[node], label])}. Tap the outputs of whole blocks."
                    )

    def _describe(self, visits: list[Node]) -> Tap:
        port = visits[0].port
        assert port is not None
        over_time = len(visits) > 1
        flattened = over_time and _is_feature_map(visits[0], port)
        units = (math.prod(port.shape[1:]),) if flattened else port.shape[1:]
        shape = (port.shape[0], len(visits), *units) if over_time else port.shape
        if not over_time and (len(shape) < 3 or _is_feature_map(visits[0], port)):
            self._batch_axis(port, [shape[0] == self._leading[0]])
            return Tap(port, shape[1:])
        positions = shape[:-1]
        matches = [positions == self._leading, (*positions[1::-1], *positions[2:]) == self._leading]
        aligned = any(matches)
        if not aligned:
            matches = [size == self._leading[0] for size in positions[:2]]
        batch_axis = self._batch_axis(port, matches)
        return Tap(port, shape[-1:], over_time, True, aligned, batch_axis, flattened)

    def _batch_axis(self, port: Port, matches: list[bool]) -> int:
        if not any(matches):
            raise SetupError(
                f"Tap '{port.name}' has the shape {port.shape}, with no axis for the output's "
                f"{self._leading[0]} samples. Choose another with taps=[...]."
            )
        if sum(matches) > 1:
            raise UnclearBatchAxis(
                f"Batch and time cannot be told apart at tap '{port.name}', of shape {port.shape}. "
                "Give an example whose batch size differs from its length."
            )
        return matches.index(True)


def _is_weighted(node: Node) -> bool:
    return node.weighted


def _is_recurrent(call: Node) -> bool:
    """Whether this call of a layer depends on an earlier one."""
    return any(node.weighted and node.name == call.name for node in upstream([call]))


def _is_feature_map(node: Node, port: Port) -> bool:
    """Whether the tensor still has the layout of a convolution's output."""
    layers = [found.layer for found in nearest_weights(node) if found.layer]
    if any(len(port.shape) == 1 - layer.channel_axis > 2 for layer in layers):
        widths = {found.width for found in nearest_weights(node)}
        return port.shape[1] in widths or port.shape[-1] not in widths
    return False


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
    """Whether a tap may stand here: at a module, or after a function that could have been one."""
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
