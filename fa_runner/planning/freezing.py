"""Which parameters a rule leaves as they are."""

from torch import nn

from fa_runner.errors import SetupError, listing
from fa_runner.graph.dataflow import Dataflow, upstream
from fa_runner.planning.assignment import Assignment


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
        node.layer and not assignment[node.name].relays and not assignment[node.name].tapped
        for node in last
    ):
        raise SetupError(
            f"shallow cannot both train and freeze {listing(shared)}, which the output layer "
            "shares with a hidden one. Untie them, or use shallow for the whole model."
        )
    return [p for p in frozen.values() if p.requires_grad and id(p) not in in_output]
