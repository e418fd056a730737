"""Refusing the weights that a rule cannot reach, and the advice that goes with it."""

from torch import nn

from fa_runner.errors import SetupError, listing
from fa_runner.graph.dataflow import Dataflow
from fa_runner.layers.advice import accept_backprop, pasteable
from fa_runner.layers.base import Layer
from fa_runner.planning.assignment import Assignment


def refuse_hidden_weights(
    model: nn.Module, layers: list[Layer], flow: Dataflow, assignment: Assignment
) -> None:
    hidden = [name for node in flow.nodes for name in node.hidden_weights]
    known = {id(parameter) for layer in layers for parameter in layer.parameters()}
    seen = flow.vectors | {node.parameter for node in flow.nodes}
    # A matrix that the example did not use may be used in any way by another input.
    hidden += [n for n, p in model.named_parameters() if id(p) not in known and n not in seen]
    everything_frozen = all(rule.freezes for rule in assignment.rules())
    refused = [name for name in dict.fromkeys(hidden) if not assignment[name].transports]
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
    """Its module, unless that would take the rule from a layer, or lose to a longer pattern."""
    owner = parameter.rpartition(".")[0]
    inside = any(f"{layer.name}.".startswith(f"{owner}.") for layer in layers)
    return parameter if not owner or inside or assignment.is_named(parameter) else owner
