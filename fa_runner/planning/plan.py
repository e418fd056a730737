"""Deciding from the dry run which signal each weight gets. Nothing here changes the model."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from fa_runner.errors import SetupError, accept_backprop, listing, pasteable
from fa_runner.graph.dataflow import Dataflow, Node, Port, downstream, upstream
from fa_runner.layers.base import Layer
from fa_runner.layers.kinds import Linear
from fa_runner.planning.assignment import Assignment
from fa_runner.planning.parts import taps_between_parts
from fa_runner.planning.readout import Readout, find_readout
from fa_runner.planning.tap_search import TapSearch
from fa_runner.planning.taps import Tap
from fa_runner.rules.base import DirectRule, Rule


@dataclass
class Plan:
    flow: Dataflow
    assignment: Assignment
    layers: list[Layer]  # in the order of their calls; any that the example did not reach come last
    output_layers: list[str]
    readout: Readout | None
    taps: dict[Tap, Rule]
    frozen: list[nn.Parameter]
    samples: int | None  # in the example, as its output or its mask shows
    feature_reader: Linear | None  # the output layer, if a rule projects the gradient at its input
    block_ends: list[Port]  # if a rule copies blocks

    @cached_property
    def first_layers(self) -> set[Layer]:
        later = downstream(node for node in self.flow.nodes if node.weighted)
        return set(self.flow.called) - {node.layer for node in later}

    @cached_property
    def data_layers(self) -> set[Layer]:
        """The first layers, but for those that read the spikes of an earlier call."""
        fed = downstream(node for node in self.flow.nodes if node.is_model_input)
        charging = upstream(self.flow.thresholded, lambda node: node.weighted)
        return self.first_layers - {node.layer for node in charging - fed if fed}

    def tapped_nodes(self) -> dict[Node, Tap]:
        return {node: tap for tap in self.taps for node in self.flow.visits(tap.name)}

    def cut_layers(self) -> list[Layer]:
        """The layers that pass no signal down, as nothing below them would learn from it."""
        tapped = self.tapped_nodes()
        learning = [node for node in self.flow.nodes if node.layer or node.parameter]
        stop = None if self.assignment.default.needs_blocks else tapped.__contains__
        passing = {node.layer for node in downstream(learning, stop)}
        passing |= set(self.layers) - set(self.flow.called)
        if not any(rule.is_layerwise or rule.tapped for rule in self.assignment.rules()):
            passing = set()
        layers = self.layers
        if all(rule.freezes for rule in self.assignment.rules()):
            # A cut between frozen layers does nothing, and would cost these their fast path.
            ends = {*self.output_layers, *(layer.name for layer in self.first_layers)}
            layers = [layer for layer in layers if layer.native or layer.name in ends]
        rules = {layer: self.assignment[layer.name] for layer in layers}
        return [
            ly for ly, r in rules.items() if r.per_layer or not (r.is_layerwise or ly in passing)
        ]

    def relaying_layers(self, rule: Rule) -> list[Layer]:
        if all(other.freezes for other in self.assignment.rules()):
            return []
        cut = set(self.cut_layers())
        return [
            ly for ly in self.layers if ly not in cut and self.assignment.passing(ly.name) is rule
        ]

    def detached_layers(self) -> list[Layer]:
        """The layers whose transposed weights no signal may pass."""
        cut = set(self.cut_layers())
        rules = [*self.assignment.rules(), self.assignment.inner]
        relaying = {
            ly
            for rule in rules
            if not rule.uses_transposed_weights
            for ly in self.relaying_layers(rule)
        }
        return [layer for layer in self.layers if layer in cut or layer in relaying]


def make_plan(
    model: nn.Module,
    layers: list[Layer],
    flow: Dataflow,
    assignment: Assignment,
    *,
    output: str | None,
    taps: Sequence[str] | None,
    tap_position: str,
) -> Plan:
    ordered = list(dict.fromkeys([*flow.called, *layers]))
    refuse_hidden_weights(model, ordered, flow, assignment)
    final = flow.final_nodes()
    output_layers = list(dict.fromkeys(n.name for n in flow.nodes if n.layer and n in final))
    found = find_readout(model, flow, output)
    direct = [rule for rule in assignment.rules() if rule.tapped]
    chosen: dict[Tap, Rule] = {}
    feature_reader = None
    block_ends = []
    if found is None and (direct or assignment.default.owns_pass):
        raise SetupError(f"The model does not return its logits alone. {name_the_output(flow)}")
    if direct and found:
        search = TapSearch(flow, *found, flattens=all(isinstance(r, DirectRule) for r in direct))
        chosen = _choose_taps(search, assignment, taps, tap_position)
        if any(rule.projects_features for rule in direct):
            feature_reader = _feature_reader(found[1])
            assignment.accept_backprop(feature_reader.name)
            chosen = {tap: rule for tap, rule in chosen.items() if not _is_last(tap, flow, final)}
        if assignment.parts:
            teaching = [tap for tap in chosen if _has_trained_below(tap, model, flow)]
            between = taps_between_parts(teaching, assignment.parts, flow)
            chosen = {tap: rule for tap, rule in chosen.items() if tap in between}
        if chosen and set(flow.outputs) - {found[1], *downstream([found[1]])}:
            warnings.warn(
                f"Only the error at '{output}' reaches the taps. A loss on the model's other "
                "outputs stops at the first tap below them.",
                stacklevel=5,
            )
        hidden = [node.name for node in flow.nodes if node.weighted and node not in final]
        for rule in direct:
            served = [name for name in hidden if assignment[name] is rule]
            if served and rule not in chosen.values():
                raise SetupError(
                    f"{rule.name} has no tap for {listing(dict.fromkeys(served))}: no one tensor "
                    "carries all that lies between them and the output layer. "
                    f"{_name_taps(search)}, or use a layerwise rule."
                )
        if any(rule.update_in_forward and tap.over_time for tap, rule in chosen.items()):
            raise SetupError(
                "update_in_forward cannot serve a tap that is reached at every step. "
                "Turn that option off."
            )
        if copying := [tap for tap, rule in chosen.items() if rule.copies_blocks]:
            block_ends = search.block_ends(copying)
    frozen = frozen_parameters(model, flow, assignment)
    readout, samples = (found[0], found[2][0]) if found else (None, None)
    return Plan(
        flow,
        assignment,
        ordered,
        output_layers,
        readout,
        chosen,
        frozen,
        samples,
        feature_reader,
        block_ends,
    )


def _name_taps(search: TapSearch) -> str:
    names = search.in_branches()
    return (
        f"Tap each branch with {pasteable('taps', names)}" if names else "Name one with taps=[...]"
    )


def _feature_reader(node: Node) -> Linear:
    # The bias of `x @ w + b` changes nothing of the gradient at x.
    while node.port or (node.reads and node.operation == "AddBackward0" and not node.weighted):
        node = next(
            (source for source in node.inputs if source.shape == node.shape), node.inputs[0]
        )
    if not isinstance(node.layer, Linear):
        raise SetupError(
            "error_at=features needs logits that come straight from a linear layer. "
            "Leave error_at out."
        )
    return node.layer


def _has_trained_below(tap: Tap, model: nn.Module, flow: Dataflow) -> bool:
    """If only frozen layers lay below the taps, all that learns would get backprop."""
    for node in upstream(flow.visits(tap.name)):
        weights = [*(node.layer.parameters() if node.layer else ())]
        weights += map(model.get_parameter, node.reads)
        if any(weight.requires_grad for weight in weights):
            return True
    return False


def _is_last(tap: Tap, flow: Dataflow, final: set[Node]) -> bool:
    return all(node in final for node in downstream(flow.visits(tap.name)) if node.weighted)


def _choose_taps(
    search: TapSearch, assignment: Assignment, names: Sequence[str] | None, position: str
) -> dict[Tap, Rule]:
    chosen = {}
    for tap in search.automatic(position) if names is None else search.named(names):
        below = search.last_weight(tap).name
        rule = assignment[below]
        if rule.tapped:
            chosen[tap] = rule
        elif names is not None:
            raise SetupError(
                f"Tap '{tap.name}' follows '{below}', whose rule {rule.name} is not a direct one. "
                "Take it out of taps, or use a rule such as DFA there."
            )
    return chosen


def frozen_parameters(
    model: nn.Module, flow: Dataflow, assignment: Assignment
) -> list[nn.Parameter]:
    if not any(rule.freezes or rule.per_layer for rule in assignment.rules()):
        return []
    named = dict(model.named_parameters())
    below_output = upstream(node for node in flow.nodes if node.weighted)
    in_output: set[int] = set()
    in_hidden: set[int] = set()
    for node in flow.nodes:
        used = [*(node.layer.parameters() if node.layer else []), *(named[n] for n in node.reads)]
        (in_hidden if node in below_output else in_output).update(map(id, used))
    in_layers = {id(parameter) for layer in flow.called for parameter in layer.parameters()}
    frozen = {
        name: p
        for name, p in named.items()
        if assignment[name].freezes or (assignment[name].per_layer and id(p) not in in_layers)
    }
    shared = [name for name, p in frozen.items() if id(p) in in_output & in_hidden]
    # A tied weight learns as the output layer's alone, if no signal passes that layer.
    last = [node for node in flow.nodes if node.weighted and node not in below_output]
    if shared and not all(
        node.layer and not assignment[node.name].is_layerwise and not assignment[node.name].tapped
        for node in last
    ):
        raise SetupError(
            f"shallow cannot both train and freeze {listing(shared)}, which the output layer "
            "shares with a hidden one. Untie them, or use shallow for the whole model."
        )
    return [p for p in frozen.values() if p.requires_grad and id(p) not in in_output]


def refuse_hidden_weights(
    model: nn.Module, layers: list[Layer], flow: Dataflow, assignment: Assignment
) -> None:
    hidden = [name for node in flow.nodes for name in node.hidden_weights]
    known = {id(parameter) for layer in layers for parameter in layer.parameters()}
    seen = flow.vectors | {node.parameter for node in flow.nodes}
    # A matrix that the example did not use may be used in any way by another input.
    hidden += [n for n, p in model.named_parameters() if id(p) not in known and n not in seen]
    everything_frozen = all(rule.freezes for rule in assignment.rules())
    refused = [
        name for name in dict.fromkeys(hidden) if not assignment[name].uses_transposed_weights
    ]
    if refused and not everything_frozen:
        parts = dict.fromkeys(_widest_part(name, layers, assignment) for name in refused)
        raise SetupError(
            f"{assignment[refused[0]].name} cannot reach {listing(refused)}: not applied by a "
            "layer or a function that it knows, so backprop would pass through.\n"
            f"{accept_backprop([*assignment.accepted(), *parts])}, or describe the layer with "
            "register_layer."
        )


def name_the_output(flow: Dataflow) -> str:
    final = flow.final_nodes()
    last = [node.name for node in flow.nodes if node.layer and node in final]
    named = [name for name in last if len(flow.visits(name)) == 1]
    if not named:
        return "Wrap it in a module that returns them alone, or name their module with output=..."
    return f"Name the module that gives the logits, as in {pasteable('output', named[-1])}."


def _widest_part(parameter: str, layers: list[Layer], assignment: Assignment) -> str:
    """What to name in `backprop=[...]`: the parameter's module if it has no layer, or itself."""
    owner = parameter.rpartition(".")[0]
    inside = any(f"{layer.name}.".startswith(f"{owner}.") for layer in layers)
    return parameter if not owner or inside or assignment.is_named(parameter) else owner
